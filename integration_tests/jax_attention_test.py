"""Attention's kernels, and the ways in which they get their rows."""

import jax
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.attention_test import blind_mask, formula, operands, window
from integration_tests.compile_only import fully_sharded, lowered_steps, on_tpus
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp_2d,
    in_context,
    normal,
    twins,
)
from integration_tests.programs import with_gradients
from keras_dist.backends.jax.kernels import attention, local_attention
from keras_dist.parallel.attention import op


def use_kernel(monkeypatch, kernel, widths=1, **device):
    """CPUs then take the way that an accelerator's kernel does."""

    def choose(operands, changes, options, mesh, is_long):
        own = local_attention.Options(**vars(options), **device)
        return attention.ByRows(kernel, changes[2], own, widths)

    monkeypatch.setattr(attention, "choose", choose)


@pytest.mark.parametrize("case", ["static", "dense", "context"])
def test_tpu_kernel_equals_the_formula(case, monkeypatch, short_is_long):
    use_kernel(monkeypatch, local_attention.splash, platform="tpu", interpret=True)
    given, mask = (
        operands(2, 256, 128, 2, 1),
        blind_mask(2, 1, 256, 128) if case == "dense" else None,
    )

    def attend(*x):
        options = {"scale": 0.5, "is_causal": True, "attn_logits_soft_cap": 3.0}
        return keras.ops.dot_product_attention(*x, mask=mask, **options)

    expected = with_gradients(lambda *x: formula(*x, None, mask, 0.5, True, 3.0), *given)
    with (in_context(2) if case == "context" else fsdp_2d()).scope():
        assert "pallas_call" in str(jax.make_jaxpr(attend)(*given))
        assert_close(with_gradients(attend, *given), expected, 1e-4)


@pytest.mark.parametrize(
    "mask", [lambda: window(600, 70), lambda: blind_mask(600, 600)], ids=["window", "blind"]
)
def test_kernel_that_gets_only_the_keys_in_view_equals_the_formula(
    mask, monkeypatch, short_is_long
):
    lengths = set()

    def kernel(query, key, *others):
        lengths.add(key.shape[1])
        return local_attention.like_cudnn(query, key, *others)

    use_kernel(monkeypatch, kernel, widths=3)
    given = operands(1, 600, 600, 2, 1)
    expected = with_gradients(lambda *x: formula(*x, mask=mask(), is_causal=True), *given)
    with in_context(2).scope():
        actual = with_gradients(
            lambda *x: keras.ops.dot_product_attention(*x, mask=mask(), is_causal=True), *given
        )
    assert_close(actual, expected, 1e-4)
    assert lengths == {320, 600}  # Two blocks of rows, of which the first sees half the keys.


@pytest.mark.keras_hub
def test_gemma_takes_the_op_and_keeps_its_numbers(short_is_long, monkeypatch):
    taken = []

    def recording(*arguments, original=op.dot_product_attention):
        taken.append(arguments[4].soft_cap)
        return original(*arguments)

    monkeypatch.setattr(op, "dot_product_attention", recording)
    x, y = batch(4, 20)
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
