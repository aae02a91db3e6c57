"""The manual's batch script and `mpirun` command, under the real Slurm and Open MPI.

Both listen on every address, so they run in a network namespace that reaches nothing. That and
Slurm's daemons need root.
"""

import shlex
import shutil
import socket

import pytest

from integration_tests.docs_test import MPIRUN, command, shell, snippets
from integration_tests.parity import ROOT

pytestmark = pytest.mark.scheduler

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def run_isolated(lines, folder, needs):
    if not shutil.which(needs):
        pytest.fail(f"This needs {needs}, which Debian has in slurm-wlm and openmpi-bin.")
    (folder / "train.py").write_text(snippets("python", ROOT / "docs/many-hosts.md")[0])
    # With loopback alone, glibc resolves no names and Open MPI does not start.
    unplugged = "ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.1 dev eth0"
    script = f"{unplugged} && ip link set eth0 up && ip link set lo up && {lines}"
    unshare = "unshare --net --pid --mount-proc --fork --kill-child"
    printed = shell(
        f"{unshare} bash -c {shlex.quote(script)}", folder, KERAS_DIST_VIRTUAL_DEVICES="2"
    )
    assert all(f"Process {index} of 2 is done." in printed for index in range(2)), printed


def test_batch_script_under_slurm(tmp_path, monkeypatch):
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=tmp_path))
    (tmp_path / "job.sh").write_text(snippets("bash", ROOT / "docs/slurm.md")[0])
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    submit = "sbatch --ntasks-per-node=2 --output=log job.sh"
    # `sbatch --wait` would sleep for up to half a minute between two looks.
    wait = "timeout 300 sh -c 'while squeue --noheader | grep -q .; do sleep 0.5; done'"
    passed = "scontrol show job | grep ExitCode=0:0"
    job = f"slurmctld && slurmd && {submit} && {wait} && {passed}"
    run_isolated(f"{job}; status=$?; cat log; exit $status", tmp_path, "sbatch")


def test_command_under_open_mpi(tmp_path, monkeypatch):
    for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"):
        monkeypatch.setenv(f"OMPI_{name}", "1")
    run_isolated(command(MPIRUN), tmp_path, "mpirun")
