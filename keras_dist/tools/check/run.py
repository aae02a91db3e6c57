"""Runs `keras-dist check`: the devices, kernels, collectives, train steps, and then speed."""

import contextlib
import functools
import os
import platform
import sys
import warnings
from collections.abc import Callable
from importlib import metadata

import keras

import keras_dist as kd
from keras_dist.backends import backend, machine
from keras_dist.backends.kernels import Trial
from keras_dist.backends.ownership import is_first_process, process_count
from keras_dist.cluster import meetings
from keras_dist.cluster.topology import hardware_of
from keras_dist.core.chips import CHIPS, is_cpu
from keras_dist.core.errors import ProcessError
from keras_dist.core.mesh import Mesh
from keras_dist.ops import kernel_trials
from keras_dist.tools.check import comparisons, timing
from keras_dist.tools.check.findings import Findings, Outcome, Speed

_PACKAGES = """keras jax jaxlib jax-cuda13-plugin jax-cuda12-plugin nvidia-cudnn-cu13
    nvidia-cudnn-cu12 nvidia-nccl-cu13 nvidia-nccl-cu12 tokamax libtpu tensorflow numpy""".split()
_IDLE_GPUS = (
    "Install keras-dist's `cuda` or `tensorflow-cuda` extra in an environment of its own, and a "
    "driver for its CUDA. To check the CPUs instead, set CUDA_VISIBLE_DEVICES to nothing."
)
_BAD_KERNEL = (
    "Training leaves out a kernel that fails, and is right but slower. Install the versions that "
    "keras-dist's extra for this device brings, and the newest driver."
)
_BAD_COLLECTIVE = (
    "Do not train on these devices together. Run again with NCCL_DEBUG=INFO, and check the links "
    "between them, the driver, and the size of /dev/shm."
)
_BAD_STEP = (
    "Do not trust training here. Try keras.config.disable_flash_attention(), and report this "
    "output to keras-dist."
)
_NO_SPEED = "Free the devices of other jobs, and run it again."


def check(splits_cpu: bool) -> Findings:
    """Runs all checks. With `splits_cpu`, a lone process makes four virtual CPU devices."""
    kd.initialize()
    if splits_cpu and process_count() == 1:
        backend().devices.use_virtual_devices(4)
    mesh = kd.DeviceMesh((-1,), ("all",)).abstract_mesh
    chip, devices = hardware_of(mesh.devices), mesh.devices
    described = {
        "count": len(devices),
        "kind": chip.name,
        "memory_bytes": chip.memory,
        "processes": process_count(),
    }
    findings = Findings(keras.backend.backend(), _versions(), described, is_first_process())
    if is_cpu(chip) and machine.visible_gpus() and os.environ.get("JAX_PLATFORMS") != "cpu":
        fault = "the machine has some, and the backend uses none"
        findings.outcomes.append(Outcome("GPUs", fault, _IDLE_GPUS))
    kernels = backend().kernels
    trials, absent = kernels.trials_for(mesh) if kernels else ([], [])
    findings.notes += absent
    for trial in trials:
        _attempt(findings, str(trial), functools.partial(_tried, trial), _BAD_KERNEL)
    for name, compare in comparisons.collectives(devices):
        _attempt(findings, name, compare, _BAD_COLLECTIVE)
    dtype = "float32" if is_cpu(chip) or chip.name == "t4" else "mixed_bfloat16"
    for name, compare in comparisons.train_steps(devices, dtype, has_kernels=bool(trials)):
        _attempt(findings, name, compare, _BAD_STEP)
    _race(findings, mesh, dtype, has_kernels=bool(trials))
    return findings


def _versions() -> dict[str, str]:
    found = {"keras-dist": kd.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _tried(trial: Trial) -> tuple[str | None, str]:
    return kernel_trials.fault_in(trial, is_shared=False), ""


def _attempt(findings: Findings, name: str, compare: comparisons.Comparison, remedy: str) -> None:
    """Runs one check and records its outcome. A fault in any process counts for all."""
    if findings.is_first_process:
        print(f"Checking {name} ...", file=sys.stderr, flush=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kd.LayoutWarning)
        try:
            fault, detail = compare()
        except ProcessError:
            raise
        except Exception as error:  # noqa: BLE001  The other checks are still worth having.
            fault, detail = f"{type(error).__name__}: {str(error).strip()[:500]}", ""
    said = [str(x.message) for x in caught if x.category is kd.LayoutWarning]
    findings.notes += [text for text in said if text.startswith("The kernel for")]
    faults = meetings.exchange(f"checking {name}", fault, meetings.long_timeout())
    findings.outcomes.append(Outcome(name, next(filter(None, faults), None), remedy, detail))
    if findings.is_first_process and any(faults):  # A job's time may run out before the report.
        print(f"  It failed: {findings.outcomes[-1].fault}", file=sys.stderr, flush=True)


def _race(findings: Findings, mesh: Mesh, dtype: str, has_kernels: bool) -> None:
    chip = hardware_of(mesh.devices)
    sizes = timing.decoder_for(chip, dtype, has_kernels)
    race, findings.model = timing.Race(sizes, mesh.devices, chip), str(sizes)

    def timed(side: str, measure: Callable[[], Speed]) -> tuple[None, str]:
        findings.speeds[side] = measure()
        return None, ""

    _attempt(findings, "a dry run", lambda: timed("dry_run", race.dry_run), _BAD_STEP)
    _attempt(findings, "training at full size", lambda: timed("keras_dist", race.ours), _NO_SPEED)
    _attempt(findings, "stock Keras", lambda: timed("stock", race.stock), "")
    if fault := findings.outcomes.pop().fault:  # That says nothing against this installation.
        findings.notes.append(f"Stock Keras could not train this model: {fault}")
    if chip.name not in CHIPS:
        findings.notes.append(
            "MFU is against a large matmul's speed here. A dry run knows no times for this device."
        )
    if is_cpu(chip):
        findings.notes.append(
            "Measured memory is the process's growth for each device, the compiler's included."
        )
