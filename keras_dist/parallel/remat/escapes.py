"""Tracing a step again, when a layer has left a tensor of its own trace where we cannot reach it.

Such a place is a global or a closure. Layers of that class then get no trace of their own.
"""

from collections.abc import Callable, Sequence

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Nested
from keras_dist.model.records import layer_record

CAUSE = "it leaves a tensor in a global, a closure or another place that keras-dist cannot reach"

_traced: Scoped[dict[str, keras.Layer] | None] = Scoped(None)
"""By the name of its trace, each layer that has had one in this step."""


def watched(function: Function, layers: Sequence[keras.Layer]) -> Function:
    """Names the function, so that an error about one of its tensors leads to the first layer."""
    if layers and (traced := _traced.get()) is not None:
        function.__name__ = f"keras_dist_trace_{len(traced)}"
        traced[function.__name__] = layers[0]
    return function


def has_escaped(layer: keras.Operation) -> bool:
    return layer_record(layer).lets_tensors_escape


def retrying(model: keras.Model, attempt: Function, forget_traces: Callable[[], None]) -> Nested:
    """JAX may notice such a tensor only when the whole step has been traced, but before it runs."""
    while True:
        traced: dict[str, keras.Layer] = {}
        try:
            with _traced.set(traced):
                return attempt()
        except Exception as error:
            layer = traced.get(backend().autodiff.escaped_from(error) or "")
            if layer is None or has_escaped(layer):
                raise
        for other in [layer, *compat.all_layers(model)]:
            layer_record(other).lets_tensors_escape |= type(other) is type(layer)
        forget_traces()
