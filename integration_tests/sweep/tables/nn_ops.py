"""Cases for `keras.ops.nn`."""

import numpy as np

from integration_tests.sweep.arrays import (
    FRACTIONS,
    IDS,
    POSITIVE,
    SPATIAL,
    X,
    Y,
    booleans,
    integers,
    normal,
    one_hot,
    probabilities,
    weight,
)
from integration_tests.sweep.tables.numpy_ops import AXES, op

ACTIVATIONS = (
    "celu elu gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid relu relu6 "
    "selu sigmoid silu soft_shrink softplus softsign sparse_plus sparse_sigmoid squareplus "
    "tanh_shrink"
)
CTC_LABELS = integers(1, 8, (4, 2))
CTC_LENGTHS = np.array([6, 4, 5, 6], "int32")


def cases():
    for name in ACTIVATIONS.split():
        yield op(name, 3 * X)
    yield op("gelu", X, approximate=False)
    yield op("threshold", X, 0.2, -1.0)
    for axis in AXES:
        for name in ("glu", "log_softmax", "normalize", "softmax", "sparsemax"):
            yield op(name, X, axis=axis)
        yield op("moments", X, [axis])
        yield op("one_hot", IDS, 8, axis=axis)
    yield op("moments", X, [0, 1], keepdims=True)
    yield op("multi_hot", IDS, 8)
    yield op(
        "batch_normalization",
        X,
        weight(8),
        np.abs(weight(8, seed=1)) + 0.5,
        -1,
        weight(8, seed=2),
        weight(8, seed=3),
    )
    yield op("layer_normalization", X, weight(8), weight(8, seed=1), axis=-1)
    yield op("rms_normalization", X, weight(8), axis=-1)
    yield op("polar", POSITIVE, Y)
    yield op("psnr", X, Y, 4.0)
    yield from _windows()
    yield from _attention()
    yield from _crossentropies()


def _windows():
    for rank, x in SPATIAL.items():
        window = (3,) * rank
        for name in ("average_pool", "max_pool"):
            yield op(name, x, 2, 2)
            yield op(name, x, 3, 1, "same")
        yield op("adaptive_average_pool", x, 2)
        yield op("adaptive_max_pool", x, 2)
        yield op("conv", x, weight(*window, 8, 12), padding="same")
        yield op("conv_transpose", x, weight(*window, 12, 8), strides=2, padding="same")
        if rank < 3:
            yield op("conv", x, weight(*window, 8, 12), strides=2)
            yield op("conv", x, weight(*window, 8, 12), dilation_rate=2)
            yield op("conv", x, weight(*window, 4, 12))
            yield op("depthwise_conv", x, weight(*window, 8, 2), padding="same")
            yield op("separable_conv", x, weight(*window, 8, 2), weight(*(1,) * rank, 16, 12))
    yield op("depth_to_space", SPATIAL[2], 2)
    yield op("space_to_depth", SPATIAL[2], 2)
    yield op("unfold", SPATIAL[2], 2)
    yield op("fold", normal((4, 8, 12)), (6, 8), 2, stride=2)


def _attention():
    query, key, value = (normal((4, 6, 2, 8), seed) for seed in range(3))
    mask = booleans((4, 2, 6, 6)) | np.eye(6, dtype=bool)
    yield op("dot_product_attention", query, key, value)
    yield op("dot_product_attention", query, key, value, is_causal=True)
    yield op("dot_product_attention", query, key, value, mask=mask)
    yield op("dot_product_attention", query, key, value, bias=normal((4, 2, 6, 6)))


def _crossentropies():
    for from_logits, scores in ((True, X), (False, probabilities())):
        yield op("binary_crossentropy", FRACTIONS, scores, from_logits=from_logits)
        yield op("categorical_crossentropy", one_hot(seed=1), scores, from_logits=from_logits)
        yield op("sparse_categorical_crossentropy", IDS, scores, from_logits=from_logits)
    yield op("ctc_loss", CTC_LABELS, X, np.array([2, 1, 2, 1], "int32"), CTC_LENGTHS)
    yield op("ctc_decode", X, CTC_LENGTHS)
    yield op("ctc_decode", X, CTC_LENGTHS, strategy="beam_search", beam_width=2)
