"""`generate` against one device, with its weights and its cache left in their shards."""

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import packed_test
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import (
    assert_close,
    fsdp,
    fsdp_2d,
    in_context,
    mesh_of,
    normal,
    twins,
    with_experts,
)

pytestmark = pytest.mark.keras_hub
OTHERS = """Qwen3_5CausalLM Qwen3_5MoeCausalLM RWKV7CausalLM PaliGemmaCausalLM PARSeqCausalLM
    BLIP2CausalLM BLIP2Seq2SeqLM BartSeq2SeqLM EdRecSeq2SeqLM MoonshineAudioToText T5Seq2SeqLM
    T5GemmaSeq2SeqLM T5Gemma2Seq2SeqLM""".split()


def language_model(family):
    from keras_hub import models

    from integration_tests.backbones import catalog
    from integration_tests.backbones.tables import tiny

    if family in packed_test.FAMILIES:
        name, options = packed_test.FAMILIES[family]
        # Stock KerasHub cannot decode with these families' windows.
        options = options | {"use_sliding_window_attention": name not in ("Qwen", "QwenMoe")}
        return packed_test.causal_lm(name, **options)
    task, options = getattr(models, family), {}
    if family == "BLIP2Seq2SeqLM":
        sizes = {"num_query_tokens": 4, "qformer_hidden_dim": tiny.WIDTH, "dropout": 0.0}
        options["language_model"] = tiny.Tiny(models.BLIP2FlanT5, **sizes).build()
    backbone = catalog.build(task.backbone_cls.__name__, **options)
    return task(backbone=backbone, preprocessor=None, compile=False)


def prompts_for(model, count):
    from integration_tests.backbones.inputs import inputs_for

    x = inputs_for(type(model.backbone).__name__, model.backbone)
    x = (
        x
        if isinstance(x, dict)
        else dict(zip((y.name for y in model.backbone.input), x, strict=True))
    )
    x = {name: own[:count] for name, own in x.items() if name != "position_ids"}
    mask = next(name for name in ("decoder_padding_mask", "padding_mask") if name in x)
    x[mask] = (np.arange(x[mask].shape[1]) < 3 + np.arange(count)[:, None] % 2).astype(
        x[mask].dtype
    )
    if "RWKV" in type(model).__name__:
        x |= {"predict_token_ids": x["token_ids"], "input_padding_mask": np.ones_like(x[mask])}
    return x


def assert_generates_alike(reference, model, prompts, sampler="greedy"):
    results = []
    for each in (reference, model):
        each.compile(loss=None, sampler=sampler() if callable(sampler) else sampler)
        # Without a preprocessor, Gemma 3 would fail on the None that it returns for its images.
        each._normalize_generate_outputs = lambda outputs, _: [
            np.asarray(x) for x in keras.tree.flatten(outputs) if x is not None
        ]
        results.append([each.generate(dict(prompts), stop_token_ids=None) for _ in range(2)])
    assert_close(*results[::-1], 0)


@pytest.mark.slow(but=["Mixtral"], on="jax")
@pytest.mark.slow(but=["GPT2"], on="tensorflow")
@pytest.mark.parametrize("family", [*packed_test.FAMILIES, *OTHERS])
def test_every_family_gives_the_tokens_of_one_device(family):
    reference, model = twins(lambda: language_model(family), fsdp_2d())
    assert_generates_alike(reference, model, prompts_for(model, 2 + len(family) % 2))


def sharp(name="Llama", change=None, **options):
    """Its weights are large, so that no two tokens are nearly tied."""
    model = causal_lm(name, **options)
    for seed, weight in enumerate(w for w in model.weights if w.ndim > 1):
        weight.assign(normal(*weight.shape, seed=seed) / 3)
    if change in ("int8", "int4"):
        model.quantize(change)
    if change:
        model.backbone.enable_lora(2, ["query", "value", "token_embedding"])
        for weight in (w for w in model.weights if "lora" in w.name):
            weight.assign(normal(*weight.shape) / 3)
    return model


def samplers():
    from keras_hub import samplers

    return samplers


CASES = {
    "beams of one prompt": (fsdp, 1, {}, lambda: samplers().BeamSampler(4)),
    "beams": (fsdp_2d, 4, {}, lambda: samplers().BeamSampler(2)),
    "top k with LoRA": (fsdp, 4, {"change": "LoRA"}, lambda: samplers().TopKSampler(9, seed=1)),
    "top p": (fsdp_2d, 5, {"name": "Gemma"}, lambda: samplers().TopPSampler(0.9, seed=1)),
    "many random rows": (fsdp, 96, {}, lambda: samplers().RandomSampler(seed=1)),
    "contrastive": (fsdp, 2, {"name": "GPT2"}, lambda: samplers().ContrastiveSampler(2)),
    "padded": (fsdp, 3, {"name": "GPT2", "width": 20, "vocabulary": 101}, "greedy"),
    "int8": (fsdp_2d, 2, {"change": "int8"}, "greedy"),
    "int4": (fsdp, 3, {"change": "int4"}, "greedy"),
    "tied LoRA": (fsdp, 3, {"name": "Gemma", "change": "LoRA"}, "greedy"),
    "context": (lambda: in_context(2, fsdp=2), 2, {}, "greedy"),
    "data": (lambda: kd.DataParallel(mesh_of(batch=4)), 3, {}, "greedy"),
    "auto": (lambda: kd.AutoParallel(mesh_of(a=2, b=2), batch_dim_name="a"), 2, {}, "greedy"),
}


@pytest.mark.slow(but=["beams of one prompt", "top k with LoRA", "padded"], on="jax")
@pytest.mark.slow(but=["top k with LoRA"], on="tensorflow")
@pytest.mark.parametrize("case", CASES)
def test_samplers_layouts_and_weights(case):
    distribution, count, options, sampler = CASES[case]
    reference, model = twins(lambda: sharp(**options), distribution())
    assert_generates_alike(reference, model, batch(count)[0], sampler)


@pytest.mark.slow(but=["2"], on="jax")
@pytest.mark.slow(but=["2"], on="tensorflow")
@pytest.mark.parametrize("count", [2, 40])
def test_experts_beside_fsdp(count):
    reference, model = twins(lambda: language_model("Qwen3Moe"), with_experts(2, fsdp=2))
    assert_generates_alike(reference, model, batch(count)[0])


def wide(kind):
    if kind == "experts":
        options = {"hidden_dim": 512, "intermediate_dim": 1024, "num_experts": 8, "num_layers": 1}
        return packed_test.causal_lm("Mixtral", **options)
    model = causal_lm("Llama", 1, 1024, 2051 if kind == "padded" else 2048)
    if kind in ("int8", "int4"):
        model.quantize(kind)
    if kind == "LoRA":
        model.backbone.enable_lora(4)
    return model


@pytest.mark.slow(but=["padded-4"])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("kind", ["plain", "padded", "LoRA", "int8", "int4", "experts"])
def test_a_token_moves_no_weights_and_the_cache_is_sharded(kind, count):
    built, options = [], {"distribution": fsdp(), "step": "generate", "verbose": False}
    report = kd.dry_run(lambda: built.append(wide(kind)) or built[0], batch(count)[0], **options)
    backbone, shards = built[0].backbone, len(report.mesh.devices)
    # The scales of int4's groups, which are 3% of its bytes, are all-gathered.
    assert (
        0 < report.token_bytes < (0.04 if kind == "int4" else 0.01) * shards * report.weight_bytes
    )
    heads = backbone.hidden_dim * backbone.num_key_value_heads // backbone.num_query_heads
    assert report.cache_bytes == count * 2 * 8 * heads * 4 // shards
    assert "Each further token moves" in str(report) and not report.optimizer_bytes


@pytest.mark.slow(but=["GPT2"])
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma"])
def test_prefill_holds_no_scores(name):
    options = {"max_sequence_length": 1024} if name == "GPT2" else {}
    x, settings = batch(4, 1024)[0], {"distribution": fsdp(), "step": "generate", "verbose": False}
    report = kd.dry_run(lambda: causal_lm(name, 2, **options), x, **settings)
    assert report.temporary_bytes < 1024 * 1024 * 4  # That is one head's.


def test_search_ranks_by_the_time_of_a_token():
    devices = kd.list_devices()[:2]
    options = {"devices": devices, "step": "generate", "verbose": False, "memory_limit": "55MiB"}
    found = kd.search(lambda: wide("plain"), batch(2)[0], **options)
    assert found[0].report.step == "generate" and "Estimated token" in str(found)
    assert {each.arrangement.sizes.data for each in found if each.fits} <= {1}


@pytest.mark.parametrize("step", ["test", "predict"])
def test_dry_run_and_search_of_other_steps(step):
    def build():
        model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
        model.compile("adam", "mse")
        return model

    x, options = normal(8, 64), {"step": step, "verbose": False}
    report = kd.search(build, x, x, devices=kd.list_devices()[:2], **options)[0].report
    assert report.model_flops == 2 * 8 * 64 * 64 and not report.optimizer_bytes
    with pytest.raises(ValueError, match="needs a compiled language model"):
        kd.dry_run(build, x, distribution=fsdp(), step="generate")
    with pytest.raises(ValueError, match="step must be one of"):
        kd.dry_run(build, x, distribution=fsdp(), step="fit")
