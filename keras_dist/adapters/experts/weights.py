"""Identifies a model's expert weights, and counts the parameters that a token does not use."""

import math
from operator import attrgetter

import keras

from keras_dist import compat
from keras_dist.adapters import registry
from keras_dist.adapters.experts import blocks, trial
from keras_dist.adapters.experts.layer import MixtureOfExperts
from keras_dist.model.policy import VariableInfo


def expert_count(info: VariableInfo) -> int | None:
    """Returns the number of experts if the weight stacks them in dimension 0, and else None."""
    layer = info.layer
    if not isinstance(layer, MixtureOfExperts) and not registry.bank_class_of(layer):
        return None
    count = getattr(layer, "num_experts", None)
    return count if info.shape[:1] == (count,) else None


def idle_parameters(model: keras.Layer) -> int:
    """Returns the number of parameters in the experts that one token is not routed to."""
    total = 0
    for layer in compat.all_layers(model):
        if isinstance(layer, MixtureOfExperts):
            bank, top_k = layer, layer.top_k
        elif (entry := blocks.entry_of(layer)) and not trial.obstacle(layer):
            bank, top_k = getattr(layer, entry.bank), attrgetter(entry.top_k)(layer)
        else:
            continue
        shapes = (variable.shape for variable in compat.own_variables(bank))
        total += sum(math.prod(shape[1:]) * (shape[0] - top_k) for shape in shapes)
    return total
