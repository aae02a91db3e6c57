"""The models that are timed. Each function returns a compiled model, its inputs and its targets."""

import keras
import numpy as np
from keras import layers

RNG = np.random.default_rng(0)


def _compiled(model):
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def mlp(batch=256):
    hidden = [layers.Dense(1024, "relu", name=f"dense_{i}") for i in range(4)]
    model = keras.Sequential([keras.Input((1024,)), *hidden, layers.Dense(16, name="head")])
    return _compiled(model), RNG.normal(size=(batch, 1024)).astype("f"), RNG.integers(0, 16, batch)


def transformer(depth=2, width=256, batch=32, length=64, vocabulary=2048):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(depth):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(y, y, use_causal_mask=True)
        y = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(y)
    model = keras.Model(tokens, layers.Dense(vocabulary, name="head")(x))
    return _compiled(model), *RNG.integers(0, vocabulary, (2, batch, length), "int32")


def resnet(batch=32, size=32):
    """ResNet-20 for CIFAR-sized images."""

    def convolved(x, filters, kernel, strides=1):
        x = layers.Conv2D(filters, kernel, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    images = keras.Input((size, size, 3))
    x = layers.ReLU()(convolved(images, 16, 3))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        strides = filters // x.shape[-1]
        y = convolved(layers.ReLU()(convolved(x, filters, 3, strides)), filters, 3)
        x = layers.ReLU()(y + (x if strides == 1 else convolved(x, filters, 1, strides)))
    model = keras.Model(images, layers.Dense(10, name="head")(layers.GlobalAveragePooling2D()(x)))
    x = RNG.normal(size=(batch, size, size, 3)).astype("f")
    return _compiled(model), x, RNG.integers(0, 10, batch)


def llama(batch=8, length=64, vocabulary=4096, depth=2):
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    backbone = LlamaBackbone(vocabulary, depth, 8, 256, 1024, 4)
    tokens, targets = RNG.integers(0, vocabulary, (2, batch, length), "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    return _compiled(LlamaCausalLM(backbone=backbone, preprocessor=None)), x, targets
