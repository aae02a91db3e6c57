"""Attention on a mesh, against the plain formula."""

import re

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.compile_only import fully_sharded, lowered_steps, on_tpus
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp_2d,
    integers,
    normal,
    twins,
)
from keras_dist.backends.jax.kernels import attention
from keras_dist.backends.jax.kernels.local_attention import Options, long_attention


def formula(query, key, value, bias=None, mask=None, scale=None, is_causal=False, cap=None):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("bthd,bshd->bhts", query, key) * (scale or query.shape[3] ** -0.5)
    scores = scores if bias is None else scores + bias
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    seen = np.tri(*scores.shape[2:], dtype=bool) if is_causal else True
    scores = jnp.where(seen if mask is None else mask & seen, scores, -1e30)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), value)


def with_gradients(function, *operands):
    def run(*operands):
        result, pullback = jax.vjp(function, *operands)
        return result, pullback(jnp.asarray(normal(*result.shape, seed=9)))

    return jax.jit(run)(*operands)


def operands(examples, rows, columns, heads, groups, width=8):
    shapes = [(rows, heads), (columns, groups), (columns, groups)]
    return [normal(examples, *shape, width, seed=seed) for seed, shape in enumerate(shapes)]


def blind_mask(*shape):
    """Some rows see no key at all."""
    mask = integers(3, *shape) > 0
    mask[..., 5, :] = mask[..., -1, :] = False
    return mask


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr(attention, "LONG_SCORES", 64)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 150, 150, 4, 4), {"is_causal": True}),
        ((3, 150, 40, 4, 1), {"mask": blind_mask(3, 1, 150, 40), "scale": 0.7, "cap": 2.0}),
        ((1, 20, 30, 3, 3), {"mask": blind_mask(20, 30), "is_causal": True}),
        ((2, 130, 9, 6, 3), {"bias": normal(1, 6, 130, 9), "mask": integers(2, 2, 1, 1, 9) > 0}),
    ],
)
def test_op_equals_the_formula(sizes, options, short_is_long):
    options = dict(options)
    given = operands(*sizes) + ([options.pop("bias")] if "bias" in options else [])
    expected = with_gradients(lambda *x: formula(*x, **options), *given)
    options["attn_logits_soft_cap"] = options.pop("cap", None)
    with fsdp_2d().scope():
        actual = with_gradients(lambda *x: keras.ops.dot_product_attention(*x, **options), *given)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("mask", [None, blind_mask(2, 1, 256, 128)], ids=["static", "dense"])
def test_tpu_kernel_equals_the_formula(mask):
    how = Options(is_causal=True, soft_cap=3.0, platform="tpu", interpret=True)

    def kernel(*x):
        return long_attention(*x, None, None if mask is None else jnp.asarray(mask), 0.5, how)

    given = operands(2, 256, 128, 2, 1)
    assert "pallas_call" in str(jax.make_jaxpr(kernel)(*given))
    expected = with_gradients(lambda *x: formula(*x, None, mask, 0.5, True, 3.0), *given)
    assert_close(with_gradients(kernel, *given), expected, 1e-4)


def attending(layer, length):
    inputs = keras.Input((length, 16))
    model = keras.Model(inputs, layer()(inputs, inputs, use_causal_mask=True))
    model.compile("sgd", "mse")
    return model


def holds_scores(report, length):
    return bool(re.search(rf"f(32|16)\[[\d,]*{length},{length}\]", report.compiled.as_text()))


LAYERS = {
    "multi-head": lambda **options: keras.layers.MultiHeadAttention(4, 8, **options),
    "grouped": lambda **options: keras.layers.GroupQueryAttention(8, 4, 2, **options),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_holds_no_scores_unless_it_warns(name):
    x = np.zeros((2, 1024, 16), "float32")
    report = kd.dry_run(lambda: attending(LAYERS[name], 1024), x, x, distribution=fsdp_2d())
    assert not holds_scores(report, 1024)
    with pytest.warns(kd.LayoutWarning, match="1024 x 1024 scores.*dropout"):
        report = kd.dry_run(
            lambda: attending(lambda: LAYERS[name](dropout=0.1), 1024), x, x, distribution=fsdp_2d()
        )
    assert holds_scores(report, 1024)


@pytest.mark.keras_hub
def test_gemma_takes_the_op_and_keeps_its_numbers(short_is_long, monkeypatch):
    taken = []

    def recording(*operands, scale, options):
        taken.append(options.soft_cap)
        return long_attention(*operands, scale, options)

    monkeypatch.setattr(attention, "long_attention", recording)
    x, y = batch(4, 12)
    x["padding_mask"] = x["padding_mask"][:, ::-1]  # Its first tokens then see nothing.
    reference, model = twins(lambda: causal_lm("Gemma", 1, attention_logit_soft_cap=2.0), fsdp_2d())
    assert_fits_alike(reference, model, x, y, batch_size=4, tolerance=1e-4)
    assert set(taken) == {2.0}


@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["Llama", "Gemma"])
@pytest.mark.tpu_compiler
def test_language_model_gets_the_kernel_in_a_dry_run(name):
    distribution = fully_sharded(on_tpus("v5e-4", ici_tensor_parallelism=2))
    (step,) = lowered_steps(
        lambda: causal_lm(name, 1), distribution, lambda m: m.fit(*batch(2, 1024), verbose=0)
    )
    assert step.as_text().count("tpu_custom_call") >= 3
    assert "x1024x1024xf32" not in step.as_text()


@pytest.mark.tpu_compiler
def test_kernel_compiles_for_a_tpu_mesh():
    mesh = kd.DeviceMesh((2, 2), ("fsdp", "tensor"), kd.tpu_devices("v5e-4"))
    distribution = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", tensor_axis="tensor")

    def loss(query, mask):
        return keras.ops.dot_product_attention(query, query, query, mask=mask).sum()

    whole = kd.TensorLayout((), mesh).backend_layout
    shapes = [((2, 1024, 2, 64), "bfloat16"), ((2, 1, 1024, 1024), "bool")]
    with distribution.scope():
        lowered = jax.jit(jax.grad(loss)).lower(
            *(jax.ShapeDtypeStruct(*x, sharding=whole) for x in shapes)
        )
    assert "splash" in lowered.compile().as_text()


def test_cross_entropy_over_many_classes_equals_stock():
    logits, labels = 4 * normal(3, 2, 5000), np.array([[0, 4999], [7, -1], [5000, 3]])

    def loss(logits):
        return keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    expected = with_gradients(loss, logits)
    with fsdp_2d().scope():
        assert "one_hot" not in str(jax.make_jaxpr(lambda x: loss(x))(logits))
        assert_close(with_gradients(loss, logits), expected)
