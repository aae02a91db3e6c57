"""Quantizing in shards and while loading, against stock Keras on one device."""

import contextlib
import re
import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    assert_shards,
    fsdp,
    fsdp_2d,
    integers,
    normal,
    twins,
)
from integration_tests.programs import shapes_in_step
from keras_dist.adapters.quantization import values

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
X = integers(33, 4, 3)


@pytest.fixture(autouse=True)
def _several_slices(monkeypatch):
    monkeypatch.setattr(values, "_SLICE_ELEMENTS", 2**11)


def every_kind(dtype=None):
    keras.config.set_dtype_policy(dtype or "float32")
    table = layers.ReversibleEmbedding(33, 131, tie_weights=False)
    x = table(tokens := keras.Input((3,), dtype="int32")) + layers.Embedding(33, 131)(tokens)
    x = layers.EinsumDense("abc,cde->abde", (3, 4, 9), bias_axes="de")(x)
    x = layers.EinsumDense("abde,def->abf", (3, 40))(x)
    x = layers.Reshape((3, 24))(layers.EinsumDense("abf,nfh->abnh", (3, 4, 6))(x))
    return keras.Model(tokens, table(layers.Dense(131)(x), reverse=True))


def assert_same_model(model, expected):
    def described(own):
        return [(w.name, w.dtype, w.trainable) for w in own.weights], [
            (layer.quantization_mode, layer.compute_dtype) for layer in own.layers
        ]

    assert described(model) == described(expected)
    assert_close(model.get_weights(), expected.get_weights(), 0)


@pytest.mark.versions(only=["int4-None"])
@pytest.mark.slow(but=["int4-None"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_every_way_gives_what_keras_gives(mode, dtype, tmp_path):
    expected, sharded = twins(lambda: every_kind(dtype), fsdp())
    expected.save_weights(path := tmp_path / "float.weights.h5")
    expected.compile("adam", "mse")
    expected.save(whole := tmp_path / "float.keras")
    expected.quantize(mode)
    sharded.quantize(mode)
    with fsdp_2d().scope(), kd.quantize_on_load(mode):
        (loaded := every_kind(dtype)).load_weights(path)
    with kd.quantize_on_load(mode):
        alone = keras.saving.load_model(whole)
    for model in (sharded, loaded, alone):
        assert_same_model(model, expected)
    assert_shards(loaded)
    assert all(slot.ndim < 2 or slot.shape == (4, 9) for slot in alone.optimizer.variables)
    assert_close(loaded.predict_on_batch(X), expected.predict_on_batch(X), 0.05 if dtype else 1e-3)


def quantized_columns(model, mode, monkeypatch):
    """Quantizes the model, and returns the shapes of the floats that reach this host."""

    def recording(self, matrix, original=values.Columns.quantize):
        shapes.append(matrix.shape)
        return original(self, matrix)

    shapes = []
    monkeypatch.setattr(values.Columns, "quantize", recording)
    model.quantize(mode)
    return shapes


@pytest.mark.slow(but=["int8"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantize_goes_shard_by_shard(mode, monkeypatch, request):
    def build():
        stack = [layers.Embedding(1001, 256), layers.Dense(512), layers.Dense(256)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack])

    expected, model = twins(build, fsdp_2d())
    expected.quantize(mode)
    programs = request.getfixturevalue("compiled") if ON_JAX else {}
    shapes = quantized_columns(model, mode, monkeypatch)
    assert shapes == 4 * [(256, 252)] + 4 * [(256, 128)] + 4 * [(512, 64)]
    for program in (x for found in programs.values() for x in found):
        assert not re.search(r"\[(100\d,256|256,100\d|256,512|512,256)\]", text_of(program))
    assert_same_model(model, expected)
    assert_shards(model)


def text_of(executable):
    """Without the header, which has the whole program's shapes."""
    return executable.hlo_modules()[0].to_string().partition("\n")[2]


def test_model_that_is_only_built_is_initialized_and_quantized():
    keras.utils.set_random_seed(0)
    (expected := every_kind()).quantize("int8")
    keras.utils.set_random_seed(0)
    with kd.quantize_on_load("int8"):
        model = every_kind()
    assert_same_model(model, expected)
    with kd.quantize_on_load("int8"):
        dense = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
        with pytest.raises(ValueError, match="Orbax"):
            dense.get_state_tree()
        dense.set_weights([np.eye(2), np.ones(2)])
    assert_close(dense(np.eye(2)), np.eye(2) + 1, 1e-2)
    with pytest.warns(UserWarning, match="No layer was built"), kd.quantize_on_load("int8"):
        keras.Sequential([layers.Dense(2)])
    with pytest.raises(ValueError, match="mode must be"):
        kd.quantize_on_load("float8")


def test_floats_never_exist_together_and_a_second_load_is_refused(tmp_path):
    def build():
        return keras.Sequential([keras.Input((512,)), *(layers.Dense(512) for _ in range(8))])

    build().save_weights(path := tmp_path / "float.weights.h5")
    with pytest.MonkeyPatch.context() as patch, kd.quantize_on_load("int8"):
        patch.setattr(values, "_SLICE_ELEMENTS", 2**15)
        model = build()
        assert all(layer.kernel._value is None for layer in model.layers)
        tracemalloc.start()
        model.load_weights(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with pytest.raises(ValueError, match="quantized by now"):
            model.layers[0].kernel.assign(normal(512, 512))
    assert peak < 8 * 512 * 512 + 2 * 4 * 512 * 512


def tuned(mode, width=256):
    with kd.quantize_on_load(mode) if mode else contextlib.nullcontext():
        stack = [layers.Embedding(200, width), layers.Dense(width, "tanh"), layers.Dense(width)]
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    for layer in stack:
        layer.enable_lora(2)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


@pytest.mark.slow(but=["int4"])
@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_qlora_trains_alike_and_resumes_on_another_mesh(mode, tmp_path):
    (reference, model), y = twins(lambda: tuned(mode), fsdp()), normal(4, 3, 256)
    assert_fits_alike(reference, model, X, y, tolerance=2e-3 if mode == "int8" else 1e-4)
    assert mode or (200, 256) not in shapes_in_step(model, (X, y)) - {
        w.shape for w in model.weights
    }
    backup = [keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)]
    model.fit(X, y, verbose=0, callbacks=backup)
    with fsdp_2d().scope():
        (other := tuned(mode)).fit(X, y, verbose=0, callbacks=backup)
    assert_close(other.get_weights(), model.get_weights(), 0)


@pytest.mark.slow(but=["int4"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_weights_travel_quantized_and_a_dry_run_computes_none(mode, monkeypatch):
    monkeypatch.delattr(values.Columns, "quantize")

    def build():
        model = keras.Sequential([keras.Input((1024,)), layers.Dense(1024)])
        model.quantize(mode)
        model.layers[0].enable_lora(1)
        model.compile("sgd", "mse")
        return model

    x = np.zeros((8192, 1024), "float32")
    report = kd.dry_run(build, x, x, distribution=fsdp(), verbose=False)
    assert 0 < sum(each.bytes for each in report.collectives) < 1.1 * 4 * report.weight_bytes


@pytest.mark.keras_hub
@pytest.mark.slow(but=["int8"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_presets(mode, tmp_path):
    from keras_hub.models import Backbone, CausalLM, Llama3Backbone, Llama3CausalLM

    Llama3CausalLM(Llama3Backbone(64, 1, 2, 16, 32, 2), None).export_to_transformers(
        str(tmp_path / "hf")
    )
    (expected := Backbone.from_preset(str(tmp_path / "hf"), dtype="float32")).quantize(mode)
    with fsdp().scope(), kd.quantize_on_load(mode):
        model = Backbone.from_preset(str(tmp_path / "hf"), dtype="float32")
    model.save_to_preset(str(tmp_path / "quantized"))
    with fsdp_2d().scope():
        again = Backbone.from_preset(str(tmp_path / "quantized"))
        Llama3CausalLM(again, None).save_to_preset(str(tmp_path / "task"))
        task = CausalLM.from_preset(str(tmp_path / "task"))
    for own in (model, again, task.backbone):
        assert_same_model(own, expected)
