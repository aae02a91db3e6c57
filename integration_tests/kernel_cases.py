"""Attention in half precision beside the plain formula, for every kind of mask and extra.

The same cases run on emulated kernels, and on real ones where there is a GPU.
"""

from typing import NamedTuple

import jax
import keras
import numpy as np
from keras import ops

from integration_tests import families_test
from integration_tests.attention_test import formula
from integration_tests.parity import integers, normal, twins
from keras_dist.adapters import attention

LENGTH = 48


def causal(length=LENGTH, size=None):
    distance = ops.arange(length)[:, None] - ops.arange(length)[None, :]
    return distance >= 0 if size is None else (distance >= 0) & (distance < size)


def keys(ids):
    return ids[:, None, None, :] > 0


def packed(ids):
    return ops.equal(ids[:, None, :, None], ids[:, None, None, :]) & keys(ids)


def batches(length=LENGTH):
    """Document ids, with 0 for padding."""
    place = np.arange(length)
    found = {
        "whole": np.ones((4, length)),
        "right": place < [[length], [31], [5], [1]],
        "left": (place >= [[0], [7], [20], [length]]) & (place < [[length], [length], [40], [0]]),
        "holes": integers(4, 4, length) > 0,
        "documents": (np.sort(integers(4, 4, length), 1) + 1)
        * (place < [[length], [40], [9], [33]]),
        "many": 1 + place // 2 + np.zeros((4, 1)),
    }
    return {name: ids.astype("int32") for name, ids in found.items()}


class Case(NamedTuple):
    mask: object = None
    """A function of the ids."""
    length: int = LENGTH
    rows: int | None = None
    heads: tuple = (4, 2)
    widths: tuple = (16, 16)
    bias: tuple | None = None
    options: dict = {}  # noqa: RUF012


CASES = {
    "unmasked": Case(length=45, rows=17, widths=(12, 12)),
    "causal": Case(options={"is_causal": True}, widths=(24, 16)),
    "padded": Case(lambda ids: keys(ids) & causal()),
    "odd": Case(lambda ids: keys(ids) & causal(47), length=47, heads=(3, 1)),
    "few heads": Case(lambda ids: keys(ids) & causal(128), length=128, heads=(2, 1)),
    "window": Case(lambda ids: keys(ids) & causal(size=9)),
    "encoder": Case(lambda ids: keys(ids) & (ids[:, None, :, None] > 0)),
    "cross": Case(keys, rows=20),
    "packed": Case(lambda ids: packed(ids) & causal()),
    "packed window": Case(lambda ids: packed(ids) & causal(size=5)),
    "packed encoder": Case(packed),
    "both ways": Case(
        lambda ids: keys(ids) & (ops.abs(ops.arange(LENGTH)[:, None] - ops.arange(LENGTH)) < 6)
    ),
    "prefix": Case(lambda ids: causal() | (ids[:, None, None, :] == 1)),
    "bias": Case(lambda ids: keys(ids) & causal(), bias=(1, 4)),
    "capped": Case(lambda ids: packed(ids) & causal(size=20), options={"cap": 2.0}),
}


def long_case(name, length, **sizes):
    masks = {
        "padded": lambda ids: keys(ids) & causal(length),
        "packed": lambda ids: packed(ids) & causal(length),
        "padded window": lambda ids: keys(ids) & causal(length, length // 7),
        "prefix": lambda ids: causal(length) | (ids[:, None, None, :] == 1),
    }
    return Case(masks[name], length, **sizes)


def attending(layer, dtype, length=LENGTH):
    """A model around a function of the embedded tokens and their ids, and of a dtype."""
    ids, x = keras.Input((length,), dtype="int32"), keras.Input((length, 32))
    model = keras.Model([x, ids], keras.layers.Dense(4, dtype="float32")(layer(x, ids, dtype)))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def _multi_head(mask, **options):
    def attend(x, ids, dtype):
        layer = keras.layers.MultiHeadAttention(4, 16, use_bias=False, dtype=dtype, **options)
        return layer(x, x, attention_mask=mask(ids)[:, 0], use_causal_mask=True)

    return attend


LAYERS = {
    "padded": _multi_head(keys),
    "packed": _multi_head(packed),
    "dropout": _multi_head(keys, dropout=0.3),
}


def in_half_precision(name, length):
    """A text model of that KerasHub family, with dropout, a window and a cap where it has them."""
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = families_test.build(name, max_sequence_length=length, max_position_embeddings=length)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def assert_same_gradients(reference, model, x, y, tolerance=0.03):
    """After one step of SGD, its momentum is the gradient."""
    assert_near(*(each.train_on_batch(x, y) for each in (model, reference)), tolerance)
    actual, expected = (
        [slot.numpy().astype("float32") for slot in each.optimizer.momentums]
        for each in (model, reference)
    )
    # A gradient that is zero but for rounding is measured against the others.
    floor = 0.02 * max(map(np.linalg.norm, expected))
    for weight, own, right in zip(model.trainable_weights, actual, expected, strict=True):
        error = np.linalg.norm(own - right) / max(np.linalg.norm(right), floor)
        assert error <= tolerance, (weight.path, error)


def check_layer(name, distribution, length=LENGTH):
    """Compares train steps with those of one device. Returns the path that was taken."""
    dtypes = iter(["float32", "mixed_bfloat16"])
    reference, model = twins(lambda: attending(LAYERS[name], next(dtypes), length), distribution)
    for ids in batches(length).values():
        assert_same_gradients(
            reference, model, [2 * normal(4, length, 32), ids], normal(4, length, 4)
        )
    (path,) = attention.paths_in(model).values()
    return path


def assert_near(actual, expected, tolerance=0.02):
    """Half precision rounds each entry, so this compares whole tensors."""
    for own, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = np.asarray(own, "float32") - np.asarray(right, "float32")
        assert np.linalg.norm(error) <= tolerance * np.linalg.norm(np.asarray(right, "float32"))


def check_case(case, distribution, monkeypatch, dtype="bfloat16"):
    """Compares results and gradients on every kind of batch. Returns the path that was taken."""
    rows, (heads, groups), paths = case.rows or case.length, case.heads, []
    shapes = [(4, rows, heads, case.widths[0]), *((4, case.length, groups, n) for n in case.widths)]
    shapes += [(*case.bias, rows, case.length)] if case.bias else []
    given = [normal(*shape, seed=n).astype(dtype) for n, shape in enumerate(shapes)]
    upstream = normal(4, rows, heads, case.widths[1], seed=9)

    def with_gradients(attend, dtype, **options):
        @jax.jit
        def run(ids, *operands):
            mask = case.mask and case.mask(ids)
            result, pull_back = jax.vjp(lambda *x: attend(*x, mask=mask, **options), *operands)
            return result, pull_back(upstream.astype(dtype))

        operands = [x.astype(dtype) for x in given]
        return [jax.device_get(run(ids, *operands)) for ids in batches(case.length).values()]

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(formula, "float32", **case.options)
    options = {"attn_logits_soft_cap" if k == "cap" else k: v for k, v in case.options.items()}
    monkeypatch.setattr(attention, "_note_path", paths.append)
    with distribution.scope():
        assert_near(with_gradients(ops.dot_product_attention, dtype, **options), expected)
    return paths[-1]
