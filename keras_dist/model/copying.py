"""Copies weights between two models of one architecture, from device to device."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.export import export
from keras_dist.core.types import Tensor
from keras_dist.model import preparation
from keras_dist.model.inventory import check_is_layer, is_built
from keras_dist.runtime import signals


class _Weight(NamedTuple):
    layer: keras.Layer
    variable: keras.Variable
    factors: list[keras.Variable]
    """LoRA's two factors, if it has them."""

    def __str__(self) -> str:
        variable, ranks = self.variable, [x.shape[0] for x in self.factors[1:]]
        lora = "".join(f" with LoRA of rank {rank}" for rank in ranks)
        return f"{variable.path!r} ({variable.dtype}, shape {tuple(variable.shape)}{lora})"

    @property
    def scale(self) -> float:
        return self.layer.lora_alpha / self.layer.lora_rank


@dataclass(frozen=True)
class _Converted:
    """Equal ones share a compiled program."""

    dtype: str
    scale: float = 1

    def __call__(self, weight: Tensor, *factors: Tensor) -> Tensor:
        if factors:
            weight = ops.cast(weight, "float32") + self.scale * ops.matmul(*factors)
        return ops.cast(weight, self.dtype)


@export
def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    """Gives one model the weights of another, whatever their meshes, layouts and float dtypes.

    The weights go from device to device, one at a time. In a job of several processes, all call it.

    Args:
        source: A built model, such as the one that trains.
        target: One of the same architecture, such as the one that generates. If it has no LoRA, the
            source's adapters are merged into its weights. If the two do not match, it is unchanged.

    ```python
    def build():
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(16)])

    with keras_dist.DataParallel().scope():
        trained = build()
    keras_dist.copy_weights(trained, served := build())
    ```
    """
    for role, model in (("source", source), ("target", target)):
        check_is_layer(model)
        if not is_built(model) or any(compat.stored_value(v) is None for v in model.weights):
            raise ValueError(
                f"The {role} {model.name!r} has no weights yet. Build it first, and leave any "
                "scope of quantize_on_load."
            )
        preparation.sync(model)
    pairs = list(itertools.zip_longest(_weights_of(source), _weights_of(target)))
    for given, own in pairs:
        if fault := _mismatch(given, own):
            raise ValueError(
                f"The weights of {source.name!r} do not fit {target.name!r}: the source has "
                f"{given or 'nothing'} where the target has {own or 'nothing'}. {fault}"
            )
    copy = backend().arrays.copy_into
    with signals.held():  # Or else Ctrl-C would leave a mix of both models.
        for given, own in pairs:
            merged = [] if own.factors else given.factors
            convert = _Converted(own.variable.dtype, given.scale if merged else 1)
            copy(own.variable, convert, [given.variable, *merged])
            for theirs, factor in zip(given.factors, own.factors, strict=False):
                copy(factor, _Converted(factor.dtype), [theirs])


def _weights_of(model: keras.Layer) -> Iterator[_Weight]:
    weights = set(map(id, model.weights))
    for layer in compat.layers_in_order(model):
        own = sorted(compat.own_variables(layer), key=lambda v: v.name.rstrip("_0123456789"))
        named = {v.name: v for v in own}
        factors = {
            id(v): [named[x] for side in "ab" if (x := f"lora_{v.name}_{side}") in named]
            for v in own
            if getattr(layer, "lora_enabled", False)
        }
        weights -= {id(factor) for pair in factors.values() for factor in pair}
        for variable in own:
            if id(variable) in weights:
                weights.remove(id(variable))
                yield _Weight(layer, variable, factors.get(id(variable), []))


def _mismatch(given: _Weight | None, own: _Weight | None) -> str | None:
    if given is None or own is None or given.variable.shape != own.variable.shape:
        return "Build both with the same architecture."
    a, b = given.variable, own.variable
    if a.name.rstrip("_0123456789") != b.name.rstrip("_0123456789"):
        return "Build both with the same architecture."
    is_float = "float" in a.dtype and "float" in b.dtype
    if a.dtype != b.dtype and not is_float:
        return "Quantize both in the same way, or neither."
    if own.factors and [x.shape for x in own.factors] != [x.shape for x in given.factors]:
        return "Enable LoRA on the target with the source's rank and layers, or not at all."
    if own.factors and own.scale != given.scale:
        return "Give both the same lora_alpha."
    if given.factors and not own.factors and not is_float:
        return "LoRA cannot be merged exactly into a quantized weight. Enable it on the target too."
    return None
