"""The kernels, collectives and times in steps for H100s. Nothing runs."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import packed_test
from integration_tests.compile_only import lowered_steps, shaped, wide
from integration_tests.kernel_cases import LAYERS, attending
from integration_tests.language_models import batch, causal_lm
from keras_dist.adapters.attention import paths_in
from keras_dist.backends.jax import compiler


def sharded(topology="h100-8", axis="tensor", size=1, **options):
    mesh = kd.DeviceMesh((-1, size), ("fsdp", axis), kd.gpu_devices(topology))
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", **{f"{axis}_axis": axis}, **options
    )


def dry_run(build, x, y, distribution=None):
    return kd.dry_run(build, x, y, distribution=distribution or sharded(), verbose=False)


def cudnn_calls(text):
    """How many there are of each pass and mask type."""
    pattern = r'custom_call @"?__cudnn\$fmha\w*?(Backward)?"?\(.*?mask_type\W+(?:22\W+22)?([A-Z_]+)'
    return Counter(re.findall(pattern, text))


@pytest.mark.slow(but=["context"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_llama_has_one_causal_call_for_an_ordinary_batch_and_three_sites_in_all(axis):
    keras.config.set_dtype_policy("mixed_bfloat16")
    distribution = sharded("h100-4", axis, 2)
    report = dry_run(lambda: causal_lm("Llama", 1, 256), *batch(2, 2048), distribution)
    sites = {"PADDING_CAUSAL": 2, "NO_MASK": 1}  # Padding behind, in front, and with holes.
    expected = {(way, kind): count for way in ("", "Backward") for kind, count in sites.items()}
    assert cudnn_calls(report.lowered.as_text()) == expected
    assert list(report.attention.values()) == ["cuDNN, causal, with the lengths of padded rows"]
    assert "cuDNN, causal" in str(report) and report.to_dict()["attention"] == report.attention


@pytest.mark.keras_hub
def test_long_sequence_stores_no_mask_and_spends_its_time_in_the_kernel():
    keras.config.set_dtype_policy("mixed_bfloat16")
    length, distribution = 2**17, sharded("h100-4", "context", 4)
    report = dry_run(lambda: causal_lm("Llama", 1, 512), *batch(1, length), distribution)
    assert report.peak_bytes < length**2 / 4 and report.mfu > 0.3


@pytest.mark.keras_hub
def test_soft_cap_takes_tokamax_with_each_layers_window():
    keras.config.set_dtype_policy("mixed_bfloat16")
    options = {"attention_logit_soft_cap": 50, "use_sliding_window_attention": True}
    x, y = batch(8, 1024)

    def fit(model):
        try:
            model.fit(x, y, verbose=0)
        finally:
            kinds.extend(path.partition(", with")[0] for path in paths_in(model).values())

    kinds, options = [], options | {"sliding_window_size": 256}
    (step,) = lowered_steps(lambda: causal_lm("Gemma", 2, 512, **options), sharded(remat=None), fit)
    assert kinds == ["tokamax, causal in a window of 256", "tokamax, causal"]
    assert "mosaic_gpu" in step.as_text() and not cudnn_calls(step.as_text())


@pytest.mark.slow(but=["1025-1025-80-"])
@pytest.mark.versions
@pytest.mark.parametrize(
    ("rows", "columns", "width", "dense"), [(1025, 1025, 80, ""), (40, 17, 128, "mask bias")]
)
def test_tokamax_lowers_at_any_length(rows, columns, width, dense):
    def gradients(query, key, lengths, mask, bias):
        def attend(query, key):
            sees = mask if dense else jnp.arange(columns) < lengths
            return keras.ops.dot_product_attention(
                query, key, key, bias if dense else None, sees, attn_logits_soft_cap=5.0
            ).sum()

        return jax.grad(attend, (0, 1))(query, key)

    distribution = sharded("h100-2")
    whole = kd.TensorLayout((), distribution.device_mesh).backend_layout
    shapes = [((2, size, 2, width), "bfloat16") for size in (rows, columns)]
    shapes += [((2, 1, 1, 1), "int32"), *(((2, 1, rows, columns), x) for x in ("bool", "float32"))]
    with distribution.scope():
        step = jax.jit(gradients).lower(*(jax.ShapeDtypeStruct(*x, sharding=whole) for x in shapes))
    assert "mosaic_gpu" in step.as_text()


@pytest.mark.slow(but=["GPT2"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_packed_model_gives_a_kernel_its_documents(family):
    def model():
        own = kd.packed(packed_test.causal_lm(family, **sizes))
        own.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        built.append(own)
        return own

    keras.config.set_dtype_policy("mixed_bfloat16")
    sizes = {"hidden_dim": 256, "max_sequence_length": 1024, "dropout": 0}
    built, (x, y, _) = [], kd.pack([np.arange(1, 61).repeat(5)] * 24, 1024)
    lowered_steps(model, sharded(remat=None), lambda own: own.train_on_batch(x, y))
    (path,) = set(paths_in(built[0]).values())
    assert path.startswith("tokamax, causal, with packed documents")


@pytest.mark.slow(but=["packed"])
@pytest.mark.versions
@pytest.mark.parametrize("name", LAYERS)
def test_keras_layer_lowers_to_at_most_three_calls(name):
    x = [np.zeros((8, 1024, 32), "float32"), np.ones((8, 1024), "int32")]
    (step,) = lowered_steps(
        lambda: attending(LAYERS[name], "mixed_bfloat16", 1024),
        sharded(remat=None),
        lambda model: model.train_on_batch(x, np.zeros((8, 1024, 4), "float32")),
    )
    calls = cudnn_calls(step.as_text())
    assert calls["", "PADDING_CAUSAL"] == calls["Backward", "PADDING_CAUSAL"]
    assert "mosaic_gpu" in step.as_text() if name == "packed" else calls["", "PADDING_CAUSAL"]
    assert calls.total() <= 2 * 3


@pytest.mark.slow(but=["h100-2-True"])
@pytest.mark.versions
@pytest.mark.parametrize(("topology", "has_kernel"), [("h100-2", True), ("a100-2", False)])
def test_experts_take_a_grouped_matmul_from_hopper_on(topology, has_kernel):
    def build():
        experts = kd.layers.MixtureOfExperts(8, 2, 128, dtype="mixed_bfloat16")
        model = keras.Sequential([keras.Input((256, 128)), experts])
        model.compile("sgd", "mse")
        return model

    x = shaped(8, 256, 128)
    report = dry_run(build, x, x, sharded(topology, "expert", 2))
    assert ("mosaic_gpu" in report.lowered.as_text()) == has_kernel
    assert report.model_flops == pytest.approx(8 * 2 * (8 * 256 * 2) * 128**2, rel=0.15)


@pytest.mark.slow(only=["l4-2-5"])
@pytest.mark.parametrize(("topology", "count"), [("h100-2", 5), ("l4-2", 5), ("a100-2", 0)])
def test_float8_model_gets_float8_matmuls_where_they_exist(topology, count):
    def build():
        model = wide(512, "mixed_bfloat16")
        model.quantize("float8")
        model.compile("sgd", "mse")
        return model

    x = shaped(1024, 512)
    text = dry_run(build, x, x, sharded(topology)).compiled.as_text()
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == count


def test_test_and_predict_steps_get_the_compilers_options():
    x = np.zeros((8, 256), "float32")
    steps = lowered_steps(
        wide, sharded(), lambda m: m.evaluate(x, x, verbose=0), lambda m: m.predict(x, verbose=0)
    )
    options = [dict(step._lowering._compiler_options_kvs) for step in steps]
    assert [own["xla_gpu_enable_latency_hiding_scheduler"] for own in options] == [True, True]


@pytest.mark.keras_hub
def test_generate_gets_the_compilers_options(monkeypatch):
    monkeypatch.setattr(compiler, "step_options", lambda *_: {"xla_made_up": True})
    with kd.DataParallel().scope():
        model = causal_lm("Llama", 1)
    with pytest.raises(RuntimeError, match="xla_made_up"):
        model.generate(batch(8)[0], stop_token_ids=None)


@pytest.mark.slow(but=["1"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("prompts", [1, 8])
def test_generate_holds_no_gathered_weights_scores_or_logits(prompts):
    keras.config.set_dtype_policy("bfloat16")
    length, words, options = 2048, 2**16, {"distribution": sharded("h100-2"), "verbose": False}
    x = batch(prompts, length)[0]
    report = kd.dry_run(lambda: causal_lm("Llama", 1, 512, words), x, step="generate", **options)
    assert report.temporary_bytes < min(2 * report.weight_bytes, prompts * length * words)
    assert report.token_bytes < 0.02 * 2 * report.weight_bytes and report.token_seconds > 0
    assert all("cuDNN" in path for path in report.attention.values()) and report.attention


def many_words(words):
    model = keras.Sequential([keras.Input((1024,), dtype="int32")])
    model.add(keras.layers.Embedding(words, 256, dtype="mixed_bfloat16"))
    model.add(keras.layers.Dense(words, dtype="mixed_bfloat16"))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_loss_is_fused_only_for_memory_and_then_has_no_collective_for_each_tile():
    x = shaped(64, 1024, dtype="int32")
    plain = dry_run(lambda: many_words(65536), x, x)
    fused = dry_run(lambda: many_words(65536), x, x, sharded(memory_limit=plain.peak_bytes // 2))
    assert plain.loss.startswith("plain") and fused.loss.startswith("fused") and fused.fits
    counts = [sum(each.count for each in report.collectives) for report in (plain, fused)]
    assert counts[1] <= counts[0] + 2


@pytest.mark.versions
def test_search_ranks_its_finalists_by_the_schedule():
    x = shaped(2**16, 1024)
    ways = kd.search(lambda: wide(1024), x, x, devices=kd.gpu_devices("h100-4"), verbose=False)
    finalists = [way for way in ways if way.report]
    seconds = [way.report.step_seconds for way in finalists]
    assert [way.step_seconds for way in finalists] == seconds == sorted(seconds)
    assert len(finalists) == 3 and finalists[0] is ways[0]
    assert "fsdp=4" in [way.mesh for way in finalists]


def test_estimate_shows_the_wait_that_a_small_batch_cannot_hide():
    def report_for(rows):
        x = shaped(rows, 4096)
        return dry_run(lambda: wide(4096, "mixed_bfloat16"), x, x)

    small, large = report_for(64), report_for(2**19)
    moved = sum(each.bytes for each in small.collectives) * 7 / 8
    assert small.step_seconds > small.exposed_seconds > moved / 450e9 / 2  # NVLink's rate each way.
    assert small.mfu < 0.05 and 0.3 < large.mfu < 0.9
    assert large.exposed_seconds / large.step_seconds < 0.1
