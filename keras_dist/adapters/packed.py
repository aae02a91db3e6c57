"""Runs a KerasHub language model on rows of several documents, each as if it were alone.

The model's code is unchanged. While it runs, each attention layer's mask also loses the pairs of
tokens from different documents, and each layer of positions gets ones that restart with a document.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import overrides, registry
from keras_dist.core.export import export
from keras_dist.core.types import Function, Json, Nested, Tensor
from keras_dist.model.policy import policy_of
from keras_dist.model.records import layer_record
from keras_dist.runtime.activation import patches
from keras_dist.runtime.trace import current_trace, tracing

_INPUTS = ("token_ids", "segment_ids")
_layers = keras.layers
_TOKENWISE = (
    *(_layers.Dense, _layers.EinsumDense, _layers.Embedding, _layers.InputLayer, _layers.Add),
    *(_layers.LayerNormalization, _layers.RMSNormalization, _layers.Dropout, _layers.Softmax),
    *(_layers.Activation, _layers.Identity, _layers.ReLU),
)


class _Documents(NamedTuple):
    segments: Tensor
    positions: Tensor
    """Each token's place in its document."""
    layers: set[int]
    """The ids of the layers that the text goes through."""


@export
def packed(model: keras.Model) -> keras.Model:
    """Returns a model with the same variables that takes the rows of `pack`.

    Each document gets the logits that it would get alone. Compile and train the result; `model`
    itself then has the new weights, and is the one to generate with and to export.

    Args:
        model: One of KerasHub's causal language models, whose tokens meet only in attention.

    ```python
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(64, 1, 2, 8, 16, max_sequence_length=8)
    packed = keras_dist.packed(keras_hub.models.GPT2CausalLM(backbone))
    packed.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y, sample_weight = keras_dist.pack([[5, 6, 7], [8, 9], [3, 4, 5, 6]], 8)
    packed.fit(x, y, sample_weight=sample_weight)
    ```
    """
    return PackedModel(model, name=f"packed_{getattr(model, 'name', 'model')}")


@keras.saving.register_keras_serializable("keras_dist")
class PackedModel(keras.Model):
    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"Expected one of KerasHub's causal language models, but got {model!r}."
            )
        if obstacle := _obstacle(model):
            raise ValueError(
                f"{model.name!r} cannot be packed, because {obstacle}. Train it on one document "
                "to a row, with a padding mask."
            )
        patches.install()
        super().__init__(**{"dtype": model.dtype_policy, **kwargs})
        self.model, self.built = model, True
        layer_record(self).policy = policy_of(model)

    def call(self, inputs: dict[str, Tensor], training: bool | None = None) -> Tensor:
        if not isinstance(inputs, dict) or set(inputs) != set(_INPUTS):
            given = list(inputs) if isinstance(inputs, dict) else type(inputs).__name__
            raise ValueError(
                f"A packed model takes {_INPUTS}, as `pack` gives them, but got {given}."
            )
        tokens, segments = (ops.cast(inputs[name], "int32") for name in _INPUTS)
        positions = _positions(segments)
        known = {"token_ids": tokens, "padding_mask": segments != 0, "position_ids": positions}
        own = {
            name: ops.cast(known[name], x.dtype) if name in known else _no_media(name, x, tokens)
            for name, x in _inputs_of(self.model).items()
        }
        layers = set(map(id, _text_layers(self.model)))
        with tracing(documents=_Documents(segments, positions, layers)):
            # A second `__call__` would open a scope in which the head multiplies in float32.
            return self.model.call(own, training=training)

    def compute_output_spec(
        self, inputs: dict[str, Tensor], training: bool | None = None
    ) -> Tensor:
        logits = self.model.output
        return keras.KerasTensor((*inputs["token_ids"].shape, logits.shape[-1]), logits.dtype)

    def get_config(self) -> dict[str, Json]:
        return {"name": self.name, "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Json]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["model"]), name=config["name"])


def _text_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yields the layers inside a model, but for its preprocessor and its encoders of media."""
    media = [getattr(layer, name, None) for name in registry.NOT_FOR_TEXT]
    for inner in compat.sublayers(layer):
        if not any(inner is each for each in media):
            yield inner
            yield from _text_layers(inner)


def _obstacle(model: keras.Model) -> str | None:
    backbone, graph = getattr(model, "backbone", model), compat.graph_of(model)
    for layer in _text_layers(model):
        kind, entry = type(layer), registry.find(layer)[1]
        is_keras = any(
            vars(_layers).get(base.__name__) is base
            for base in kind.__mro__[:-1]
            if base is not keras.Layer
        )
        is_tokenwise = entry or isinstance(layer, _TOKENWISE) or not is_keras
        if entry == registry.MIXES_TOKENS or not is_tokenwise:
            return f"its layer {layer.name!r} ({kind.__name__}) carries state from token to token"
        if not overrides.is_from_keras(kind.call) or "call" in vars(layer):
            return f"its layer {layer.name!r} ({kind.__name__}) has code that may mix the tokens"
    if registry.find(backbone)[1] != registry.DECODER or not hasattr(model, "generate"):
        name = f"{backbone.name!r} ({type(backbone).__name__})"
        return f"its layer {name} is not the text decoder of a causal language model that we know"
    if graph is None or not overrides.is_from_keras(type(model).call):
        return f"{type(model).__name__} has a `call` of its own, which may mix the tokens"
    return None


def _positions(segments: Tensor) -> Tensor:
    places = ops.cumsum(ops.ones_like(segments), 1) - 1
    is_start = ops.not_equal(
        segments, ops.pad(segments, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    )
    starts = ops.sort(ops.where(is_start, places, places + ops.shape(segments)[1]), 1)
    own = ops.take_along_axis(starts, ops.cumsum(ops.cast(is_start, "int32"), 1) - 1, 1)
    return ops.where(segments != 0, places - own, 0)


def _inputs_of(model: keras.Model) -> dict[str, keras.KerasTensor]:
    """An encoder of images may know sizes of its input that the model leaves open."""
    encoder = getattr(getattr(model, "backbone", None), "vision_encoder", None)
    known = encoder.input if encoder and compat.graph_of(encoder) else None
    known = known if isinstance(known, dict) else {}
    return {name: known.get(name, x) for name, x in model.input.items()}


def _no_media(name: str, like: keras.KerasTensor, tokens: Tensor) -> Tensor:
    """Returns an input of images or audio that says that there are none."""
    if name in ("vision_mask", "audio_mask"):
        return ops.zeros_like(tokens, like.dtype)
    sizes = [size or 1 for size in like.shape[2:]]
    return ops.zeros((ops.shape(tokens)[0], 0, *sizes), like.dtype)


def is_packed_layer(layer: keras.Operation) -> bool:
    return (documents := current_trace().documents) is not None and id(layer) in documents.layers


def keep_documents_apart(
    original: Function, layer: Any, /, *args: Nested, **kwargs: Nested
) -> Nested:
    entry, (segments, positions, _) = registry.find(layer)[1], current_trace().documents
    if entry == registry.ROTARY_TABLES:
        tables = original(layer, *args, **kwargs)
        return tuple(ops.take(table[0], positions, axis=0) for table in tables)
    if entry == registry.ROTARY_BY_LENGTH:
        return _rotated_by_length(layer, args[0], segments, positions)
    if entry == registry.POSITIONS and kwargs.get("positions") is None:
        if (length := args[0].shape[1] or 0) > getattr(layer, "sequence_length", length):
            raise ValueError(
                f"The rows have {length} tokens, but {layer.name!r} has learned only "
                f"{layer.sequence_length} positions. Pack with a length of at most that."
            )
        kwargs["positions"] = positions
    elif entry == registry.ATTENTION:
        bound = inspect.signature(layer.call).bind(*args, **kwargs)
        if (mask := bound.arguments.get("attention_mask")) is None:
            raise ValueError(
                f"{layer.name!r} gets no attention_mask, so packed documents would mix."
            )
        is_same = ops.equal(segments[:, :, None], segments[:, None, :])
        is_same = is_same[:, None] if len(mask.shape) == 4 else is_same
        own = ops.cast(ops.logical_and(ops.cast(mask, "bool"), is_same), mask.dtype)
        args = tuple(own if x is mask else x for x in args)
        kwargs = {name: own if x is mask else x for name, x in kwargs.items()}
    return original(layer, *args, **kwargs)


def _rotated_by_length(layer: Any, x: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
    """Phi-3 takes other frequencies for a sequence that is longer than it was pretrained on."""
    limit = layer.pretraining_sequence_length
    short, long = (compat.rotary_tables(layer, like) for like in (x[:, :limit], x))
    starts = ops.cumsum(ops.ones_like(positions), 1) - 1 - positions
    reached = ops.take_along_axis(positions, ops.minimum(starts + limit, ops.shape(x)[1] - 1), 1)
    is_long = ops.equal(reached, limit)[:, :, None, None]
    tables = (
        ops.where(
            is_long,
            *(
                ops.take(t[0], at, axis=0)
                for t, at in ((far, positions), (near, positions % limit))
            ),
        )
        for near, far in zip(short, long, strict=True)
    )
    return compat.rotate(layer, x, *tables)
