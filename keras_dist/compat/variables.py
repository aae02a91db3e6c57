"""What Keras keeps inside a variable, an optimizer, a mesh and a layout."""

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
MESH_DEVICES = "_devices"
OPTIMIZER_VARIABLES = "_variables"
ADAFACTOR_SLOTS = {"_r": "row", "_c": "column"}


def stored_value(variable: keras.Variable) -> Tensor:
    """The variable's storage, whatever scope is open. None until it is allocated."""
    return vars(variable).get("_value")


class VariableView(View):
    storage, shape, dtype = private("_value"), private("_shape"), private("_dtype")
    layout = private("_layout")
    """Keras lays out whatever is assigned to the variable by this."""


@functools.cache
def without_storage(
    base: type,
    placeholder: Callable[[keras.Variable], Tensor | None],
    is_real: Callable[[], bool] = bool,
) -> type:
    """A class of variables that read as `placeholder` says or as zeros, and drop assignments.

    While `is_real` says so, they act as any other.
    """

    class StandIn(base):
        holds_no_memory = True

        @property
        def value(self) -> Tensor:
            if is_real() or value_in_stateless_scope(self) is not None:
                return super().value
            if (given := placeholder(self)) is not None:
                return given
            return self._maybe_autocast(keras.ops.zeros(self._value.shape, self._value.dtype.name))

        def __array__(self, dtype: str | None = None, copy: bool | None = None) -> np.ndarray:
            return np.zeros(self._value.shape, dtype or self._value.dtype)

        def _direct_assign(self, value: Tensor) -> None:
            if is_real():
                super()._direct_assign(value)

    return StandIn


class OptimizerView(View):
    iterations, key_of = private("_iterations"), private("_var_key")


def layouts_in(
    layout_map: keras.distribution.LayoutMap,
) -> dict[str, keras.distribution.TensorLayout]:
    """The map's own dict, by pattern."""
    return layout_map._layout_map


def set_layout_map(distribution: Distribution, layout_map: keras.distribution.LayoutMap) -> None:
    distribution._layout_map = layout_map


class CheckedTensorLayout(keras.distribution.TensorLayout):
    """Leaves the check of its axes to `check_axes`, and lets its mesh be set again."""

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
    """The sets in which an optimizer notes the variables that it has seen."""
    return list(optimizer._tracker.stored_ids.values())
