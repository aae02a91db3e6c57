"""KerasHub's mixtures of experts, against the stock model on one device."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    integers,
    mesh_of,
    normal,
    shard_shape,
    twins,
    with_experts,
)
from integration_tests.programs import shapes_in_step
from keras_dist.parallel.experts.families import is_bank

pytestmark = [
    pytest.mark.keras_hub,
    pytest.mark.filterwarnings("error:.*every expert on every token:keras_dist.LayoutWarning"),
]
EXPERTS, ROWS, LENGTH = 12, 4, 10
FAMILIES = ["Qwen3Moe", "Mixtral", "QwenMoe", "Qwen3_5Moe", "GptOss", "Gemma4"]


def is_decoder(layer):
    """Some of the tiny models have only one, and so nothing that repeats."""
    return "Decoder" in type(layer).__name__


DISTRIBUTIONS = {
    "experts": lambda: with_experts(4),
    "all axes": lambda: with_experts(2, context=2, tensor=2, remat=is_decoder),
    "data": lambda: kd.DataParallel(mesh_of(batch=2)),
}


def causal_lm(name):
    from keras_hub import models

    from integration_tests.backbones import catalog

    sizes = {"num_experts": EXPERTS, "top_k": 2, "num_experts_per_token": 2}
    gemma = {"enable_moe_block": True, "expert_intermediate_dim": 24}
    backbone = catalog.build(f"{name}Backbone", text_only=True, **sizes, **gemma)
    for seed, weight in enumerate(expert_weights(backbone)):  # Some start as zeros or ones.
        weight.assign(normal(*weight.shape, seed=seed) / 5)
    model = getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), sampler="greedy")
    return model


def expert_weights(model):
    return [w for layer in model._flatten_layers() if is_bank(layer) for w in layer.weights]


def batch_for(model):
    tokens = 1 + integers(60, ROWS, LENGTH)
    x = {"token_ids": tokens, "padding_mask": np.arange(LENGTH) < [[LENGTH], [7], [3], [9]]}
    if "position_ids" in model.input:
        x["position_ids"] = np.tile(np.arange(LENGTH, dtype="int32"), (ROWS, 1))
    return x, np.roll(tokens, -1, 1)


def is_dense(model, batch):
    return any(
        shape[:2] == (EXPERTS, ROWS * LENGTH) and shape[2:] > (1,)
        for shape in shapes_in_step(model, batch)
    )


@pytest.mark.slow(but=["GptOss-all axes"], on="jax")
@pytest.mark.slow(but=["Mixtral-experts"], on="tensorflow")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_sparse_and_keeps_its_numbers(name, distribution):
    reference, model = twins(lambda: causal_lm(name), DISTRIBUTIONS[distribution]())
    batch = batch_for(model)
    # Its linear attention sums along each chunk of 64 tokens, and here there is only one.
    gathers = (name, distribution) == ("Qwen3_5Moe", "all axes")
    with pytest.warns(kd.LayoutWarning, match="along the sequence") if gathers else nullcontext():
        assert_fits_alike(reference, model, *batch, batch_size=ROWS, epochs=2, tolerance=1e-4)
    assert not is_dense(model, batch)
    if distribution != "data":
        matrices = [w for w in expert_weights(model) if len(w.shape) > 1]
        assert {shard_shape(w)[0] for w in matrices} == {EXPERTS // 4}


@pytest.mark.slow(but=["QwenMoe"], on="jax")
@pytest.mark.slow(but=["Mixtral"], on="tensorflow")
@pytest.mark.parametrize("name", FAMILIES)
def test_family_evaluates_predicts_and_generates(name):
    reference, model = twins(lambda: causal_lm(name), with_experts(2, fsdp=2))
    x, y = batch_for(model)
    assert_close(*(m.evaluate(x, y, verbose=0) for m in (model, reference)), tolerance=1e-4)
    assert_close(*(m.predict(x, 3, verbose=0) for m in (model, reference)), tolerance=1e-4)
    prompt = {name: x[name][1:2] for name in ("token_ids", "padding_mask")}
    assert_close(*(m.generate(prompt, stop_token_ids=None) for m in (model, reference)))


def test_layer_that_is_not_the_known_one_runs_as_it_is(monkeypatch):
    from keras_hub.src.models.qwen3_moe.qwen3_moe_decoder import Qwen3MoeExperts

    stock = Qwen3MoeExperts.call
    monkeypatch.setattr(Qwen3MoeExperts, "call", lambda self, x: 2 * stock(self, x))
    reference, model = twins(lambda: causal_lm("Qwen3Moe"), with_experts(2))
    batch = batch_for(model)
    with pytest.warns(kd.LayoutWarning, match="Qwen3SparseMoeBlock .* every expert on every token"):
        assert_fits_alike(reference, model, *batch, tolerance=1e-4)
    assert is_dense(model, batch)


def test_router_whose_top_k_was_raised_gets_all_its_experts():
    def build():
        model = causal_lm("GptOss")
        for layer in model._flatten_layers():
            if hasattr(layer, "router"):
                layer.router.top_k = 4
        return model

    reference, model = twins(build, with_experts(2))
    x, _ = batch_for(model)
    assert_close(model.predict_on_batch(x), reference.predict_on_batch(x), 1e-4)
