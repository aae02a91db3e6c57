"""The `Trainer` protocol for Keras's JAX trainer, and the placement of its batches."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends.batches import rows_of, take
from keras_dist.backends.jax import arrays, compiler, trainer_state
from keras_dist.backends.jax.generation import generator as generator
from keras_dist.backends.jax.runner import JaxRunner
from keras_dist.backends.jax.runner import scheduling as scheduling
from keras_dist.backends.scopes import active_roles, is_dry_run
from keras_dist.backends.step_protocol import StepInputs, StepSettings
from keras_dist.core.types import Device, Function, Nested, StepKind, Tensor

contexts_restored = contextlib.nullcontext
moving_variables = trainer_state.moving_variables
memory_shortage = compiler.memory_shortage


def take_inputs(model: keras.Model, kind: StepKind, arguments: Sequence[Nested]) -> StepInputs:
    state, iterator = arguments
    items = batches = take(iterator, 1 if stacks_batches(model) else model.steps_per_execution)
    if stacks_batches(model) and compat.is_short_stack(items[0]):
        batches = list(items[0])
    elif stacks_batches(model):
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items[0])
        batches = [one] * rows_of(items[0])
    return StepInputs(batches, lambda: (state, iter(items)), state)


def runner(model: keras.Model, settings: StepSettings, stock: Callable[[], Function]) -> JaxRunner:
    return JaxRunner(model, settings, stacks_batches(model))


def sync(model: keras.Model) -> None:
    model.jax_state_sync()


def optimizer_state(model: keras.Model, arguments: Sequence[Nested]) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(model.optimizer.variables, arguments[0][2], strict=True)))


def metrics_state(model: keras.Model, state: Nested) -> keras.StatelessScope:
    return keras.StatelessScope(list(zip(model.metrics_variables, state[0][-1], strict=True)))


def watch_variables() -> Callable[[Sequence[keras.Variable]], bool]:
    return lambda _: False  # A step here reads its state, and not the variables.


def stacks_batches(model: keras.Model) -> bool:
    return not compat.IS_KERAS_3_15 and model.steps_per_execution > 1


def reads_ahead(platform: str) -> bool:
    return platform != "cpu" and not compat.IS_KERAS_3_15


def place_batch(
    original: Function, /, data: Nested, layouts: Nested = None, **kwargs: bool
) -> Nested:
    roles = active_roles()
    if roles is None:
        return original(data, layouts, **kwargs)

    def place(x: Tensor) -> Tensor:
        if not isinstance(x, np.ndarray | jax.Array):
            return x
        placement = roles.batch_placement(x.shape, stacked=int(kwargs.get("is_super_batch", False)))
        layout = arrays.native_layout(placement)
        if is_dry_run():
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=layout)
        if not layout.is_fully_addressable:
            return arrays.place(x, placement)
        return jax.device_put(x, layout) if isinstance(x, jax.Array) else original(x, layout)

    return keras.tree.map_structure(place, data)


def stock_data_parallel(devices: Sequence[Device]) -> contextlib.AbstractContextManager[object]:
    return keras.distribution.DataParallel(devices=list(devices)).scope()
