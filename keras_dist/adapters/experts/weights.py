"""Which of a model's weights are experts', and how many of them a token meets."""

import math
from collections.abc import Iterator
from operator import attrgetter

import keras

from keras_dist import compat
from keras_dist.adapters import registry
from keras_dist.adapters.experts import blocks, trial
from keras_dist.adapters.experts.layer import MixtureOfExperts
from keras_dist.model.policy import VariableInfo


def expert_count(info: VariableInfo) -> int | None:
    """The first dimension, of a weight that has an entry there for each expert."""
    layer = info.layer
    if not isinstance(layer, MixtureOfExperts) and not registry.bank_class_of(layer):
        return None
    count = getattr(layer, "num_experts", None)
    return count if info.shape[:1] == (count,) else None


def idle_parameters(model: keras.Layer) -> int:
    """Those of the experts that one token does not choose."""
    return sum(
        math.prod(variable.shape[1:]) * (variable.shape[0] - top_k)
        for bank, top_k in _banks(model)
        for variable in compat.own_variables(bank)
    )


def _banks(model: keras.Layer) -> Iterator[tuple[keras.Layer, int]]:
    for layer in compat.all_layers(model):
        if isinstance(layer, MixtureOfExperts):
            yield layer, layer.top_k
        elif (entry := blocks.entry_of(layer)) and not trial.obstacle(layer):
            yield getattr(layer, entry.bank), attrgetter(entry.top_k)(layer)
