"""KerasHub's mixtures of experts, against the stock model on one device."""

import inspect
import pkgutil
import sys
import textwrap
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
from keras_dist.adapters import registry
from keras_dist.adapters.plain_paths import plain_paths_in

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
    return [w for x in model._flatten_layers() if registry.bank_class_of(x) for w in x.weights]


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


def release(monkeypatch, kind, old, new):
    """Gives the class the `call` that it would have in a KerasHub with that change."""
    source, module = textwrap.dedent(inspect.getsource(kind.call)), sys.modules[kind.__module__]
    assert old in source
    made = {}
    exec(compile(source.replace(old, new), module.__file__, "exec"), vars(module), made)
    monkeypatch.setattr(kind, "call", made["call"])


CHANGES = {
    "none that matters": ("Experts", "gate_up", "both"),
    "a clamp": ("Experts", "up * self", "ops.clip(up, -7, 7) * self"),
    "a mean": ("Block", "ops.sum(weighted_out, axis=0)", "ops.mean(weighted_out, axis=0)"),
    "more experts": ("Block", "k=self.top_k)", "k=self.top_k + 1)"),
    "another use": ("Block", "expert_out * routing", "ops.tanh(expert_out) * routing"),
}


@pytest.mark.slow(but=["a clamp"], on="tensorflow")
@pytest.mark.parametrize("change", CHANGES)
def test_release_that_changes_the_results_takes_the_plain_path(change, monkeypatch, capsys):
    from keras_hub.src.models.qwen3_moe import qwen3_moe_decoder as hub

    part, old, new = CHANGES[change]
    kind = hub.Qwen3MoeExperts if part == "Experts" else hub.Qwen3SparseMoeBlock
    release(monkeypatch, kind, old, new)

    def build():
        block = hub.Qwen3SparseMoeBlock(8, 4, EXPERTS, 2, True)
        return keras.Model(x := keras.Input((LENGTH, 8), ROWS), block(x)[0])

    reference, model = twins(build, with_experts(2))
    x = normal(ROWS, LENGTH, 8) * 30
    is_changed = change != "none that matters"
    with pytest.warns(kd.LayoutWarning, match="this version") if is_changed else nullcontext():
        assert_close(model.predict_on_batch(x), reference.predict_on_batch(x), 1e-4)
    kd.summary(model)
    is_said = "every expert on every token" in " ".join(capsys.readouterr().out.split())
    assert is_said == bool(plain_paths_in(model)) == is_changed


def test_one_entry_in_the_registry_makes_a_class_sparse(monkeypatch):
    from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock

    def is_run_dense():
        with with_experts(2).scope():
            block = MixtralSparseMoeBlock(8, 4, EXPERTS)
            model = keras.Model(x := keras.Input((LENGTH, 8), ROWS), block(x)[0])
        model.predict_on_batch(x := normal(ROWS, LENGTH, 8))
        shapes = shapes_in_step(model, (x,), "predict")
        return (EXPERTS, ROWS * LENGTH, 4) in shapes, bool(plain_paths_in(model))

    assert is_run_dense() == (False, False)
    monkeypatch.delitem(registry.ENTRIES, registry.path_of(MixtralSparseMoeBlock))
    with pytest.warns(kd.LayoutWarning, match="expert"):
        assert is_run_dense() == (True, True)


def test_every_entry_names_a_class_of_this_keras_hub():
    for path in (key for key in registry.ENTRIES if isinstance(key, str)):
        assert registry.path_of(pkgutil.resolve_name(path)) == path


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
