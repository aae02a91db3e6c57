"""Tracing a step again, when a layer has left a tensor of its own trace where we cannot reach it.

Such a place is a global or a closure. Layers of that class then get no trace of their own.
"""

from collections.abc import Callable

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import tracing


def retrying(model: keras.Model, attempt: Function, forget_traces: Callable[[], None]) -> Nested:
    """JAX may notice such a tensor only when the whole step has been traced, but before it runs."""
    while True:
        traced: dict[str, keras.Layer] = {}
        try:
            with tracing(inner_traces=traced):
                return attempt()
        except Exception as error:
            layer = traced.get(backend().autodiff.escaped_from(error) or "")
            if layer is None or layer_record(layer).lets_tensors_escape:
                raise
        for other in [layer, *compat.all_layers(model)]:
            layer_record(other).lets_tensors_escape |= type(other) is type(layer)
        forget_traces()
