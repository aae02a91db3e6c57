"""Reading a job from the variables that torchrun, Open MPI and Slurm give its processes."""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

_LOOPBACK = "127.0.0.1"
_FIRST_PORT, _PORTS = 61440, 4096
"""The range of coordinator ports, which lies above Linux's ephemeral ports."""


class Task(NamedTuple):
    """One of the processes that a scheduler has started."""

    scheduler: str
    processes: int
    process: int
    local_count: int
    """The number of the job's processes on this node."""
    local_index: int
    address: str | None
    """Where the first process can listen, if that follows from the variables."""
    gpus: int | None = None
    """The number of GPUs that the scheduler allots to each process, which may see more."""


def scheduled_task(environment: Mapping[str, str]) -> Task | None:
    """Returns the innermost scheduler's task, as `mpirun` or `torchrun` may run inside Slurm."""
    for read in (_torchrun, _open_mpi, _slurm):
        if task := read(environment):
            address = environment.get("JAX_COORDINATOR_ADDRESS") or task.address
            return task._replace(address=address)
    return None


def _torchrun(env: Mapping[str, str]) -> Task | None:
    names = ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT")
    if not {*names, "MASTER_ADDR"} <= env.keys():
        return None
    count, index, local_count, local_index, port = (int(env[name]) for name in names)
    host = _LOOPBACK if count == local_count else env["MASTER_ADDR"]
    address = _address(env, host, str(port))  # Its own store is on that port.
    return Task("torchrun", count, index, local_count, local_index, address)


def _open_mpi(env: Mapping[str, str]) -> Task | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
    if not {*names[:2], names[3]} <= env.keys():
        return None
    count, index, local_count, local_index = (int(env.get(name, 0)) for name in names)
    # Open MPI 5 no longer says where `mpirun` runs.
    uri = env.get("OMPI_MCA_orte_hnp_uri", "")
    launcher = re.search(r"tcp://([^,:]+)", uri)
    host = launcher[1] if launcher else first_host(env.get("SLURM_JOB_NODELIST", ""))
    host = _LOOPBACK if count == local_count else host
    address = _address(env, host, env.get("PMIX_NAMESPACE", uri)) if host else None
    return Task("mpirun", count, index, max(local_count, local_index + 1), local_index, address)


def _slurm(env: Mapping[str, str]) -> Task | None:
    """Returns the task in an `srun` step. A batch script has similar variables, but is no step."""
    count = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS")
    if not count or not {"SLURM_STEP_NODELIST", "SLURM_PROCID"} <= env.keys():
        return None
    nodes, local_index = env["SLURM_STEP_NODELIST"], int(env.get("SLURM_LOCALID", 0))
    is_one_node = first_host(nodes) == nodes
    # "4(x2),3" means four tasks on each of two nodes, and three on the next.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    local_count = max(per_node, default=int(count) if is_one_node else local_index + 1)
    asked = env.get("SLURM_GPUS_PER_TASK") or ""
    asked = asked or "".join(re.findall(r"gpu[^,]*", env.get("SLURM_TRES_PER_TASK", ""))[:1])
    # It is "2", "a100:2" or "gpu:a100=2". With no number it is one.
    gpus = int((re.findall(r"(?:^|[:=])(\d+)$", asked) or [1])[0]) if asked else None
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    address = _address(env, _LOOPBACK if is_one_node else first_host(nodes), step)
    index = int(env["SLURM_PROCID"])
    return Task("srun", int(count), index, local_count, local_index, address, gpus)


def first_host(node_list: str) -> str:
    """Returns the first host of a Slurm node list such as "rack[2-3]-gpu[007,010-012],other"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _address(env: Mapping[str, str], host: str, job: str) -> str:
    port = env.get("JAX_COORDINATOR_PORT") or _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS
    return f"{host}:{port}"


def share_of_gpus(
    gpus: int, local_count: int, local_index: int, each: int | None = None
) -> tuple[int, ...] | None:
    """Returns the visible GPUs that this process takes, or None for all. `each` is its quota."""
    if each is not None:
        first = each * (local_index % max(gpus // each, 1))
        return None if gpus <= each else tuple(range(first, first + each))
    if local_count == 1 or gpus <= 1:  # One that sees a single GPU has been given its own.
        return None
    if gpus < local_count:
        raise ValueError(
            f"{local_count} processes cannot share {gpus} GPUs. Start at most one for each GPU, or "
            "give keras_dist.initialize the local_device_ids of this one."
        )
    each = gpus // local_count
    return tuple(range(each * local_index, each * (local_index + 1)))
