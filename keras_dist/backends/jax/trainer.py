"""The JAX trainer: batches of any size, and state that survives an error."""

import contextvars
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.jax import cpu_schedule, gpus, shardings, stand_ins
from keras_dist.backends.jax.tpu_options import tpu_options
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import calls, jax_attention, jax_convolutions, jax_losses, jax_state
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.training.step import planning_first
from keras_dist.layout import dry, placing
from keras_dist.cluster.topology import platform_of
from keras_dist.model.policy import Policy, active_policy, using
from keras_dist.model.records import layer_record, policy_of
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.specs import signals
from keras_dist.core.derived_specs import spread
from keras_dist.core.mesh import Placement
from keras_dist.core.spec import whole


@dataclass
class _Making:
    """The function that Keras is making."""

    model: Any
    policy: Policy
    kind: str
    steps_jitted: int = 0

    @property
    def trains(self) -> bool:
        return self.kind == "train"


_making: contextvars.ContextVar[_Making | None] = contextvars.ContextVar("making", default=None)


def register(hooks: Hooks) -> None:
    trainer, module = compat.trainer_class(), compat.trainer_module()
    for kind in ("train", "test", "predict"):
        hooks.wrap(trainer, f"make_{kind}_function", _make_function)
        hooks.wrap(trainer, f"make_{kind}_function", _one_thread_at_a_time)
    hooks.wrap(module, "jit", _jit)
    hooks.wrap(module, compat.jax_batch_placer_name(), _place_batch)
    for part in (jax_state, jax_attention, jax_convolutions, jax_losses):
        part.register(hooks)


def _one_thread_at_a_time(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    with layer_record(model).lock:
        return original(model, *args, **kw)


def _make_function(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    name = original.__name__.removeprefix("make_")
    kind, before = name.removesuffix("_function"), getattr(model, name)
    # By now Keras has built whatever was unbuilt when the step was asked for.
    policy = policy_of(model) if before else placing.prepare(model)
    if policy is None:
        return original(model, *args, **kwargs)
    calls.before_first_step(model)

    def make(*args: Any, **kwargs: Any) -> Any:
        token = _making.set(_Making(model, policy, kind))
        try:
            with using(policy), stand_ins.described():
                return original(model, *args, **kwargs)
        finally:
            _making.reset(token)

    def make_aside() -> Any:
        installed = getattr(model, name)
        make(force=True)
        made = getattr(model, name)
        setattr(model, name, installed)
        return made

    result = make(*args, **kwargs)
    if getattr(model, name) is not before and policy.wants_plan(model, kind):
        setattr(model, name, planning_first(model, policy, kind, make_aside))
    return result


def _jit(jit: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    making = _making.get()
    if making is None or "donate_argnums" not in options:
        return jit(function, **options)
    # Keras jits the step first, and then perhaps a loop over a stack of batches.
    takes_one_batch = making.steps_jitted == 0
    making.steps_jitted += 1

    name, splits = getattr(function, "__name__", "step"), _splits_by_batch_axes(making)
    # Only the outermost jitted function may have options.
    is_outermost = not compat.stacks_batches(making.model) or not takes_one_batch
    platform = platform_of(making.policy.grid)
    stock = function
    if making.trains and takes_one_batch:
        function = making.policy.planned_step(making.model, function)
    if platform == "tpu" and is_outermost:
        limit = making.policy.compiler_memory_limit()
        options["compiler_options"] = tpu_options(len(making.model.weights), limit)
    if platform == "gpu" and is_outermost and gpus.is_nvidia(making.policy.grid.devices[0]):
        options["compiler_options"] = gpus.compiler_options()
    if platform == "cpu":
        # Under a plan, a weight on the batch's axes need not be gathered at all.
        if takes_one_batch and function is stock:
            shards = making.policy.grid.count(making.policy.batch_spec(1)[0])
            has_rules = bool(getattr(making.policy, "layout_map", None))
            function = cpu_schedule.just_in_time(function, splits, shards, has_rules)
        if making.trains and any(splits) and is_outermost:
            options["compiler_options"] = cpu_schedule.CPU_OPTIONS

    def step(state: Any, data: Any) -> Any:
        # A batch that does not divide arrives replicated. In here its shards may be uneven.
        with signals.allowed(), shardings.allowing_uneven_shards():
            data = lay_out_batch(data, making.policy) if takes_one_batch else data
            results, state = function(state, data)
        return jax.tree.map(lambda x: _pinned(x, making), results), state

    step.__name__ = name
    if making.trains:
        compiled = functools.partial(_called, jit(step, **options))
        return jax_state.remembering_state(compiled, making.model)
    return _borrowing_state(jit, step, options["out_shardings"][1], making.policy)


def _pinned(result: Any, making: _Making) -> Any:
    """Logs are replicated. Predictions go by rows, and take the other axes wherever they divide."""
    if not backend().is_traced(result) or not result.ndim:
        return result
    grid, spec = making.policy.grid, whole(result.ndim)
    if making.kind == "predict":
        by_rows = grid.fit(result.shape, making.policy.batch_spec(result.ndim))
        spec = spread(grid, result.shape, by_rows, grid.axis_names)
    return backend().constrain(result, grid, spec)


def _splits_by_batch_axes(making: _Making) -> list[cpu_schedule.Split | None]:
    """For each weight of the step's state, where it must be gathered to meet the batch."""
    grid, batch_axes = making.policy.grid, set(making.policy.batch_spec(1)[0])

    def split_of(weight: Any) -> cpu_schedule.Split | None:
        placement = placement_of(weight)
        for dim, axes in enumerate(placement.spec if placement else ()):
            if (count := grid.count(batch_axes.intersection(axes))) > 1:
                return cpu_schedule.Split(dim, count)
        return None

    model = making.model
    return list(map(split_of, model.trainable_variables + model.non_trainable_variables))


def _called(jitted: Any, state: Any, data: Any) -> Any:
    if compile_instead := dry.compile_instead.get():
        compile_instead(jitted.trace(state, data))
    return jitted(state, data)


def _borrowing_state(
    jit: Callable[..., Any], step: Callable[..., Any], layouts: Any, policy: Policy
) -> Callable[..., Any]:
    """Neither consumes nor copies the weights: it returns only the state that changed."""

    def changes(state: Any, data: Any) -> Any:
        outputs, new_state = step(state, data)
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
        return outputs, [None if new is old else new for old, new in pairs]

    changes.__name__ = step.__name__
    compiled = jit(changes, out_shardings=(None, jax.tree.leaves(layouts)))

    def run(state: Any, data: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in jax.tree.leaves(data)):
            data = lay_out_batch(data, policy)  # Keras 3.15's `predict_on_batch` does not.
        outputs, changed = _called(compiled, state, data)
        leaves, structure = jax.tree.flatten(state)
        merged = (old if new is None else new for old, new in zip(leaves, changed, strict=True))
        return outputs, jax.tree.unflatten(structure, merged)

    return run


def _place_batch(
    original: Callable[..., Any], data: Any, layouts: Any = None, **kwargs: Any
) -> Any:
    """Keras would use the first batch's layouts for all, and cannot merge axes."""
    policy = active_policy()
    if policy is None:
        return original(data, layouts, **kwargs)
    stacked = int(kwargs.get("is_super_batch", False))

    def place(x: Any) -> Any:
        if not isinstance(x, np.ndarray | jax.Array):
            return x
        spec = policy.grid.fit(x.shape, whole(stacked) + policy.batch_spec(x.ndim - stacked))
        layout = backend().native_layout(Placement(policy.grid, spec))
        if dry.is_dry_run():
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=layout)
        if not layout.is_fully_addressable:
            return backend().place(x, Placement(policy.grid, spec))
        return jax.device_put(x, layout) if isinstance(x, jax.Array) else original(x, layout)

    return keras.tree.map_structure(place, data)
