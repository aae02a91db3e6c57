"""Sharding a batch over the mesh."""

import keras
import numpy as np

from keras_dist.backends import backend
from keras_dist.backends.scopes import is_dry_run
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.types import Nested, Tensor
from keras_dist.sharding.tensor_layout import constrain


def lay_out_batch(batch: Nested, roles: AxisRoles) -> Nested:
    """Shards each tensor by batch and sequence, unless it is already sharded on the mesh."""

    def lay_out(x: Tensor) -> Tensor:
        if isinstance(x, np.ndarray) and x.ndim and not is_dry_run() and x.dtype.kind not in "OSU":
            return backend().arrays.place(x, roles.batch_placement(x.shape))
        if not backend().arrays.is_tensor(x) or not len(x.shape):
            return x
        now = None if backend().arrays.is_traced(x) else backend().arrays.placement_of(x)
        if now and now.mesh == roles.mesh and any(now.spec):
            return x
        return constrain(x, roles.mesh, roles.batch_spec(tuple(x.shape)))

    leaves = keras.tree.flatten(batch)
    laid_out = list(map(lay_out, leaves))
    if all(new is old for new, old in zip(laid_out, leaves, strict=True)):
        return batch
    return keras.tree.pack_sequence_as(batch, laid_out)
