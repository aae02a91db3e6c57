"""Packed documents against each document alone, for KerasHub's causal language models."""

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    in_context,
    integers,
    normal,
    twins,
    with_experts,
)
from integration_tests.programs import shapes_in_step, squares_in_step
from keras_dist.training.fused_loss import fusion

pytestmark = pytest.mark.keras_hub
DOCUMENTS = [1 + integers(60, size, seed=size) for size in (9, 2, 5, 7, 1, 3, 4)]
WINDOWS = {"sliding_window": 4, "sliding_window_size": 4, "use_sliding_window_attention": True}
USUAL = {"text_only": True, "max_sequence_length": 32, **WINDOWS}
SU = {"rope_scaling_type": "su", "pretraining_sequence_length": 4}
FAMILIES = {
    name: (name, {})
    for name in """Bloom Falcon Gemma Gemma3 Gemma3n Gemma4 GPT2 GPTNeoX GptOss Llama Llama3 Mistral
    Mixtral OPT Phi3 Qwen Qwen3 Qwen3Moe QwenMoe SmolLM3""".split()
} | {
    "Phi3 with two frequencies": ("Phi3", SU),
    "Gemma3 with vision": ("Gemma3", {"text_only": False}),
    "Gemma4 with vision": ("Gemma4", {"text_only": False}),
    "Gemma4 with experts": (
        "Gemma4",
        {
            "enable_moe_block": True,
            "expert_intermediate_dim": 8,
            "num_experts": 4,
            "num_experts_per_token": 2,
        },
    ),
    "Qwen3_5 with full attention": ("Qwen3_5", {"layer_types": ["full_attention"] * 4}),
}
REFUSED = {
    "Qwen3_5": "GatedDeltaNet",
    "Qwen3_5Moe": "GatedDeltaNet",
    "RWKV7": "RWKV7_Block",
    "PaliGemma": "",
    "PARSeq": "",
    "BLIP2": "",
    "Gemma4Assistant": "",
}


def causal_lm(name, **options):
    from keras_hub import models

    from integration_tests.backbones import catalog

    if options.get("rope_scaling_type"):
        half = (
            catalog.build("Phi3Backbone")
            .transformer_layers[0]
            .attention.query_dense.kernel.shape[-1]
            // 2
        )
        options |= {
            "rope_scaling_short_factor": [1.0] * half,
            "rope_scaling_long_factor": [3.0] * half,
        }
    backbone = catalog.build(f"{name}Backbone", **{**USUAL, **options})
    for seed, weight in enumerate(
        backbone.trainable_weights
    ):  # So that attention is far from even.
        if weight.ndim > 1:
            weight.assign(normal(*weight.shape, seed=seed) / 3)
    return getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None)


def alone(model, document):
    """By the stock model, with no image or sound."""
    known = {
        "token_ids": document,
        "padding_mask": document > 0,
        "position_ids": np.arange(len(document)),
    }
    known |= dict.fromkeys(["vision_mask", "audio_mask"], document * 0)
    if "pixel_values" in model.input:
        patch = model.backbone.vision_encoder.input["pixel_values"].shape[-1]
        known["pixel_values"] = np.zeros((0, 1, patch))
    given = {
        name: known[name][None].astype(x.dtype)
        if name in known
        else np.zeros((1, 0, *(n or 1 for n in x.shape[2:])), x.dtype)
        for name, x in model.input.items()
    }
    return model.predict_on_batch(given)[0]


@pytest.mark.slow(but=["GPT2", "Phi3 with two frequencies"], on="jax")
@pytest.mark.slow(but=["GPT2"], on="tensorflow")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_document_gets_the_logits_that_it_gets_alone(family):
    name, options = FAMILIES[family]
    model, (x, _, _) = causal_lm(name, **options), kd.pack(DOCUMENTS, 16)
    logits = kd.packed(model).predict_on_batch(x)
    for row, segment in ((0, 2), (1, x["segment_ids"][1].max())):
        own = x["segment_ids"][row] == segment
        assert_close(logits[row, own], alone(model, x["token_ids"][row, own]), 2e-4)
    assert np.isfinite(logits).all()


def test_every_causal_language_model_is_tested():
    from keras_hub import models

    names = {name.removesuffix("CausalLM") for name in dir(models) if name.endswith("CausalLM")}
    aliases = {"", "Qwen2", "SmolLM"}
    assert names - aliases == {name for name, _ in FAMILIES.values()} | set(REFUSED)


@pytest.mark.slow(but=["Qwen3_5"])
@pytest.mark.parametrize("name", [x for x in REFUSED if x != "Gemma4Assistant"])
def test_other_models_are_refused_by_their_layer(name):
    from integration_tests.backbones import catalog

    with pytest.raises(
        ValueError, match=rf"cannot be packed, because its layer '.+' \(\w*{REFUSED[name]}"
    ):
        kd.packed(catalog.build(f"{name}Backbone", **{"text_only": True} if "Qwen" in name else {}))


def packed_lm(name, lora=False):
    model = causal_lm(name, vocabulary_size=4096, num_layers=2)
    if lora:
        model.backbone.enable_lora(2)
    packed = kd.packed(model)
    packed.compile(
        keras.optimizers.Adam(0.01, epsilon=1e-3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return packed


JOBS = {
    "two devices": ("Llama", False, lambda: in_context(1, fsdp=2, remat="full")),
    "context": ("Llama", False, lambda: in_context(2, fsdp=2, remat="full")),
    "LoRA in microbatches": ("Qwen3", True, lambda: fsdp(microbatches=2, remat="full")),
    "experts": ("GptOss", False, lambda: with_experts(2, tensor=2)),
}


@pytest.mark.slow(but=["context"], on="jax")
@pytest.mark.slow(but=["two devices"], on="tensorflow")
@pytest.mark.parametrize("job", JOBS)
def test_training_keeps_its_savings(job, short_is_long, monkeypatch):
    monkeypatch.setattr(fusion, "FEWEST_LOGITS", 1)
    name, lora, distribution = JOBS[job]
    reference, model = twins(lambda: packed_lm(name, lora), distribution())
    # TensorFlow makes a constant of Qwen3's window if it has under 1,000 entries.
    length = 34 if name == "Qwen3" else 26
    x, y, weights = kd.pack(DOCUMENTS * 3, length)
    assert_fits_alike(reference, model, x, y, sample_weight=weights, tolerance=2e-4)
    assert not squares_in_step(model, (x, y, weights), length)
    assert not any(shape[-2:] == (length, 4096) for shape in shapes_in_step(model, (x, y, weights)))


@pytest.mark.backend("jax")
def test_head_multiplies_in_the_models_own_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    packed, (x, _, _) = packed_lm("Llama"), kd.pack([[3, 4, 5, 6, 7]], 5)
    alone = {"token_ids": x["token_ids"], "padding_mask": x["segment_ids"] > 0}
    assert packed.predict_on_batch(x).dtype == packed.model.predict_on_batch(alone).dtype


@pytest.mark.slow(but=[".keras"], on="jax")
@pytest.mark.slow(but=[".weights.h5"], on="tensorflow")
@pytest.mark.parametrize("kind", [".keras", ".weights.h5", "orbax", "backup"])
def test_checkpoints(kind, tmp_path):
    (x, y, weights), path = kd.pack(DOCUMENTS, 16), str(tmp_path / f"packed{kind}")
    savers = {
        "orbax": lambda: keras.callbacks.OrbaxCheckpoint(path, save_on_background=False),
        "backup": lambda: keras.callbacks.BackupAndRestore(path, delete_checkpoint=False),
    }
    saver = savers.get(
        kind, lambda: keras.callbacks.ModelCheckpoint(path, save_weights_only="h5" in kind)
    )
    with fsdp().scope():
        model, other = packed_lm("GPT2"), packed_lm("GPT2")
        model.fit(x, y, sample_weight=weights, callbacks=[saver()], verbose=0)
        if kind == "backup":
            other.fit(x, y, sample_weight=weights, callbacks=[saver()], verbose=0)
        elif kind == ".keras":
            other = keras.saving.load_model(path)
        else:
            other.optimizer.build(other.trainable_variables)
            other.load_weights(path)
    assert_close(other.get_weights(), model.model.get_weights(), 0)
    assert_close(list(other.optimizer.variables), list(model.optimizer.variables), 0)
