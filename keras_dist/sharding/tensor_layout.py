"""The public layout, and reading and setting a tensor's."""

from __future__ import annotations

from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh, public_mesh
from keras_dist.core.export import export
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.errors import report
from keras_dist.core.spec import OpenSpec, Spec, pad, parse_spec, to_public, used_axes, whole


@export
class TensorLayout(keras.distribution.TensorLayout):
    """Which mesh axes split each dimension of a tensor.

    Args:
        axes: A tuple, list or `PartitionSpec` with an entry for each dimension: None, an axis
            name, or a tuple of names (major first). Dimensions left out at the end stay whole.
        device_mesh: May be set later, as a `LayoutMap` does.

    ```python
    keras_dist.TensorLayout((("data", "fsdp"), None, "tensor"), mesh)
    ```
    """

    def __init__(self, axes: Any, device_mesh: Any = None):
        self.spec = parse_spec(axes)
        super().__init__(to_public(self.spec), device_mesh)

    @property
    def device_mesh(self) -> Any:
        return self._device_mesh

    @device_mesh.setter
    def device_mesh(self, device_mesh: Any) -> None:
        self._device_mesh = TensorLayout(self.axes, device_mesh).device_mesh

    def _validate_axes(self) -> None:
        if self.device_mesh is not None:
            grid = as_mesh(self.device_mesh).grid
            grid.check_axes(used_axes(self.spec), f"The layout {self.axes}")

    @property
    def backend_layout(self) -> Any:
        """The `NamedSharding` or `dtensor.Layout`."""
        return backend().native_layout(Placement(_grid_of(self), self.spec))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, keras.distribution.TensorLayout):
            return NotImplemented
        return self.axes == as_layout(other).axes and self.device_mesh == other.device_mesh

    def __hash__(self) -> int:
        return hash(self.axes)

    def __deepcopy__(self, memo: Any) -> TensorLayout:
        return TensorLayout(self.axes, self.device_mesh)


def as_layout(layout: Any) -> TensorLayout:
    """Accepts Keras's own layouts, and bare axes, too."""
    if isinstance(layout, TensorLayout):
        return layout
    if isinstance(layout, keras.distribution.TensorLayout):
        return TensorLayout(layout.axes, layout.device_mesh)
    return TensorLayout(layout)


def layout_on(mesh: DeviceMesh, spec: Spec) -> TensorLayout:
    return TensorLayout(to_public(spec), mesh)


def _grid_of(layout: TensorLayout) -> Mesh:
    mesh = layout.device_mesh or getattr(keras.distribution.distribution(), "device_mesh", None)
    if mesh is None:
        raise ValueError(
            f"The layout {layout.axes} has no mesh. Give it one, as in "
            "TensorLayout(axes, device_mesh), or set a distribution."
        )
    grid = as_mesh(mesh).grid
    grid.check_axes(used_axes(layout.spec), f"The layout {layout.axes}")
    return grid


def placement_of(x: Any) -> Placement | None:
    return backend().placement_of(backend().stored_value(x) if isinstance(x, keras.Variable) else x)


@export
def get_layout(x: Any) -> TensorLayout:
    """The layout that a variable or tensor really has, read from the backend.

    Returns:
        A layout with an entry for every dimension. For something that lies on a single device,
        they are all None, and so is its `device_mesh`.
    """
    if isinstance(x, keras.KerasTensor) or backend().is_traced(x):
        raise TypeError(
            "A symbolic or traced tensor has no layout yet. Call get_layout on a variable, or on "
            "a result outside the compiled function."
        )
    if not hasattr(x, "shape"):
        raise TypeError(f"Expected a variable or a tensor, but got {type(x).__name__}.")
    placement = placement_of(x)
    if placement is None:
        return TensorLayout(whole(len(x.shape)))
    return layout_on(public_mesh(placement.mesh), placement.spec)


@export
def distribute_tensor(x: Any, layout: Any) -> Any:
    """Lays out an array or tensor. Inside a compiled function, it constrains the tensor.

    Gradients pass through. A dimension that its axes do not divide stays whole, with a
    `LayoutWarning`.

    Args:
        x: A NumPy array, tensor or variable. A `KerasTensor` is returned as it is.
        layout: A `TensorLayout`. One with no mesh uses the current distribution's.
    """
    if isinstance(x, keras.KerasTensor):
        return x
    layout = as_layout(layout)
    mesh = _grid_of(layout)
    if isinstance(x, keras.Variable) or keras.ops.is_tensor(x):
        x = backend().read(x.value if isinstance(x, keras.Variable) else x)
    else:
        x = backend().host_array(x, None)
    shape = tuple(x.shape)
    if len(layout.spec) > len(shape):
        raise ValueError(
            f"The layout {layout.axes} has {len(layout.spec)} entries, but the tensor has shape "
            f"{shape}. Give one entry per dimension."
        )
    spec = pad(layout.spec, len(shape))
    if backend().is_traced(x):
        return constrain(x, mesh, spec)
    fitted = mesh.fit(shape, spec)
    if fitted != spec:
        report(
            f"The layout {layout.axes} on the mesh {mesh} does not divide a tensor of shape "
            f"{shape} evenly, so it gets {to_public(fitted)}. Pad that dimension to shard it.",
            strict=getattr(keras.distribution.distribution(), "strict", False),
        )
    if backend().is_tensor(x):
        return constrain(x, mesh, fitted)
    return backend().place(x, Placement(mesh, fitted))


def constrain(x: Any, mesh: Mesh, spec: OpenSpec) -> Any:
    if compat.in_symbolic_scope() and backend().is_traced(x):
        return x
    return with_notes_of(x, backend().constrain(x, mesh, spec))


def with_notes_of(x: Any, result: Any) -> Any:
    """Gives a copy of a tensor the mask and the logits that Keras has noted on the original."""
    if (mask := compat.get_keras_mask(x)) is not None:
        compat.set_keras_mask(result, mask)
    if hasattr(x, "_keras_logits"):
        result._keras_logits = x._keras_logits
    return result
