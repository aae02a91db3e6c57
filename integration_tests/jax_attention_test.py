"""Attention for TPUs, and the cross-entropy over many classes."""

import functools

import jax
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.compile_only import fully_sharded, lowered_steps, on_tpus
from integration_tests.emulated_gpu import without_trials
from integration_tests.kernel_cases import CASES, check_case
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import assert_close, fsdp_2d, in_context, mesh_of, normal
from integration_tests.programs import with_gradients
from keras_dist.backends.jax.kernels.attention import choice
from keras_dist.backends.jax.kernels.attention.splash import Splash

SPLASH_PATHS = {
    "causal": "Splash, causal",
    "cross": "Splash, full, with padding at either end",
    "window": "Splash, causal in a window of 9, with padding at either end",
    "both ways": "Splash, in a window from -5 to +5, with padding at either end",
    "capped": "Splash, causal in a window of 20, with packed documents and a soft cap",
    "prefix": "Splash, with a dense mask, because Splash takes segment ids instead",
}


@pytest.mark.slow(but=["prefix"])
@pytest.mark.versions(only=["prefix"])
@pytest.mark.parametrize("name", SPLASH_PATHS)
def test_tpu_kernel_equals_the_formula(name, monkeypatch):
    monkeypatch.setattr(choice, "kernels_for", lambda _: [Splash(interpret=True)])
    without_trials(monkeypatch)
    distribution = in_context(2) if name == "window" else fsdp_2d()
    assert check_case(CASES[name], distribution, monkeypatch) == SPLASH_PATHS[name]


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


@pytest.mark.versions
@pytest.mark.parametrize("region", ["ours", "JAX's"])
def test_long_attention_in_a_manual_region_is_tiled(region, short_is_long):
    mesh, spec = mesh_of(batch=2, model=2), ("batch", None, "model", None)
    operands = [normal(2, 24, 2, 4, seed=seed) for seed in range(3)]
    attend = functools.partial(keras.ops.dot_product_attention, is_causal=True)

    def local(*given):
        if region == "JAX's":
            specs = {"in_specs": jax.P(*spec), "out_specs": jax.P(*spec)}
            return jax.shard_map(attend, mesh=mesh.backend_mesh, **specs)(*given)
        result = attend(*(kd.enable_manual_sharding(x, spec) for x in given))
        return kd.disable_manual_sharding(result, spec, given[0].shape)

    expected = with_gradients(attend, *operands)
    with kd.ModelParallel(mesh, batch_dim_name="batch").scope():
        assert_close(with_gradients(local, *operands), expected, 1e-4)
        assert "24,24" not in str(jax.make_jaxpr(local)(*operands))
