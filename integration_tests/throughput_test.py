"""The Throughput callback."""

import time

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import assert_fits_alike, fsdp, mlp, normal, rows, twins


@pytest.mark.versions
def test_logs_follow_from_the_clock_and_the_models_flops():
    reference, model = twins(lambda: mlp(steps_per_execution=2), fsdp())
    assert_fits_alike(reference, model, *rows(16), batch_size=8)
    start = time.perf_counter()
    callback = kd.callbacks.Throughput(peak_flops=1e6)
    history = model.fit(*rows(32), 8, 2, shuffle=False, verbose=0, callbacks=[callback]).history
    assert history["examples_per_second"][1] > 32 / (time.perf_counter() - start)
    per_example = 2 * (2 * 8 * 16 + 3 * 16 * 4)  # The input needs no gradient.
    for rate, mfu in zip(history["examples_per_second"], history["mfu"], strict=True):
        assert mfu == pytest.approx(rate * per_example / (4 * 1e6))
    expected = reference.fit(*rows(32), 8, 2, shuffle=False, verbose=0).history["loss"]
    assert history["loss"] == pytest.approx(expected, rel=1e-5)


def test_convolutions_and_loops_count_without_a_distribution():
    stack = [keras.layers.Conv1D(4, 3), keras.layers.SimpleRNN(5)]
    model = keras.Sequential([keras.Input((9, 2)), *stack])
    model.compile("sgd", "mse")
    callbacks = [kd.callbacks.Throughput(1.0)]
    logs = model.fit(normal(4, 9, 2), normal(4, 5), verbose=0, callbacks=callbacks).history
    expected = 2 * 7 * (2 * 3 * 2 * 4 + 3 * (4 * 5 + 5 * 5))
    assert logs["mfu"][0] / logs["examples_per_second"][0] == pytest.approx(expected, rel=0.15)


def test_step_that_cannot_be_traced_gives_a_warning_and_no_mfu():
    class Peeking(keras.layers.Layer):
        def call(self, x, training=False):
            return x * np.asarray(x).max() if training else x

    model = keras.Sequential([keras.Input((8,)), Peeking(), keras.layers.Dense(4)])
    model.compile("sgd", "mse", run_eagerly=True)
    callbacks = [kd.callbacks.Throughput(1e9)]
    with pytest.warns(UserWarning, match="cannot trace the step"):
        logs = model.fit(*rows(4), verbose=0, callbacks=callbacks).history
    assert set(logs) == {"loss", "examples_per_second"}


def test_batches_of_many_shapes_are_all_counted():
    batches, callbacks = (rows(count) for count in range(2, 9)), [kd.callbacks.Throughput(1.0)]
    logs = mlp().fit(batches, steps_per_epoch=7, shuffle=False, callbacks=callbacks).history
    per_example = 2 * (2 * 8 * 16 + 3 * 16 * 4)
    assert logs["mfu"][0] / logs["examples_per_second"][0] == pytest.approx(per_example)


def test_unknown_chip_gives_a_warning_and_no_mfu():
    with pytest.warns(UserWarning, match="peak_flops"):
        logs = mlp().fit(*rows(8), verbose=0, callbacks=[kd.callbacks.Throughput()]).history
    assert set(logs) == {"loss", "examples_per_second"}
    with pytest.raises(ValueError, match="positive"):
        kd.callbacks.Throughput(0)
