"""The models that are compiled for accelerators: how to build each, its batch, and its topology."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers


@dataclass(frozen=True)
class Job:
    build: Callable
    """Takes an optimizer, and returns the compiled model."""
    batch: tuple
    topology: str


def _compiled(model, optimizer):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=None)  # KerasHub would add an accuracy.
    return model


def llama(
    optimizer, depth, width, heads, feed_forward, vocabulary=32000, key_heads=None, remat=False
):
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    keras.config.set_dtype_policy("mixed_bfloat16")
    blocks = [f"transformer_layer_{index}" for index in range(depth)]
    scope = keras.RematScope("list_of_layers", layer_names=blocks)
    with scope if remat else contextlib.nullcontext():
        backbone = LlamaBackbone(vocabulary, depth, heads, width, feed_forward, key_heads or heads)
    return _compiled(LlamaCausalLM(backbone, preprocessor=None, compile=False), optimizer)


def token_batch(rows, length):
    tokens = np.zeros((rows, length), "int32")
    return {"token_ids": tokens, "padding_mask": tokens + 1}, tokens


def llama_job(topology, rows, length, *sizes, **options):
    depth, width, heads, feed_forward = sizes
    build = functools.partial(
        llama, depth=depth, width=width, heads=heads, feed_forward=feed_forward, **options
    )
    return Job(build, token_batch(rows, length), topology)


def experts(optimizer, vocabulary=32000, depth=2, heads=16):
    from keras_hub.models import Qwen3MoeBackbone, Qwen3MoeCausalLM

    keras.config.set_dtype_policy("mixed_bfloat16")
    backbone = Qwen3MoeBackbone(
        vocabulary_size=vocabulary,
        num_layers=depth,
        hidden_dim=2048,
        num_query_heads=heads,
        num_key_value_heads=4,
        head_dim=128,
        intermediate_dim=8192,
        moe_intermediate_dim=768,
        num_experts=128,
        top_k=8,
    )
    return _compiled(Qwen3MoeCausalLM(backbone, preprocessor=None, compile=False), optimizer)


def gemma(optimizer, rank=None):
    """The shape of Gemma 2 9B."""
    from keras_hub.models import GemmaBackbone, GemmaCausalLM

    keras.config.set_dtype_policy("mixed_bfloat16")
    backbone = GemmaBackbone(
        *(256000, 42, 16, 8, 3584, 28672, 256),
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        attention_logit_soft_cap=50,
        final_logit_soft_cap=30,
        use_sliding_window_attention=True,
    )
    if rank:
        backbone.enable_lora(rank)
    return _compiled(GemmaCausalLM(backbone, preprocessor=None, compile=False), optimizer)


def hub_model(family, sizes, optimizer, **options):
    from keras_hub import models

    keras.config.set_dtype_policy("mixed_bfloat16")
    backbone = getattr(models, f"{family}Backbone")(*sizes, **options)
    task = getattr(models, f"{family}CausalLM")(backbone, preprocessor=None, compile=False)
    return _compiled(task, optimizer)


def resnet(optimizer):
    """ResNet-18."""
    keras.config.set_dtype_policy("mixed_bfloat16")

    def convolved(x, filters, kernel, strides=1):
        x = layers.Conv2D(filters, kernel, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    images = keras.Input((224, 224, 3))
    x = layers.MaxPool2D(3, 2, "same")(layers.ReLU()(convolved(images, 64, 7, 2)))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        strides = filters // x.shape[-1]
        y = convolved(layers.ReLU()(convolved(x, filters, 3, strides)), filters, 3)
        x = layers.ReLU()(y + (x if strides == 1 else convolved(x, filters, 1, strides)))
    logits = layers.Dense(1000)(layers.GlobalAveragePooling2D()(x))
    return _compiled(keras.Model(images, logits), optimizer)


def recommender(optimizer):
    """Four tables of four million rows, and a small tower."""
    keras.config.set_dtype_policy("float32")
    ids = keras.Input((4,), dtype="int32")
    rows = [layers.Embedding(2**22, 128, name=f"table_{i}")(ids[:, i]) for i in range(4)]
    x = layers.Concatenate()(rows)
    for width in (1024, 512):
        x = layers.Dense(width, "relu")(x)
    return _compiled(keras.Model(ids, layers.Dense(2)(x)), optimizer)


JOBS = {
    "small": llama_job("v5e-8", 16, 1024, 2, 2048, 16, 8192),
    "long": llama_job("v5e-8", 8, 8192, 2, 2048, 16, 8192),
    "longer": llama_job("v5e-8", 8, 16384, 2, 2048, 16, 8192),
    "2B": llama_job("v4-8", 4, 1024, 28, 2560, 20, 5120),
    "2B, rematerialized": llama_job("v4-8", 4, 1024, 28, 2560, 20, 5120, remat=True),
    "ResNet": Job(resnet, (np.zeros((256, 224, 224, 3), "f"), np.zeros(256, "int32")), "v5e-8"),
    "tables": Job(recommender, (np.zeros((8192, 4), "int32"), np.zeros(8192, "int32")), "v5e-8"),
}
_EIGHT_BILLION = {"vocabulary": 128256, "key_heads": 8}
GPU_JOBS = {
    "small": llama_job("h100-8", 16, 1024, 2, 2048, 16, 8192),
    "many words": llama_job("h100-8", 16, 4096, 2, 2048, 16, 8192, vocabulary=262144, key_heads=4),
    "one sequence": llama_job("h100-8", 1, 32768, 2, 4096, 32, 14336, key_heads=8),
    "experts": Job(experts, token_batch(16, 1024), "h100-8"),
    "30B-A3B": Job(
        functools.partial(experts, vocabulary=151936, depth=48, heads=32),
        token_batch(16, 4096),
        "h100-8",
    ),
    "8B": llama_job("h100-8", 8, 8192, 32, 4096, 32, 14336, **_EIGHT_BILLION),
    "70B": llama_job("h100-8", 64, 8192, 80, 8192, 64, 28672, **_EIGHT_BILLION),
    "405B": llama_job("h100-8", 256, 4096, 126, 16384, 128, 53248, **_EIGHT_BILLION),
    "9B": Job(gemma, token_batch(8, 8192), "h100-8"),
    "9B with LoRA": Job(functools.partial(gemma, rank=16), token_batch(8, 8192), "h100-8"),
    "8B at 128k": llama_job("h100-8", 1, 2**17, 32, 4096, 32, 14336, **_EIGHT_BILLION),
    "8B at 256k": llama_job("h100-8", 1, 2**18, 32, 4096, 32, 14336, **_EIGHT_BILLION),
}
UNFITTED = {
    "Gemma 2B": functools.partial(
        hub_model,
        "Gemma",
        (256000, 26, 8, 4, 2304, 18432, 256),
        use_sliding_window_attention=True,
        sliding_window_size=1024,
    ),
    "GPT-2 XL": functools.partial(hub_model, "GPT2", (50257, 48, 25, 1600, 6400, 0.0, 2048)),
    "Qwen 14B": functools.partial(hub_model, "Qwen", (152064, 48, 40, 8, 5120, 13824)),
}
"""Models that no constant of `search` was fitted to."""
for chips in (64, 256, 1024):
    for depth in (4, 8):
        # One sequence for each group of four chips.
        JOBS[f"70B {chips} {depth}"] = llama_job(
            f"v5p-{2 * chips}",
            *(chips // 4, 4096, depth, 8192, 64, 28672),
            vocabulary=128256,
            key_heads=8,
            remat=True,
        )
