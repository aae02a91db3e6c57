"""The settings of a multi-process job, and the environment variables that hold them."""

from typing import NamedTuple

ADDRESSES = "KERAS_DISTRIBUTION_JOB_ADDRESSES"
COUNT = "KERAS_DISTRIBUTION_NUM_PROCESSES"
INDEX = "KERAS_DISTRIBUTION_PROCESS_ID"
VIRTUAL_DEVICES = "KERAS_DIST_VIRTUAL_DEVICES"
TIMEOUT = "KERAS_DIST_TIMEOUT"
DEFAULT_TIMEOUT = 60.0
START_FACTOR = 10
"""How many timeouts processes may be apart when they start, build a model or begin a call."""


class Job(NamedTuple):
    """A multi-process job's settings. The backend detects those that are None or empty."""

    addresses: tuple[str, ...]
    """The address of every process, or only of the first."""
    processes: int | None
    process: int | None
    timeout: float
    local_device_ids: tuple[int, ...] | None = None
    """The GPUs that this process takes, if not all that it sees."""

    @property
    def is_loopback(self) -> bool:
        return bool(self.addresses) and self.addresses[0].startswith(("localhost:", "127."))


def check_complete(job: Job) -> None:
    needed = {ADDRESSES: job.addresses or None, COUNT: job.processes, INDEX: job.process}
    if missing := [name for name, value in needed.items() if value is None]:
        raise ValueError(
            f"Several processes need {' and '.join(missing)} too, or the like arguments of "
            "keras_dist.initialize. `keras-dist launch` sets them for local processes."
        )
