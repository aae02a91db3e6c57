"""Steering convolutions around a fault in the partitioner of JAX before 0.12.1.

Where it sums a grouped convolution's kernel gradient over shards of the batch, or any kernel
gradient over shards of a spatial dimension, it sums over all devices. Replicas along another mesh
axis are then counted too, and the gradient is silently a multiple of the right one.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from keras_dist.backends import backend
from keras_dist.backends.jax.arrays import is_staged
from keras_dist.compat.patching import Hooks
from keras_dist.model.policy import active_policy
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, whole


def register(hooks: Hooks) -> None:
    if jax.__version_info__ < (0, 12, 1):
        hooks.wrap(jax.lax, "conv_general_dilated", _convolve)
        hooks.wrap(jax.lax, "conv_transpose", _convolve)
        hooks.wrap(jax.numpy, "correlate", _correlate)


def _mesh_with_replicas(*operands: Any) -> Mesh | None:
    policy = active_policy()
    if policy is None or sum(size > 1 for size in policy.grid.shape) < 2:
        return None
    on_mesh = (backend().is_traced(x) or backend().placement_of(x) for x in operands)
    return policy.grid if all(map(backend().is_tensor, operands)) and any(on_mesh) else None


def _convolve(original: Callable[..., Any], lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> Any:
    mesh, policy = _mesh_with_replicas(lhs, rhs), active_policy()
    if mesh is None or policy is None:
        return original(lhs, rhs, *args, **kwargs)
    given = inspect.signature(original).bind(lhs, rhs, *args, **kwargs).arguments
    if given.get("dimension_numbers") is None:
        return original(lhs, rhs, *args, **kwargs)  # Keras always gives them.
    numbers = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, given["dimension_numbers"])
    batch: Axes | None = None
    channels: Axes | None = None
    if given.get("feature_group_count", 1) > 1:
        # With the batch over every axis, there are no replicas to count twice.
        first = policy.batch_spec(1)[0]
        batch, channels = (*first, *(name for name in mesh.axis_names if name not in first)), ()
        rows = lhs.shape[numbers.lhs_spec[0]]
        if not isinstance(rows, int) or (rows % mesh.count(batch) and not is_staged(lhs)):
            batch = ()
        rhs = constrain(rhs, mesh, whole(rhs.ndim))

    def lay_out(x: Any, dims: Sequence[int]) -> Any:
        by_dim = {dims[0]: batch, dims[1]: channels}
        return constrain(x, mesh, tuple(by_dim.get(dim, ()) for dim in range(x.ndim)))

    result = original(lay_out(lhs, numbers.lhs_spec), rhs, *args, **kwargs)
    return lay_out(result, numbers.out_spec)


def _correlate(original: Callable[..., Any], a: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
    mesh = _mesh_with_replicas(a, v)
    if mesh is None:
        return original(a, v, *args, **kwargs)
    a, v = (constrain(x, mesh, whole(x.ndim)) for x in (a, v))
    return constrain(original(a, v, *args, **kwargs), mesh, whole(1))
