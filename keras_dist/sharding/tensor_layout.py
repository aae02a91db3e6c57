"""`TensorLayout`, and getting and setting a tensor's layout."""

from __future__ import annotations

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.export import export
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, Spec, pad, parse_spec, replicated, to_public, used_axes
from keras_dist.core.types import Function, LayoutLike, Tensor
from keras_dist.runtime.reporting import report
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh, public_mesh


@export
class TensorLayout(compat.CheckedTensorLayout):
    """Which mesh axes split each dimension of a tensor.

    Args:
        axes: A tuple, list or `PartitionSpec` with an entry for each dimension: None, an axis
            name, or a tuple of names (major first). Dimensions left out at the end are replicated.
        device_mesh: May be set later, as a `LayoutMap` does.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    layout = keras_dist.TensorLayout((("batch", "model"), None), mesh)
    ```
    """

    def __init__(self, axes: LayoutLike, device_mesh: keras.distribution.DeviceMesh = None):
        self.spec = parse_spec(axes)
        super().__init__(to_public(self.spec), device_mesh)

    def check_axes(self, device_mesh: DeviceMesh | None) -> None:
        if device_mesh is not None:
            mesh = as_mesh(device_mesh).abstract_mesh
            mesh.check_axes(used_axes(self.spec), f"The layout {self.axes}")

    @property
    def backend_layout(self) -> Tensor:
        """The `NamedSharding` or `dtensor.Layout`."""
        return backend().arrays.native_layout(Placement(_mesh_of(self), self.spec))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, keras.distribution.TensorLayout):
            return NotImplemented
        return self.axes == as_layout(other).axes and self.device_mesh == other.device_mesh

    def __hash__(self) -> int:
        return hash(self.axes)

    def __deepcopy__(self, memo: object) -> TensorLayout:
        return TensorLayout(self.axes, self.device_mesh)


def as_layout(layout: LayoutLike) -> TensorLayout:
    if isinstance(layout, TensorLayout):
        return layout
    if isinstance(layout, keras.distribution.TensorLayout):
        return TensorLayout(layout.axes, layout.device_mesh)
    return TensorLayout(layout)


def layout_on(mesh: DeviceMesh, spec: Spec) -> TensorLayout:
    return TensorLayout(to_public(spec), mesh)


def _mesh_of(layout: TensorLayout) -> Mesh:
    mesh = layout.device_mesh or getattr(keras.distribution.distribution(), "device_mesh", None)
    if mesh is None:
        raise ValueError(
            f"The layout {layout.axes} has no mesh. Give it one, as in "
            "TensorLayout(axes, device_mesh), or set a distribution."
        )
    layout.check_axes(mesh)
    return as_mesh(mesh).abstract_mesh


def placement_of(x: Tensor) -> Placement | None:
    value = compat.stored_value(x) if isinstance(x, keras.Variable) else x
    return backend().arrays.placement_of(value)


@export
def get_layout(x: Tensor) -> TensorLayout:
    """The layout that a variable or tensor really has, read from the backend.

    Args:
        x: A variable, or a tensor outside a compiled function.

    Returns:
        A layout with an entry for every dimension. For something that lies on a single device,
        they are all None, and so is its `device_mesh`.

    ```python
    keras_dist.get_layout(keras.ops.ones((4, 8))).axes  # (None, None)
    ```
    """
    if isinstance(x, keras.KerasTensor) or backend().arrays.is_traced(x):
        raise TypeError(
            "A symbolic or traced tensor has no layout yet. Call get_layout on a variable, or on "
            "a result outside the compiled function."
        )
    if not hasattr(x, "shape"):
        raise TypeError(f"Expected a variable or a tensor, but got {type(x).__name__}.")
    placement = placement_of(x)
    if placement is None:
        return TensorLayout(replicated(len(x.shape)))
    return layout_on(public_mesh(placement.mesh), placement.spec)


@export
def distribute_tensor(x: Tensor, layout: LayoutLike) -> Tensor:
    """Lays out an array or tensor. Inside a compiled function, it constrains the tensor.

    Gradients pass through. A dimension that its axes do not divide is replicated, with a
    `LayoutWarning`.

    Args:
        x: A NumPy array, tensor or variable. A `KerasTensor` is returned as it is.
        layout: A `TensorLayout`. One with no mesh uses the current distribution's.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    x = keras_dist.distribute_tensor(np.ones((4, 8)), keras_dist.TensorLayout(("batch",), mesh))
    ```
    """
    if isinstance(x, keras.KerasTensor):
        return x
    layout = as_layout(layout)
    mesh = _mesh_of(layout)
    if isinstance(x, keras.Variable) or keras.ops.is_tensor(x):
        x = backend().arrays.read(x.value if isinstance(x, keras.Variable) else x)
    else:
        x = backend().arrays.host_array(x, None)
    shape = tuple(x.shape)
    if len(layout.spec) > len(shape):
        raise ValueError(
            f"The layout {layout.axes} has {len(layout.spec)} entries, but the tensor has shape "
            f"{shape}. Give one entry per dimension."
        )
    spec = pad(layout.spec, len(shape))
    if backend().arrays.is_traced(x):
        return constrain(x, mesh, spec)
    fitted = mesh.fit(shape, spec)
    if fitted != spec:
        report(
            f"The layout {layout.axes} on the mesh {mesh} does not divide a tensor of shape "
            f"{shape} evenly, so it gets {to_public(fitted)}. Pad that dimension to shard it.",
            strict=getattr(keras.distribution.distribution(), "strict", False),
        )
    if backend().arrays.is_tensor(x):
        return constrain(x, mesh, fitted)
    return backend().arrays.place(x, Placement(mesh, fitted))


def constrain(x: Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
    if compat.in_symbolic_scope() and backend().arrays.is_traced(x):
        return x
    return compat.with_notes_of(x, backend().arrays.constrain(x, mesh, spec))


def constrain_gradient(x: Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
    """Constrains the gradient of `x` to `spec`, which `constrain` does not do on TensorFlow."""

    @keras.ops.custom_gradient
    def same(x: Tensor) -> tuple[Tensor, Function]:
        return x, lambda upstream: constrain(upstream, mesh, spec)

    return compat.with_notes_of(x, same(x))
