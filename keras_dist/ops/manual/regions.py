"""The public functions that open and close a manual region, where SPMD partitioning is off."""

from typing import Any

import keras

from keras_dist.core.export import export
from keras_dist.core.types import LayoutLike, Tensor
from keras_dist.ops.manual.boundaries import Enter, Leave, enter, mesh_for
from keras_dist.ops.manual.local_ops import is_symbolic
from keras_dist.ops.manual.local_tensors import region_of
from keras_dist.sharding.device_mesh import as_mesh, check_same_mesh, public_mesh
from keras_dist.sharding.tensor_layout import as_layout


@export
def enable_manual_sharding(
    x: Tensor, spec: LayoutLike, *, mesh: keras.distribution.DeviceMesh = None
) -> Tensor:
    """Returns one device's shard of `x`, with the shard's shape.

    Whatever `keras.ops` and layers compute from it is local too, and devices exchange nothing but
    what `keras_dist.collectives` say. Other tensors and weights take part whole.

    Args:
        x: A tensor, a variable or a NumPy array.
        spec: The axes that split each dimension, as in a `TensorLayout`.
        mesh: By default, the current distribution's.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    local.shape  # (4, 8)
    ```
    """
    layout = as_layout(spec)
    mesh = layout.device_mesh if mesh is None else mesh
    given = None if mesh is None else as_mesh(mesh).abstract_mesh
    if not isinstance(x, keras.KerasTensor):
        if not hasattr(x, "shape") and not isinstance(x, list | tuple | int | float):
            raise TypeError(f"Expected a tensor, a variable or an array, but got {x!r}.")
        return enter(x, layout.spec, mesh_for(None, given))
    operation = Enter(layout.spec)
    operation.given_mesh = given
    return operation(x)


@export
def disable_manual_sharding(
    x: Tensor, spec: LayoutLike, full_shape: Any, *, mesh: keras.distribution.DeviceMesh = None
) -> Tensor:
    """Joins the devices' local tensors into a global one, which is partitioned as usual again.

    Args:
        x: A local tensor.
        spec: The axes along which each dimension is joined. Along every other axis the local
            tensors must be equal.
        full_shape: The result's shape, as a check. None stands for any size.
        mesh: If given, it must be the region's.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    doubled = keras_dist.disable_manual_sharding(local * 2, ("batch", None), (8, 8))
    ```
    """
    region = region_of(x)
    if mesh is not None and region is not None:
        check_same_mesh(as_mesh(mesh), public_mesh(region.mesh), "This mesh and the region's")
    leave = Leave(as_layout(spec).spec, full_shape, name=None if is_symbolic(x) else "leave")
    return leave.symbolic_call(x) if is_symbolic(x) else leave.call(x)
