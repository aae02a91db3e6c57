"""Asking XLA about a step that is not run, and telling it how to compile one."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import keras

from keras_dist.backends.jax import cpu_schedule, gpus, hlo, tpus
from keras_dist.backends.jax.flops import has_name, model_flops
from keras_dist.backends.jax.kernels.local_attention import CUDNN_STAND_IN
from keras_dist.backends.step_protocol import CompiledStep, StepSettings
from keras_dist.core.errors import NoRoomError
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Device, Json


class JaxLoweredStep:
    def __init__(self, traced: jax.stages.Traced, steps: int) -> None:
        """`steps` is how many the traced function runs."""
        self.traced, self._steps = traced, steps
        self.model_flops = model_flops(traced.jaxpr.jaxpr) / steps
        self.notes = []
        if has_name(traced.jaxpr.jaxpr, CUDNN_STAND_IN):
            self.notes.append(
                "cuDNN cannot compile without a GPU, so a blockwise path of about its memory "
                "stands in for its attention kernel."
            )

    @functools.cached_property
    def _executable(self) -> Any:
        return self.traced.lower().compile()

    def peak_bytes(self) -> int:
        stats = self._executable.memory_analysis()
        peak = stats.argument_size_in_bytes + stats.output_size_in_bytes
        return peak + stats.temp_size_in_bytes - stats.alias_size_in_bytes

    def compile(self, mesh: Mesh, slices: Sequence[int]) -> CompiledStep:
        executable, peak, steps = self._executable, self.peak_bytes(), self._steps
        program = hlo.Program(executable.as_text())
        costs = executable.cost_analysis() or {}
        collectives = [
            dataclasses.replace(each, count=-(-each.count // steps), bytes=each.bytes // steps)
            for each in program.collectives(mesh, slices)
        ]
        # The compiler counts a loop's body once. Each byte is at least written and read.
        flops = max(costs.get("flops", 0), program.product_flops() / steps)
        accessed = costs.get("bytes accessed", 2 * peak)
        return CompiledStep(executable, peak, flops, accessed, collectives)


def train_step_options(model: keras.Model, settings: StepSettings, gathers: bool) -> Json:
    """`gathers` says whether some weight is all-gathered to meet the batch."""
    device: Device = settings.roles.mesh.devices[0]
    if device.platform == "tpu":
        return tpus.compiler_options(len(model.weights), settings.memory_limit)
    if gpus.is_nvidia(device):
        return gpus.compiler_options()
    return cpu_schedule.CPU_OPTIONS if device.platform == "cpu" and gathers else None


def memory_shortage(error: BaseException) -> NoRoomError | None:
    """The figures in the TPU compiler's refusal of a program that is too large."""
    size = r"(\d+(?:\.\d+)?)([BKMGT])"
    wordings = (
        rf"\({size}\) exceeds available HBM \({size}\)",
        rf"Used {size} of {size} hbm",
        r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\).*space=hbm",
    )
    for wording in wordings:
        if match := re.search(wording, str(error)):
            needed, available = (
                int(float(match[i]) * 1024 ** "BKMGT".index(match[i + 1])) for i in (1, 3)
            )
            return NoRoomError(str(error), max(needed, available + 1), available)
    return None
