"""What only a GPU can show. `make test-gpu` runs these on one or more, with nothing emulated.

Any other run takes one case of each on CPUs, with emulated kernels, so that they stay in order.
"""

import math
import re

import jax
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import emulated_gpu, families_test
from integration_tests.compile_only import wide
from integration_tests.experts_test import Dense
from integration_tests.kernel_cases import (
    CASES,
    LAYERS,
    assert_near,
    assert_same_gradients,
    check_case,
    check_layer,
    in_half_precision,
    long_case,
)
from integration_tests.language_models import batch, causal_lm, compiled
from integration_tests.parity import assert_fits_alike, integers, mesh_of, normal, twins
from keras_dist.backends import backend
from keras_dist.backends.jax.kernels import grouped_matmul
from keras_dist.backends.jax.kernels.attention import mosaic
from keras_dist.backends.jax.kernels.ragged_dot import RaggedDot
from keras_dist.compat import IS_KERAS_3_15

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _kernels(request, monkeypatch):
    # The reference takes the plain formula. Keras's call of cuDNN has gradients that are far too
    # large where a query sees no key.
    module = "keras.src.backend.jax.nn" if IS_KERAS_3_15 else "keras.src.backend.jax.ops.nn"
    monkeypatch.setattr(f"{module}._can_use_flash_attention", lambda *_, **__: False)
    if not request.config.option.gpu:
        emulated_gpu.emulate(monkeypatch, "cudnn", "tokamax")
        emulated_gpu.without_trials(monkeypatch)


def sharded(axis="tensor", **options):
    """Over up to four devices. That axis takes two, if there are two."""
    count = math.gcd(jax.device_count(), 4)
    size = min(count, 2)
    mesh = mesh_of(fsdp=count // size, **{axis: size})
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", **{f"{axis}_axis": axis}, **options
    )


def is_by_kernel(path):
    """Before Ampere there is none."""
    has_none = getattr(jax.devices()[0], "compute_capability", "") in ("7.0", "7.5")
    return has_none or bool(re.match("cuDNN|tokamax", path))


def test_every_kernel_passes_its_trial(request):
    trials = backend().kernels.trials_for(sharded().abstract_mesh)[0]
    chosen = trials if request.config.option.gpu else trials[:1]
    assert {str(trial): fault for trial in chosen if (fault := trial.fault())} == {}


@pytest.mark.slow(but=["window-context"])
@pytest.mark.parametrize("axis", ["tensor", "context"])
@pytest.mark.parametrize("name", CASES)
def test_attention_equals_the_formula(name, axis, monkeypatch):
    path = check_case(CASES[name], sharded(axis), monkeypatch)
    assert is_by_kernel(path) or "takes no soft cap and tokamax" in path


LONG = {
    "cuDNN": ("padded", 128, {}),
    "documents": ("packed", 128, {}),
    "capped": ("padded window", 256, {"cap": 5.0}),
}


@pytest.mark.slow(but=["cuDNN"])
@pytest.mark.parametrize("name", [*LONG, "chunks"])
def test_attention_that_fills_the_gpu_equals_the_formula(name, request, monkeypatch):
    """A race in a kernel shows only when its blocks compete."""
    mask, width, options = LONG.get(name, LONG["documents"])
    length, heads = (2200, (8, 4)) if request.config.option.gpu else (48, (2, 2))
    if name == "chunks":
        monkeypatch.setattr(mosaic, "CHUNK", 512)
        monkeypatch.setattr(mosaic, "FILLING_KEYS", 0)
        length += 2
    case = long_case(mask, length, heads=heads, widths=(width, width), options=options)
    path = check_case(case, sharded(), monkeypatch)
    assert is_by_kernel(path) or "takes no soft cap and tokamax" in path


def test_grouped_matmul_that_fills_the_gpu_equals_numpy(request):
    device = jax.devices()[0]
    kernel = grouped_matmul.kernel_for(device, "bfloat16") or RaggedDot(device, "xla")

    @jax.jit
    def run(sizes, rows, matrices, upstream):
        result, pull_back = jax.vjp(lambda *own: kernel(*own, sizes, 1), rows, matrices)
        return result, *pull_back(upstream)

    for mean in (20, 400, 1500) if request.config.option.gpu else (3,):
        sizes = integers(2 * mean, 17) * (np.arange(17) != 3)
        shapes = (sizes.sum(), 1024), (16, 1024, 640), (sizes.sum(), 640)
        given = [normal(*shape, seed=n).astype("bfloat16") for n, shape in enumerate(shapes)]
        rows, matrices, upstream = (x.astype("float32") for x in given)
        expected = np.zeros_like(upstream), np.zeros_like(rows), np.zeros_like(matrices)
        for group, (end, size) in enumerate(zip(sizes.cumsum(), sizes[:-1], strict=False)):
            own = slice(end - size, end)
            expected[0][own] = rows[own] @ matrices[group]
            expected[1][own] = upstream[own] @ matrices[group].T
            expected[2][group] = rows[own].T @ upstream[own]
        for _ in range(3):
            for found, right in zip(run(sizes, *given), expected, strict=True):
                bound = 2**-7 * np.abs(right).max()
                np.testing.assert_allclose(np.asarray(found, "float32"), right, 0, bound)


@pytest.mark.slow(but=["packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_has_one_devices_gradients(name, request):
    assert is_by_kernel(check_layer(name, sharded(), 256 if request.config.option.gpu else 128))


@pytest.mark.slow(but=["Gemma"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["Llama", "Gemma", "Mistral", "GptOss", "Qwen3Moe", "Bert", "T5"])
def test_family_has_one_devices_gradients(name):
    reference, model = twins(lambda: in_half_precision(name, 128), sharded())
    assert_same_gradients(reference, model, *families_test.batch_for(model, 128), tolerance=0.1)


@pytest.mark.slow(but=["uneven"])
@pytest.mark.parametrize("tilt", [0, 3], ids=["even", "uneven"])
def test_experts_have_the_definitions_gradients(tilt):
    def build():
        experts = next(kinds)(8, 2, 128, dtype="mixed_bfloat16")
        model = keras.Sequential([keras.Input((256, 128)), experts])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return model

    kinds = iter([Dense, kd.layers.MixtureOfExperts])
    x, y = normal(4, 256, 128) + tilt, normal(4, 256, 128, seed=1)
    assert_same_gradients(*twins(build, sharded("expert")), x, y, tolerance=0.1)


def test_float8_model_trains_as_on_one_device():
    def build():
        model = wide(256, "mixed_bfloat16")
        model.quantize("float8")
        model.compile("sgd", "mse")
        return model

    models, x = twins(build, sharded()), normal(256, 256)
    expected, actual = (m.fit(x, x, 256, 3, verbose=0).history["loss"] for m in models)
    assert_near(actual, expected)
    assert actual[-1] < actual[0]


SAVINGS = {
    "fused loss": {"fused_loss": True},
    "remat": {"remat": "full"},
    "microbatches": {"microbatches": 2, "fused_loss": True},
    "slots offloaded": {"offload": "optimizer"},
    "all offloaded": {"offload": "all", "microbatches": 2},
    "int8": {"remat": "full"},
    "int4": {"remat": "full"},
}


@pytest.mark.slow(but=["slots offloaded"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", SAVINGS)
def test_saving_memory_keeps_the_numbers(name):
    def build():
        model = causal_lm("Llama", 3 if SAVINGS[name].get("remat") or "all" in name else 1)
        if name.startswith("int"):
            model.quantize(name, filters=lambda layer: "embedding" not in layer.name)
            model.backbone.enable_lora(2)
        return compiled(model)

    count = math.gcd(jax.device_count(), 4)
    with jax.default_matmul_precision("highest"):
        models = twins(build, sharded(**SAVINGS[name]))
        assert_fits_alike(*models, *batch(16), batch_size=8, tolerance=1e-3, replicated=count == 1)


@pytest.mark.keras_hub
def test_evaluate_predict_and_generate_agree_with_one_device():
    (x, y), results = batch(4, 32), []
    with jax.default_matmul_precision("highest"):
        for model in twins(lambda: causal_lm("Llama", 1), sharded()):
            tokens = model.generate(x, stop_token_ids=None)["token_ids"]
            results.append((tokens, model.evaluate(x, y, verbose=0), model.predict(x, verbose=0)))
    np.testing.assert_array_equal(results[1][0], results[0][0])
    assert_near(results[1][1:], results[0][1:], 1e-4)
