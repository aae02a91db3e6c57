"""Whenever a signal or an error ends `fit`, the model holds the state of a whole step."""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time

import keras
import pytest

from integration_tests.parity import (
    MLP_RULES,
    assert_close,
    assert_shards,
    fsdp,
    mlp,
    on_host,
    rows,
    twins,
    with_rules,
)
from integration_tests.variants import commit_seed, slow

X, Y = rows(8)
STEPS = 3


class Run:
    """Every step has the same batch, so the step's number says what the state must be."""

    def __init__(self, distribution, folder, **options):
        def build():
            layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)
            return mlp(keras.optimizers.Adam(epsilon=1e-3), *layers, **options)

        self.reference, self.model = twins(build, distribution)
        self.reference.optimizer.build(self.reference.trainable_variables)
        self.loaded, self.path = build(), folder / "saved.weights.h5"
        self.loaded.optimizer.build(self.loaded.trainable_variables)

    def fit(self, batches=None, **options):
        batches = batches or itertools.repeat((X, Y))
        options |= {"steps_per_epoch": STEPS, "shuffle": False, "verbose": 0}
        self.model.fit((batch for batch in batches), **options)

    def step(self):
        return int(on_host(self.model.optimizer.iterations))

    def check(self):
        for _ in range(self.step() - int(on_host(self.reference.optimizer.iterations))):
            self.reference.train_on_batch(X, Y)
        assert_close(self.model.get_weights(), self.reference.get_weights(), 1e-4)
        if self.model.optimizer.built:
            assert_close(self.model.optimizer.variables, self.reference.optimizer.variables, 1e-4)
            assert_shards(self.model)

    def check_save_and_resume(self):
        self.check()
        self.model.save_weights(self.path)
        self.loaded.load_weights(self.path)
        assert_close(self.loaded.get_weights(), self.model.get_weights(), 0)
        before = self.step()
        self.fit()
        assert self.step() == before + STEPS
        self.check()


@pytest.fixture(params=[6, pytest.param(200, marks=slow)])
def moments(request):
    """Fractions of a call's length, spread over all of it."""
    count, draw = request.param, random.Random(commit_seed())
    return [(index + draw.random()) / count for index in range(count)]


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A job that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _earlier_objects_frozen():
    """On TensorFlow an interrupted call collects garbage, which takes seconds after many tests."""
    gc.freeze()
    yield
    gc.unfreeze()


def causes_of(error):
    return [error, *causes_of(error.__context__)] if error else []


def signalling_at_call(number, function):
    """Runs `function`, with a SIGINT at its nth Python call. Returns the number of calls."""
    calls = itertools.count()

    def profile(frame, event, _):
        if event == "call" and next(calls) == number:
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            function()
        except Exception as error:  # What Python's locks and TensorFlow make of a Ctrl-C in them.
            if not any(isinstance(each, KeyboardInterrupt) for each in causes_of(error)):
                raise
        finally:
            sys.setprofile(None)
    return next(calls)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_any_function(moments, tmp_path):
    run = Run(fsdp(), tmp_path)
    run.fit()
    calls, steps_made = signalling_at_call(None, run.fit), set()
    for moment in moments:
        before = run.step()
        signalling_at_call(int(moment * calls), run.fit)
        steps_made.add(run.step() - before)
        run.check()
    assert len(steps_made) > 1
    run.check_save_and_resume()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_time(moments, tmp_path):
    run = Run(with_rules(MLP_RULES), tmp_path)
    run.fit()
    start = time.monotonic()
    run.fit(epochs=3)
    seconds = time.monotonic() - start
    for moment in moments:
        timer = threading.Timer(moment * seconds, os.kill, (os.getpid(), signal.SIGINT))
        with contextlib.suppress(KeyboardInterrupt):
            timer.start()
            run.fit(epochs=3)
            timer.join()
            time.sleep(0.05)
        timer.join()
        run.check()
    run.check_save_and_resume()


class Fault(Exception):
    pass


def test_errors_in_callbacks_and_data(tmp_path):
    run = Run(fsdp(), tmp_path)

    def fail(*_, **__):
        raise Fault

    events = "train_begin epoch_begin train_batch_begin train_batch_end epoch_end train_end"
    for event in events.split():
        with pytest.raises(Fault):
            run.fit(callbacks=[keras.callbacks.LambdaCallback(**{f"on_{event}": fail})])
        run.check()
    for good in range(STEPS):
        with pytest.raises(Exception, match=r"Fault|^$"):
            run.fit(itertools.chain([(X, Y)] * good, map(fail, [None])))
        run.check()
        with pytest.raises(Exception, match=r"(?i)shape|dimension|size"):
            run.fit(iter([(X, Y)] * good + [(X[:, :5], Y)] * STEPS))
        run.check()
    run.check_save_and_resume()


@pytest.mark.versions
@pytest.mark.backend("tensorflow")
@pytest.mark.slow(but=["32"])
@pytest.mark.parametrize("attempts", [32, 256])
def test_step_that_fails_for_one_row_changes_nothing(attempts):
    import tensorflow as tf

    def loss(y, predicted):
        tf.debugging.assert_less(y, 100.0)
        return keras.ops.mean((y - predicted) ** 2, -1)

    _, model = twins(mlp, with_rules(MLP_RULES))
    model.compile("adam", loss)
    model.train_on_batch(X, Y)
    before = list(map(on_host, model.weights + model.optimizer.variables))
    for attempt in range(attempts):  # It is a race between the devices.
        bad = Y.copy()
        bad[attempt % len(Y)] = 1000
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.train_on_batch(X, bad)
    assert_close(model.weights + model.optimizer.variables, before, 0)
    assert_shards(model)
