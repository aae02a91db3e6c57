"""Adapters through backups and Keras's files."""

import contextlib

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    assert_shards,
    fsdp,
    fsdp_2d,
    integers,
    mlp,
    rows,
    twins,
)

X, Y = rows(8)


def adapted(optimizer="sgd", quantized=False):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    with fsdp().scope():
        model = mlp()
        if quantized:
            model.layers[0].quantize("int8")
        model.layers[0].enable_lora(4)
        model.layers[1].trainable = False
        model.compile(keras.optimizers.get(optimizer), "mse")
    return model


@pytest.mark.slow(but=["sgd-False"], on="tensorflow")
@pytest.mark.versions(but=["sgd-False"])
@pytest.mark.filterwarnings("error:Both LoRA factors")
@pytest.mark.parametrize(("optimizer", "quantized"), [("sgd", False), ("adamw", True)])
def test_resumed_run_has_the_losses_and_adapter_of_a_whole_one(optimizer, quantized, tmp_path):
    def train(folder, stop=None):
        def interrupt(epoch, logs):
            if epoch == stop:
                raise InterruptedError

        model = adapted(optimizer, quantized)
        callbacks = [
            keras.callbacks.BackupAndRestore(str(tmp_path / folder)),
            keras.callbacks.LambdaCallback(on_epoch_begin=interrupt),
        ]
        with contextlib.suppress(InterruptedError):
            model.fit(X, Y, epochs=5, shuffle=False, verbose=0, callbacks=callbacks)
        return model

    whole = train("whole")
    train("backup", stop=2)
    resumed = train("backup")
    losses = whole.history.history["loss"]
    assert losses[-1] < losses[2]
    assert_close(resumed.history.history["loss"], losses[2:], 1e-6)
    assert_close(resumed.weights, whole.weights, 1e-6)
    assert_close(resumed.optimizer.variables, whole.optimizer.variables, 1e-6)
    assert_shards(resumed)


@pytest.mark.filterwarnings("error:Both LoRA factors")
@pytest.mark.parametrize("name", ["merged.weights.h5", "merged.keras"])
def test_model_learns_on_from_a_merged_file(name, tmp_path):
    model, path = adapted(), tmp_path / name
    model.train_on_batch(X, Y)
    expected, loss = model.predict_on_batch(X), model.evaluate(X, Y, verbose=0)
    if name.endswith(".keras"):
        model.save(path)
        with fsdp().scope():
            model = keras.saving.load_model(path)
    else:
        model.save_weights(path)
        model.load_weights(path)
    assert_close(model.predict_on_batch(X), expected)
    model.fit(X, Y, epochs=3, verbose=0)
    assert model.evaluate(X, Y, verbose=0) < loss
    assert all(w.numpy().any() for w in model.trainable_weights if "lora" in w.name)


def test_adapter_that_keras_zeroed_outside_a_distribution_is_reported(tmp_path):
    adapted().save(tmp_path / "merged.keras")
    model = kd.distribute(keras.saving.load_model(tmp_path / "merged.keras"), fsdp())
    with pytest.warns(UserWarning, match=r"Both LoRA factors are zero.*d1/lora_kernel_a"):
        model.train_on_batch(X, Y)


def three_projections(width=8):
    layers = [
        keras.layers.Dense(width, "tanh"),
        keras.layers.EinsumDense("ab,bcd->adc", (width // 2, 2), "relu", bias_axes="c"),
        keras.layers.EinsumDense("adc,cde->ae", 4),
    ]
    model = keras.Sequential([keras.Input((width,)), *layers])
    for layer in layers:
        layer.enable_lora(2, lora_alpha=3, b_initializer="normal")
    model.compile("adam", "mse")
    return model


def test_factors_get_one_devices_gradients():
    assert_fits_alike(*twins(three_projections, fsdp_2d()), *rows(16), batch_size=8)


@pytest.mark.backend("jax")
def test_frozen_kernel_has_no_gradient():
    x, y = np.ones((64, 512), "float32"), np.ones((64, 4), "float32")
    report = kd.dry_run(lambda: three_projections(512), x, y, distribution=fsdp())
    forward = 2 * 64 * 2 * 512 * 512
    # The second layer passes a gradient back to the first. Those of the kernels would add two more.
    assert 1.5 * forward < report.model_flops < 1.7 * forward
    reduced = sum(each.bytes for each in report.collectives if "reduce" in each.kind)
    assert reduced < 4 * 512 * 512


def tied_table():
    tokens = keras.Input((6,), dtype="int32")
    table = keras.layers.ReversibleEmbedding(40, 12, logit_soft_cap=0.5)
    model = keras.Model(tokens, table(keras.layers.Dense(12)(table(tokens)), reverse=True))
    table.enable_lora(2, lora_alpha=3, b_initializer="normal")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_factors_of_a_table_get_one_devices_gradients():
    reference, model = twins(tied_table, fsdp())
    x, y = integers(40, 8, 6), integers(40, 8, 6, seed=1)
    assert_fits_alike(reference, model, x, y, epochs=2)
    # Merging the factors once, both passes of the head, and the narrow products.
    table, narrow = 2 * 40 * 12, 2 * x.size * 2 * (40 + 12)
    dense = 3 * 2 * x.size * 12 * 12
    assert model.train_function.flops((x, y)) < table * (2 + 2 * x.size) + dense + 4 * narrow
