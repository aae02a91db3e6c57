"""Compiling a step without running it, and choosing XLA's options."""

import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import keras
from jax._src import core as jax_core
from jax.interpreters.mlir import ir

from keras_dist import compat
from keras_dist.backends.jax import gpus, hlo, offload, stand_ins, timeline, tpus
from keras_dist.backends.jax.flops import model_flops
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.shardings import can_run, own_device
from keras_dist.backends.jax.trainer_state import state_variables
from keras_dist.backends.scopes import is_dry_run
from keras_dist.backends.step_protocol import CompiledStep, Timing
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.chips import chip_named
from keras_dist.core.errors import NoRoomError
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Device, Function, Json, StepKind
from keras_dist.runtime.trace import current_trace

_UNIQUE = "keras_dist.dry_run"
_NO_DURATIONS = (
    "XLA's schedule has no durations for this step and chip, so each op is priced by its bytes "
    "and FLOPs."
)


class JaxLoweredStep:
    def __init__(self, traced: jax.stages.Traced, steps: int, device: Device) -> None:
        """`steps` is the number of steps that the traced function runs."""
        # Lowering would take a tracer that has escaped from a block for one more argument.
        jax_core.check_eval_args(getattr(traced, "_consts", ()))
        self._traced, self._steps, self._device = traced, steps, device
        self.model_flops = model_flops(traced.jaxpr.jaxpr) / steps
        self.notes: list[str] = []
        self._spans: dict[str, timeline.Span] = {}

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self._traced.lower()

    @functools.cached_property
    def _executable(self) -> Any:
        if not is_dry_run() or not gpus.is_nvidia(self._device):
            return self.lowered.compile()
        module: Any = self.lowered.compiler_ir()
        calls = [] if can_run(self._device) else stand_ins.cudnn_calls(module)
        self.notes += [stand_ins.NOTE] * bool(calls)
        with tempfile.TemporaryDirectory() as folder, stand_ins.in_place_of(calls):
            options = timeline.dump_options(folder) | (stand_ins.OPTIONS if calls else {})
            # A hit in JAX's compilation cache would dump no timeline, so make the module unique.
            module.operation.attributes[_UNIQUE] = ir.StringAttr.get(folder, module.context)
            try:
                executable = self.lowered.compile(options)
            finally:
                del module.operation.attributes[_UNIQUE]
            self._spans = timeline.read_spans(folder)
        return executable

    def peak_bytes(self) -> int:
        stats = self._executable.memory_analysis()
        peak = stats.argument_size_in_bytes + stats.output_size_in_bytes
        return peak + stats.temp_size_in_bytes - stats.alias_size_in_bytes

    def compile(self, mesh: Mesh, slices: Sequence[int], chip: Hardware) -> CompiledStep:
        executable, peak, steps = self._executable, self.peak_bytes(), self._steps
        program = hlo.Program(executable.as_text())
        costs = executable.cost_analysis() or {}
        collectives = [
            dataclasses.replace(each, count=-(-each.count // steps), bytes=each.bytes // steps)
            for each in program.collectives(mesh, slices)
        ]
        # The compiler counts a loop's body once. Each byte is at least written and read.
        matmul_flops = program.product_flops() / steps
        accessed = costs.get("bytes accessed", 2 * peak)
        loop = program.decoding_loop()
        per_token = program.collectives(mesh, slices, loop) if loop else []
        if not gpus.is_nvidia(self._device):
            flops = max(costs.get("flops", 0), matmul_flops)
            return CompiledStep(executable, peak, flops, accessed, collectives, None, per_token)

        def link_seconds(collective: hlo.Instruction) -> tuple[float, bool]:
            use = program.use_of(collective, mesh, slices)
            return (use.seconds(mesh, slices, chip), use.crosses_slices) if use else (0, False)

        # XLA's durations are for the chip that it compiled for.
        is_same_chip = chip.name == getattr(chip_named(self._device.device_kind), "name", None)
        spans = self._spans if is_same_chip else {}
        if not spans:
            self.notes.append(_NO_DURATIONS)
        if repeated := program.count(r"\.remat\d*$"):
            self.notes.append(f"XLA itself rematerializes {repeated} ops, to save memory.")
        replay = timeline.Replay(program, spans, chip, link_seconds)
        timing = Timing(*(seconds / steps for seconds in replay.timing()))
        token = per_token, replay.timing(loop).seconds if loop else None
        return CompiledStep(executable, peak, matmul_flops, accessed, collectives, timing, *token)


def step_options(
    model: keras.Model, kind: StepKind, roles: AxisRoles, memory_limit: int | None
) -> Json:
    """Returns the compiler options for a step of any kind, including `generate`."""
    device = own_device(roles.mesh)
    if device.platform == "tpu":
        return tpus.compiler_options(len(model.weights), memory_limit)
    if not gpus.is_nvidia(device):
        return None
    policies = [layer.dtype_policy for layer in compat.all_layers(model)]
    if can_run(device) and any(x.compute_dtype in ("bfloat16", "float16") for x in policies):
        tokamax_library.import_ahead()
    has_float8 = any(policy.quantization_mode == "float8" for policy in policies)
    stored = (compat.stored_value(v) for group in state_variables(model, kind) for v in group)
    stored = (x for x in stored if not offload.is_on_host(x))
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in stored)
    shards = roles.mesh.count(roles.tokens)
    return gpus.compiler_options(device, shards, has_float8, held, memory_limit)


def jit(original: Function, /, *args: object, **kwargs: object) -> object:
    own = current_trace().jit
    return own(original, *args, **kwargs) if own and args else original(*args, **kwargs)


def memory_shortage(error: BaseException) -> NoRoomError | None:
    """Parses the TPU compiler's out-of-memory error. Returns None for any other."""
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
