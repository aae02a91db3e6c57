"""Allows a fused kernel only after it has matched plain ops in a trial on the job's devices."""

from keras_dist.backends.kernels import Trial, Trusts
from keras_dist.backends.ownership import spans_processes
from keras_dist.cluster import meetings
from keras_dist.core.mesh import Mesh
from keras_dist.runtime.reporting import report

faults: dict[tuple[Trial, bool], str | None] = {}
"""What went wrong in each trial so far, or None, keyed by (trial, whether it spans processes)."""


def fault_in(trial: Trial, is_shared: bool) -> str | None:
    """Runs a trial and returns any process's fault, so that all compile the same program."""
    if not is_shared:
        return trial.fault()
    found = meetings.exchange(f"the trial of {trial}", trial.fault(), meetings.long_timeout())
    return next((f"in process {n}, {fault}" for n, fault in enumerate(found) if fault), None)


def trusts_on(mesh: Mesh, strict: bool) -> Trusts:
    is_shared = spans_processes(mesh)

    def trusts(trial: Trial) -> bool:
        if is_new := (trial, is_shared) not in faults:
            faults[trial, is_shared] = fault_in(trial, is_shared)
        if (fault := faults[trial, is_shared]) and (is_new or strict):
            report(
                f"The kernel for {trial} is not used, because {fault}. The next path gives the "
                "right numbers, but is slower. Run `keras-dist check`, and install the versions "
                "that keras-dist's extra for this device brings.",
                strict=strict,
            )
        return fault is None

    return trusts
