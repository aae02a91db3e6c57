"""Private attributes of Keras's variables, optimizers, meshes and layouts."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_dist.compat.lookup import View, internal, private
from keras_dist.compat.scopes import value_in_stateless_scope
from keras_dist.core.types import Tensor

BaseOptimizer: Any = internal("optimizers.base_optimizer", "BaseOptimizer")
Distribution: Any = internal("distribution.distribution_lib", "Distribution")
draw_seed: Any = internal("random.seed_generator", "draw_seed")
MESH_DEVICES = "_devices"
OPTIMIZER_VARIABLES = "_variables"
ADAFACTOR_SLOTS = {"_r": "row", "_c": "column"}


def stored_value(variable: keras.Variable) -> Tensor:
    """The variable's storage, whatever scope is open. None until it is allocated."""
    return vars(variable).get("_value")


class VariableView(View):
    storage, shape, dtype = private("_value"), private("_shape"), private("_dtype")
    layout = private("_layout")
    """The layout that Keras gives to any value assigned to the variable."""


@functools.cache
def without_storage(
    base: type,
    placeholder: Callable[[keras.Variable], Tensor | None],
    is_real: Callable[[], bool] = bool,
) -> type:
    """Returns a variable class that reads as `placeholder` or zeros, and ignores assignments.

    While `is_real()` is true, its variables behave normally.
    """

    class StandIn(base):
        holds_no_memory = True

        @property
        def value(self) -> Tensor:
            if is_real() or value_in_stateless_scope(self) is not None:
                return super().value
            if (given := placeholder(self)) is not None:
                return given
            return self._maybe_autocast(keras.ops.zeros(self.shape, self._value.dtype.name))

        def __array__(self, dtype: str | None = None, copy: bool | None = None) -> np.ndarray:
            return np.zeros(self.shape, dtype or self._value.dtype)

        def _direct_assign(self, value: Tensor) -> None:
            if is_real():
                super()._direct_assign(value)

    return StandIn


@functools.cache
def with_own_storage(
    base: type,
    is_plain: Callable[[keras.Variable], bool],
    read: Callable[[keras.Variable], Tensor],
    written: Callable[[keras.Variable, Tensor], Tensor],
    is_as_stored: Callable[[], bool],
) -> type:
    """Returns a variable class whose storage may be padded, or in the host's memory.

    While `is_as_stored()` is true, reads and assignments use that storage as it is.
    """

    class Stored(base):
        has_own_storage = True

        @property
        def value(self) -> Tensor:
            if is_plain(self) or is_as_stored() or value_in_stateless_scope(self) is not None:
                return super().value
            return self._maybe_autocast(read(self))

        def assign(self, value: Tensor) -> Tensor:
            if not is_as_stored():
                return super().assign(value)
            self._value = value
            return value

        def _direct_assign(self, value: Tensor) -> None:
            self._value = written(self, value)

        def __deepcopy__(self, memo: dict[int, object]) -> "Stored":
            twin = memo[id(self)] = object.__new__(type(self))
            twin.__dict__.update(copy.deepcopy(vars(self), memo))
            return twin

        def __reduce__(self) -> tuple[object, ...]:
            state = {**vars(self), "_value": keras.ops.array(self.numpy())}
            return object.__new__, (base,), state

    Stored.__name__ = base.__name__
    return Stored


class OptimizerView(View):
    iterations, key_of = private("_iterations"), private("_var_key")


def layouts_in(
    layout_map: keras.distribution.LayoutMap,
) -> dict[str, keras.distribution.TensorLayout]:
    """Returns the layout map's internal dict from pattern to layout, not a copy."""
    return layout_map._layout_map


def set_layout_map(distribution: Distribution, layout_map: keras.distribution.LayoutMap) -> None:
    distribution._layout_map = layout_map


class CheckedTensorLayout(keras.distribution.TensorLayout):
    """A layout whose mesh can be set again, and whose subclass validates axes in `check_axes`."""

    @property
    def device_mesh(self) -> keras.distribution.DeviceMesh:
        return self._device_mesh

    @device_mesh.setter
    def device_mesh(self, device_mesh: keras.distribution.DeviceMesh) -> None:
        self.check_axes(device_mesh)
        self._device_mesh = device_mesh

    def _validate_axes(self) -> None:
        self.check_axes(self.device_mesh)


def uncast_value(variable: keras.Variable) -> Tensor:
    with internal("backend.common", "AutocastScope")(None):
        return variable.value


def optimized_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def optimizer_registries(optimizer: keras.Optimizer) -> list[Any]:
    """Returns the sets of ids with which an optimizer tracks its variables."""
    return list(optimizer._tracker.stored_ids.values())
