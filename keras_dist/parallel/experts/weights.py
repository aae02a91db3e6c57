"""Which of a model's weights are experts', and how many of them a token meets."""

import math
from collections.abc import Iterator

import keras

from keras_dist import compat
from keras_dist.model.policy import VariableInfo
from keras_dist.parallel.experts import families
from keras_dist.parallel.experts.layer import MixtureOfExperts


def expert_count(info: VariableInfo) -> int | None:
    """The first dimension, of a weight that has an entry there for each expert."""
    layer = info.layer
    if not isinstance(layer, MixtureOfExperts) and not families.is_bank(layer):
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
        elif (family := families.family_of(layer)) and not families.obstacle(layer, family):
            yield getattr(layer, family.bank), families.top_k_of(layer, family)
