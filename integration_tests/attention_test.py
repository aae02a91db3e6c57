"""Long attention on a mesh, on both backends, against the plain formula and one device."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp_2d,
    in_context,
    integers,
    normal,
    twins,
)
from integration_tests.programs import squares_in_step, with_gradients

pytestmark = [
    pytest.mark.usefixtures("short_is_long"),
    pytest.mark.filterwarnings("error::keras_dist.LayoutWarning"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]


def formula(query, key, value, bias=None, mask=None, scale=None, is_causal=False, cap=None):
    key, value = (ops.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = ops.einsum("bthd,bshd->bhts", query, key) * (scale or query.shape[3] ** -0.5)
    scores = scores if bias is None else scores + bias
    scores = scores if cap is None else cap * ops.tanh(scores / cap)
    seen = np.tri(*scores.shape[2:], dtype=bool) if is_causal else True
    scores = ops.where(seen if mask is None else ops.logical_and(mask, seen), scores, -1e30)
    return ops.einsum("bhts,bshd->bthd", ops.softmax(scores), value)


def operands(examples, rows, columns, heads, groups, width=8):
    shapes = [(rows, heads), (columns, groups), (columns, groups)]
    return [normal(examples, *shape, width, seed=seed) for seed, shape in enumerate(shapes)]


def blind_mask(*shape):
    """Some rows see no key at all."""
    mask = integers(3, *shape) > 0
    mask[..., 5, :] = mask[..., -1, :] = False
    return mask


def packed(ids):
    ids = ops.convert_to_tensor(ids)
    return ops.equal(ids[:, None, :, None], ids[:, None, None, :])


def window(length, size):
    return ops.abs(ops.arange(length)[:, None] - ops.arange(length)[None, :]) < size


SEGMENTS = np.sort(integers(4, 2, 64), 1)
CASES = {
    "causal": ((2, 64, 64, 4, 4), {"is_causal": True}),
    "cross": ((3, 75, 40, 4, 1), {"mask": blind_mask(3, 1, 75, 40), "scale": 0.7, "cap": 2.0}),
    "blind": ((1, 20, 30, 3, 3), {"mask": blind_mask(20, 30), "is_causal": True}),
    "bias": ((2, 65, 9, 6, 3), {"bias": normal(1, 6, 65, 9), "mask": integers(2, 2, 1, 1, 9) > 0}),
    "packed": ((2, 64, 64, 4, 2), {"mask": lambda: packed(SEGMENTS), "is_causal": True}),
    "window": ((1, 50, 50, 2, 2), {"mask": lambda: window(50, 7)}),
    "one row": ((2, 1, 300, 2, 1), {"mask": integers(2, 2, 1, 1, 300) > 0}),
}


@pytest.mark.slow(but=["cross-context", "bias-2d", "packed-context"], on="jax")
@pytest.mark.slow(but=["bias-2d", "packed-context"], on="tensorflow")
@pytest.mark.versions(only=["bias-2d"])
@pytest.mark.parametrize("mesh", ["context", "2d"])
@pytest.mark.parametrize("name", CASES)
def test_op_equals_the_formula(name, mesh):
    sizes, options = CASES[name][0], dict(CASES[name][1])
    given = operands(*sizes) + ([options.pop("bias")] if "bias" in options else [])
    mask = options.pop("mask", None)

    def call(function):
        return lambda *x: function(*x, mask=mask() if callable(mask) else mask, **options)

    expected = with_gradients(call(formula), *given)
    options["attn_logits_soft_cap"] = options.pop("cap", None)
    with (in_context(2, 2, 2) if mesh == "context" else fsdp_2d()).scope():
        assert_close(with_gradients(call(ops.dot_product_attention), *given), expected, 1e-4)


def test_masked_tiles_are_not_computed():
    """A NaN among the values would reach every row that multiplies them, even by zero."""
    query, key, value = operands(1, 128, 128, 2, 2)
    expected = formula(query, key, value, is_causal=True)
    value[:, 112:] = np.nan
    with in_context().scope():
        actual, _ = with_gradients(
            lambda *x: ops.dot_product_attention(*x, is_causal=True), query, key, value
        )
    assert_close(actual[:, :112], expected[:, :112])


def attending(layer, length=48):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(10, 16, mask_zero=True)(tokens)
    model = keras.Model(tokens, layers.Dense(4)(layer(x)))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def batch(length=48):
    tokens = (integers(9, 4, length) + 1) * (np.arange(length) < [[length], [30], [9], [41]])
    return tokens.astype("int32"), normal(4, length, 4)


LAYERS = {
    "dropout": lambda x: layers.MultiHeadAttention(4, 8, dropout=0.3)(x, x, use_causal_mask=True),
    "grouped": lambda x: layers.GroupQueryAttention(8, 4, 2)(x, x, use_causal_mask=True),
    "window": lambda x: layers.MultiHeadAttention(2, 8, sliding_window=5)(x, x),
    "dot": lambda x: layers.Attention(use_scale=True, dropout=0.2)([x, x], use_causal_mask=True),
}


@pytest.mark.slow(but=["dropout"], on="jax")
@pytest.mark.slow(but=["window"], on="tensorflow")
@pytest.mark.parametrize("name", LAYERS)
def test_keras_layer_has_one_devices_numbers_and_no_tokens_x_tokens(name):
    reference, model = twins(lambda: attending(LAYERS[name]), in_context(2, 2))
    assert_fits_alike(reference, model, *batch(), batch_size=4, epochs=2)
    assert squares_in_step(reference, batch(), 48)
    assert not squares_in_step(model, batch(), 48)


class OwnScores(layers.Layer):
    def call(self, x):
        return ops.softmax(x @ ops.swapaxes(x, 1, 2)) @ x


class SortedMask(layers.Layer):
    def call(self, x):
        mask = ops.sort(ops.cast(window(x.shape[1], 9), "int32"), 0) > 0
        return ops.dot_product_attention(*[x[:, :, None]] * 3, mask=mask)[:, :, 0]


def with_scores(x):
    return layers.MultiHeadAttention(2, 8, name="own")(x, x, return_attention_scores=True)[0]


@pytest.mark.slow(but=["own"])
@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (lambda x: OwnScores(name="own")(x), "48 x 48 scores"),
        (with_scores, "48 x 48 scores"),
        (lambda x: SortedMask(name="own")(x), "a mask or bias of 48 x 48"),
    ],
    ids=["own", "returned", "sorted"],
)
def test_what_still_holds_tokens_x_tokens_is_named_once(layer, fault):
    reference, model = twins(lambda: attending(layer), fsdp_2d())
    with pytest.warns(kd.LayoutWarning, match=f"'own' holds {fault}") as caught:
        assert_fits_alike(reference, model, *batch(), batch_size=4)
    assert len([x for x in caught if x.category is kd.LayoutWarning]) == 1
