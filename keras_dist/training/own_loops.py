"""Applies `remat="full"`, or a function, where the user's own loop differentiates a model."""

import contextlib
from contextlib import AbstractContextManager

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.cluster import calls
from keras_dist.core.types import Nested
from keras_dist.model.policy import Policy
from keras_dist.runtime.trace import current_trace
from keras_dist.training.remat.blocks import Block, repeated_blocks, selected_blocks
from keras_dist.training.remat.transform import Remat


def rematerializing(
    layer: keras.Layer, policy: Policy, given: Nested
) -> AbstractContextManager[object]:
    """Returns the scope for a layer's call from outside any other. `given` is what it is passed."""
    trace, asked = current_trace(), policy.remat
    is_ours = calls.current.get() or trace.inner_traces is not None or trace.is_in_block
    if asked in ("auto", None) or is_ours or trace.remat or compat.open_scope_owners():
        return contextlib.nullcontext()
    values = [compat.value_in_stateless_scope(v) for v in layer.trainable_variables[:1]]
    if not backend().autodiff.may_differentiate(keras.tree.flatten((given, values))):
        return contextlib.nullcontext()
    if not callable(asked):
        blocks = repeated_blocks(layer)
    else:
        is_block = not isinstance(layer, keras.Model) and asked(layer)
        blocks = [Block((layer,))] if is_block else selected_blocks(layer, asked)
    return Remat(blocks, len(blocks) * len(backend().autodiff.KEEPS), policy).scope()
