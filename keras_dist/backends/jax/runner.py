"""Jitting and running a step on JAX, so that its state survives an error."""

import functools
import math
from typing import Any

import jax
import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends.batches import shapes_of
from keras_dist.backends.jax import arrays, cpu_schedule, offload, padding
from keras_dist.backends.jax.compiler import JaxLoweredStep, memory_shortage, step_options
from keras_dist.backends.jax.cpu_schedule import BatchSplit
from keras_dist.backends.jax.trainer_state import set_state, state_variables
from keras_dist.backends.step_protocol import State, StepInputs, StepSettings
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.derived_specs import spread
from keras_dist.core.spec import replicated
from keras_dist.core.types import Device, Function, Json, Nested, Tensor, Transform, unchanged
from keras_dist.runtime import signals
from keras_dist.runtime.trace import tracing

_SCAN = "multi_step_scan"


class JaxRunner:
    def __init__(self, model: keras.Model, settings: StepSettings, is_stacked: bool) -> None:
        self._model, self._settings, self._is_stacked = model, settings, is_stacked
        self._splits = _batch_splits(model, settings.roles)
        self._jitted: dict[str, Any] = {}
        self._lowered: dict[str, JaxLoweredStep] = {}
        is_compiled = model.jit_compile and not model.run_eagerly
        predicts = settings.kind == "predict"
        step = self._predict_step if predicts else getattr(model, f"{settings.kind}_step")
        groups = state_variables(model, settings.kind)
        step = padding.on_padded_state(settings.transform(step), groups, is_compiled)
        stored = (compat.stored_value(v) for group in groups for v in group)
        on_host = [place for place, x in enumerate(stored) if offload.is_on_host(x)]
        step = offload.streaming(step, on_host, is_compiled)
        if is_compiled:
            step = self._jit(step, f"{settings.kind}_step", is_outermost=not is_stacked)
        if is_compiled and is_stacked:
            jit_scan = functools.partial(self._jit, name=_SCAN, is_outermost=True)
            count, concatenate = model.steps_per_execution, jax.jit if predicts else None
            self._loop = compat.stacked_step_loop(step, jit_scan, count, concatenate)
        elif is_compiled and not compat.IS_KERAS_3_15:  # Keras's loop would jit the step again.
            self._loop = lambda state, batches: step(state, next(batches))
        else:
            self._loop = compat.ModelView(model).step_loop(step, concatenate_outputs=predicts)

    def __call__(self, inputs: StepInputs) -> Nested:
        return self._loop(*inputs.arguments())

    def peak_bytes(self, inputs: StepInputs) -> int:
        try:
            return self.lower(inputs).peak_bytes()
        except RuntimeError as error:
            if shortage := memory_shortage(error):
                return shortage.needed
            raise

    def lower(self, inputs: StepInputs) -> JaxLoweredStep:
        shapes = shapes_of(inputs.batches)
        if shapes not in self._lowered:
            self._lowered[shapes] = self._trace(inputs)
        return self._lowered[shapes]

    def _trace(self, inputs: StepInputs) -> JaxLoweredStep:
        if not self._jitted:
            cause = compat.why_not_jitted(self._model)
            raise ValueError(f"The model {self._model.name!r} has no compiled step: {cause}")
        state, batches = inputs.arguments()
        first, device = next(batches), self._settings.roles.mesh.devices[0]
        if self._is_stacked and not compat.is_short_stack(first):
            traced = self._jitted[_SCAN].trace(state, first)
            return JaxLoweredStep(traced, len(inputs.batches), device)
        step = self._jitted[f"{self._settings.kind}_step"]
        return JaxLoweredStep(step.trace(state, inputs.batches[0]), 1, device)

    def _predict_step(self, state: State, data: Nested) -> Nested:
        outputs, non_trainable = self._model.predict_step(state, data)
        return outputs, (state[0], non_trainable)

    def _jit(self, function: Function, name: str, is_outermost: bool) -> Function:
        def step(state: State, data: Nested) -> Nested:
            # A batch that does not divide arrives replicated. In here its shards may be uneven.
            with signals.allowed(), tracing(allows_uneven_shards=True):
                results, state = function(state, data)
            return jax.tree.map(self._with_even_shards, results), state

        def changes(state: State, data: Nested) -> Nested:
            outputs, new_state = step(state, data)
            pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
            return outputs, [None if new is old else new for old, new in pairs]

        step.__name__ = changes.__name__ = name
        groups = state_variables(self._model, self._settings.kind)
        layouts = tuple(
            [offload.result_layout(compat.stored_value(v)) for v in group] for group in groups
        )
        # Only the outermost jitted function may have options.
        jit = functools.partial(jax.jit, compiler_options=self._options() if is_outermost else None)
        if self._settings.kind != "train":  # The weights are neither donated nor copied.
            self._jitted[name] = jit(changes, out_shardings=(None, jax.tree.leaves(layouts)))
            return functools.partial(self._run_borrowing_state, self._jitted[name])
        self._jitted[name] = jit(step, donate_argnums=0, out_shardings=(None, layouts))
        return functools.partial(self._run_consuming_state, self._jitted[name])

    def _options(self) -> Json:
        settings, mesh = self._settings, self._settings.roles.mesh
        device: Device = mesh.devices[0]
        if device.platform != "cpu":
            return step_options(self._model, settings.kind, settings.roles, settings.memory_limit)
        return cpu_schedule.CPU_OPTIONS if settings.kind == "train" and any(self._splits) else None

    def _run_consuming_state(self, jitted: Function, state: State, data: Nested) -> Nested:
        """Runs a step that donates its state, and stores the new state before any signal."""
        if any(group and arrays.is_traced(group[0]) for group in state):
            return jitted(state, data)
        with signals.held():
            logs, state = jitted(state, data)
            set_state(self._model, state)
        return logs, state

    def _run_borrowing_state(self, jitted: Function, state: State, data: Nested) -> Nested:
        def place(x: Tensor) -> Tensor:  # Keras 3.15's `predict_on_batch` passes NumPy's arrays.
            if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind not in "OSU":
                return arrays.place(x, self._settings.roles.batch_placement(x.shape))
            return x

        outputs, changed = jitted(state, jax.tree.map(place, data))
        leaves, structure = jax.tree.flatten(state)
        merged = (old if new is None else new for old, new in zip(leaves, changed, strict=True))
        return outputs, jax.tree.unflatten(structure, merged)

    def _with_even_shards(self, result: Tensor) -> Tensor:
        """Lays out a result: logs replicated, predictions by rows and then any axes that fit."""
        if not arrays.is_traced(result) or not result.ndim:
            return result
        roles, spec = self._settings.roles, replicated(result.ndim)
        if self._settings.kind == "predict":
            by_rows = roles.batch_placement(result.shape).spec
            spec = spread(roles.mesh, result.shape, by_rows, roles.mesh.axis_names)
        return arrays.constrain(result, roles.mesh, spec)


def scheduling(model: keras.Model, settings: StepSettings) -> Transform:
    device: Device = settings.roles.mesh.devices[0]
    # Under a plan, a weight sharded over the batch axes may need no all-gather.
    if (
        not model.jit_compile
        or model.run_eagerly
        or device.platform != "cpu"
        or settings.follows_plan
    ):
        return unchanged
    splits, shards = _batch_splits(model, settings.roles), settings.roles.batch_shards
    return lambda step: cpu_schedule.just_in_time(step, splits, shards, settings.has_rules)


def _batch_splits(model: keras.Model, roles: AxisRoles) -> list[BatchSplit | None]:
    """Returns, per weight, how the batch axes shard it. None if they do not, or it is small."""

    def split_of(weight: keras.Variable) -> BatchSplit | None:
        if math.prod(weight.shape) <= cpu_schedule.SMALL_WEIGHT:
            return None
        placement = arrays.placement_of(compat.stored_value(weight))
        for dim, axes in enumerate(placement.spec if placement else ()):
            if (count := roles.mesh.count(set(roles.tokens).intersection(axes))) > 1:
                return BatchSplit(dim, count)
        return None

    return list(map(split_of, model.trainable_variables + model.non_trainable_variables))
