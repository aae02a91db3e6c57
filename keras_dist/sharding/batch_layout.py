"""Laying out a batch."""

from typing import Any

import keras
import numpy as np

from keras_dist.backends import backend
from keras_dist.layout.dry import is_dry_run
from keras_dist.model.policy import Policy
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.core.mesh import Placement


def lay_out_batch(batch: Any, policy: Policy) -> Any:
    """Splits each array and tensor by rows, except those that the user has put on the mesh."""

    def lay_out(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.ndim and not is_dry_run() and x.dtype.kind not in "OSU":
            spec = policy.grid.fit(x.shape, policy.batch_spec(x.ndim))
            return backend().place(x, Placement(policy.grid, spec))
        if not backend().is_tensor(x) or not len(x.shape):
            return x
        now = None if backend().is_traced(x) else backend().placement_of(x)
        if now and now.mesh == policy.grid and any(now.spec):
            return x
        return constrain(x, policy.grid, policy.batch_spec(len(x.shape)))

    leaves = keras.tree.flatten(batch)
    laid_out = list(map(lay_out, leaves))
    if all(new is old for new, old in zip(laid_out, leaves, strict=True)):
        return batch
    return keras.tree.pack_sequence_as(batch, laid_out)
