"""A workaround for wrong convolution gradients in the partitioner of JAX before 0.12.1.

Where it sums a grouped convolution's kernel gradient over shards of the batch, or any kernel
gradient over shards of a spatial dimension, it sums over all devices. Replicas along another mesh
axis are then counted too, and the gradient is silently a multiple of the right one.
"""

import inspect
from collections.abc import Sequence

import jax

from keras_dist import compat
from keras_dist.backends.jax import arrays
from keras_dist.backends.scopes import active_roles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, replicated
from keras_dist.core.types import Function, Tensor


def has_fault() -> bool:
    return jax.__version_info__ < (0, 12, 1)


def _mesh_with_replicas(*operands: Tensor) -> Mesh | None:
    roles = active_roles()
    if roles is None or sum(size > 1 for size in roles.mesh.shape) < 2:
        return None
    if not all(map(arrays.is_tensor, operands)) or compat.in_symbolic_scope():
        return None
    is_on_mesh = any(arrays.is_traced(x) or arrays.placement_of(x) for x in operands)
    return roles.mesh if is_on_mesh else None


def convolve(
    original: Function, /, lhs: Tensor, rhs: Tensor, *args: object, **kwargs: object
) -> Tensor:
    mesh, roles = _mesh_with_replicas(lhs, rhs), active_roles()
    if mesh is None or roles is None:
        return original(lhs, rhs, *args, **kwargs)
    given = inspect.signature(original).bind(lhs, rhs, *args, **kwargs).arguments
    if given.get("dimension_numbers") is None:
        return original(lhs, rhs, *args, **kwargs)  # Keras always gives them.
    numbers = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, given["dimension_numbers"])
    batch: Axes | None = None
    channels: Axes | None = None
    if given.get("feature_group_count", 1) > 1:
        # With the batch over every axis, there are no replicas to count twice.
        batch, channels = roles.tokens + roles.outside_batch, ()
        rows = lhs.shape[numbers.lhs_spec[0]]
        if not isinstance(rows, int) or (rows % mesh.count(batch) and not arrays.is_staged(lhs)):
            batch = ()
        rhs = arrays.constrain(rhs, mesh, replicated(rhs.ndim))

    def lay_out(x: Tensor, dims: Sequence[int]) -> Tensor:
        by_dim = {dims[0]: batch, dims[1]: channels}
        return arrays.constrain(x, mesh, tuple(by_dim.get(dim, ()) for dim in range(x.ndim)))

    result = original(lay_out(lhs, numbers.lhs_spec), rhs, *args, **kwargs)
    return lay_out(result, numbers.out_spec)


def correlate(
    original: Function, /, a: Tensor, v: Tensor, *args: object, **kwargs: object
) -> Tensor:
    mesh = _mesh_with_replicas(a, v)
    if mesh is None:
        return original(a, v, *args, **kwargs)
    a, v = (arrays.constrain(x, mesh, replicated(x.ndim)) for x in (a, v))
    return arrays.constrain(original(a, v, *args, **kwargs), mesh, replicated(1))
