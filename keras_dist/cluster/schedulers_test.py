import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.cluster.schedulers import first_host, scheduled_task, share_of_gpus

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"}
BATCH_SCRIPT |= {"SLURM_LOCALID": "0", "SLURM_JOB_NODELIST": "gpu[07-08]"}
STEP = BATCH_SCRIPT | {"SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_STEP_ID": "0"}
STEP |= {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
STEP |= {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
TORCHRUN = {"WORLD_SIZE": "6", "RANK": "4", "LOCAL_WORLD_SIZE": "3", "LOCAL_RANK": "1"}
TORCHRUN |= {"MASTER_ADDR": "head", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environment", "expected", "host"),
    [
        (STEP, ("srun", 8, 5, 4, 1), "gpu07"),
        (STEP | {"SLURM_STEP_NODELIST": "gpu07"}, ("srun", 8, 5, 4, 1), "127.0.0.1"),
        (STEP | MPI, ("mpirun", 4, 3, 2, 1), "gpu07"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "9.0;tcp://a,b:3"}, ("mpirun", 4, 3, 2, 1), "a"),
        (MPI, ("mpirun", 4, 3, 2, 1), ""),
        (STEP | TORCHRUN, ("torchrun", 6, 4, 3, 1), "head"),
    ],
)
def test_task(environment, expected, host):
    task = scheduled_task(environment)
    assert (task[:5], (task.address or "").partition(":")[0]) == (expected, host)


def test_batch_script_is_no_task_and_steps_get_their_own_ports():
    assert scheduled_task(BATCH_SCRIPT) is None
    assert scheduled_task(STEP).address != scheduled_task(STEP | {"SLURM_STEP_ID": "1"}).address
    assert scheduled_task(STEP | {"JAX_COORDINATOR_PORT": "99"}).address == "gpu07:99"


@pytest.mark.parametrize(
    ("variable", "value", "visible", "expected"),
    [
        ("GPUS_PER_TASK", "2", 2, None),
        ("GPUS_PER_TASK", "1", 8, (1,)),
        ("GPUS_PER_TASK", "a100:2", 8, (2, 3)),
        ("TRES_PER_TASK", "cpu=4,gres/gpu:h100=2", 8, (2, 3)),
        ("TRES_PER_TASK", "gres:gpu:1", 4, (1,)),
    ],
)
def test_task_takes_its_own_gpus_whether_or_not_slurm_binds(variable, value, visible, expected):
    task = scheduled_task(STEP | {f"SLURM_{variable}": value})
    assert share_of_gpus(visible, task.local_count, task.local_index, task.gpus) == expected


def test_first_host():
    lists = ["a", "a,b", "n[001-015],b", "rack[2-3]-gpu[007,010-012],b", "a-1,b[1-2]"]
    assert list(map(first_host, lists)) == ["a", "a", "n001", "rack2-gpu007", "a-1"]


@given(st.integers(2, 16), st.integers(2, 16))
def test_no_gpu_is_taken_twice(gpus, processes):
    if processes > gpus:
        with pytest.raises(ValueError, match="cannot share"):
            share_of_gpus(gpus, processes, 0)
        return
    taken = [gpu for index in range(processes) for gpu in share_of_gpus(gpus, processes, index)]
    assert taken == list(range(gpus - gpus % processes))
