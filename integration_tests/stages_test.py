"""Each stage of a train step can be replaced alone, and a backend needs no graph analysis."""

import functools
import importlib

import keras
import pytest

from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    assert_same_state,
    fsdp,
    mlp,
    rows,
    twins,
)
from keras_dist.backends import backend
from keras_dist.backends.analysis import NoAnalysis
from keras_dist.training import stages, step_function


def with_stages(monkeypatch, **changes):
    own = functools.partial(step_function.Step, stages=stages.Stages(**changes))
    monkeypatch.setattr(step_function, "Step", own)


def with_own_step(model):
    kind = type(model)
    model.__class__ = type("Own", (kind,), {"train_step": lambda *x: kind.train_step(*x)})
    return model


@pytest.mark.versions
@pytest.mark.parametrize("prepare", [lambda x: x, with_own_step], ids=["Keras's step", "own step"])
def test_update_stage_gets_the_gradients(monkeypatch, prepare):
    def halving(gradients):
        return stages.apply_gradients(gradients._replace(values=[x / 2 for x in gradients.values]))

    with_stages(monkeypatch, update=halving)
    reference, model = twins(lambda: prepare(mlp(keras.optimizers.SGD(0.1))), fsdp())
    reference.optimizer.learning_rate = 0.05
    for each in (reference, model):
        each.fit(*rows(16), batch_size=8, shuffle=False, verbose=0)
    assert_close(model.get_weights(), reference.get_weights())


def test_accumulation_stage_decides_what_the_gradient_stage_sees(monkeypatch):
    def first_half(gradients, update, transform):
        step = stages.whole_batch(gradients, update, transform)
        return lambda *x: step(*x[:-1], keras.tree.map_structure(lambda y: y[:8], x[-1][:2]))

    with_stages(monkeypatch, accumulation=first_half)
    (reference, model), (x, y) = twins(mlp, fsdp()), rows(16)
    assert_close(model.train_on_batch(x, y), reference.train_on_batch(x[:8], y[:8]))
    assert_same_state(reference, model)


def test_backend_without_its_optional_parts_trains(monkeypatch):
    module = importlib.import_module(f"keras_dist.backends.{keras.backend.backend()}")
    bare = backend()._replace(tracer=NoAnalysis(), origins=NoAnalysis(), kernels=None)
    monkeypatch.setattr(module, "BACKEND", bare)
    backend.cache_clear()
    try:
        assert_fits_alike(*twins(mlp, fsdp()), *rows(16))
    finally:
        backend.cache_clear()
