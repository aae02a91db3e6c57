"""Trusting a kernel only once it has matched the plain formula on the job's own devices."""

import functools

from keras_dist.backends.kernels import Trial, Trusts
from keras_dist.backends.ownership import spans_processes
from keras_dist.cluster import meetings
from keras_dist.core.mesh import Mesh
from keras_dist.runtime.reporting import report

faults: dict[tuple[Trial, bool], str | None] = {}
"""The outcome of each trial so far, and whether the processes ran it together."""


def trusts_on(mesh: Mesh, strict: bool) -> Trusts:
    return functools.partial(_trusts, spans_processes(mesh), strict)


def fault_in(trial: Trial, is_shared: bool) -> str | None:
    """If any process finds a fault, all get it, or they would compile different programs."""
    if not is_shared:
        return trial.fault()
    found = meetings.exchange(f"the trial of {trial}", trial.fault(), meetings.long_timeout())
    return next((f"in process {n}, {fault}" for n, fault in enumerate(found) if fault), None)


def _trusts(is_shared: bool, strict: bool, trial: Trial) -> bool:
    is_new = (trial, is_shared) not in faults
    if is_new:
        faults[trial, is_shared] = fault_in(trial, is_shared)
    if (fault := faults[trial, is_shared]) and (is_new or strict):
        report(
            f"The kernel for {trial} is not used, because {fault}. The next path gives the right "
            "numbers, but is slower. Run `keras-dist check`, and install the versions that "
            "keras-dist's extra for this device brings.",
            strict=strict,
        )
    return fault is None
