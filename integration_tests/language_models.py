"""Tiny KerasHub language models, and batches for them."""

import keras
import numpy as np

from integration_tests.parity import integers

VOCABULARY = 64


def causal_lm(name, layers=2, width=16, vocabulary=VOCABULARY, **overrides):
    from keras_hub import models

    sizes = {"hidden_dim": width, "intermediate_dim": 4 * width, "num_layers": layers}
    grouped = {"num_query_heads": 4, "num_key_value_heads": 2}
    own = {
        "GPT2": {"num_heads": 4, "max_sequence_length": 32},
        "Llama": grouped,
        "Gemma": {**grouped, "head_dim": width // 4},
    }[name]
    backbone = getattr(models, f"{name}Backbone")(vocabulary, **{**sizes, **own, **overrides})
    return compiled(getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None))


def compiled(task):
    # Where a gradient is zero but for rounding, the default epsilon would magnify that rounding.
    task.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), sampler="greedy")
    return task


def batch(count, length=8, vocabulary=VOCABULARY):
    tokens = integers(vocabulary, count, length + 1)
    mask = integers(length // 2, count, 1, seed=1) + length // 4 > np.arange(length)
    return {"token_ids": tokens[:, :-1], "padding_mask": mask}, tokens[:, 1:]
