"""Offloading against no distribution, and its memory by XLA's GPU compiler."""

import keras
import numpy as np
import psutil
import pytest
from keras import layers, optimizers

import keras_dist as kd
from integration_tests.parity import assert_close, assert_fits_alike, fsdp, mesh_of, normal, twins

on_jax = pytest.mark.backend("jax")
X = normal(8, 5, 7)


def blocks(optimizer, width=7, count=3, **options):
    def block():
        return keras.Sequential([layers.Dense(4 * width - 1, "tanh"), layers.Dense(width)])

    model = keras.Sequential([keras.Input((None, width)), *(block() for _ in range(count))])
    model.compile(optimizer, "mse", **options)
    return model


def memory_kinds(model):
    return {v._value.sharding.memory_kind for v in model.optimizer.variables if v.ndim}


def adam(**options):
    return optimizers.Adam(0.01, epsilon=1e-3, **options)


KINDS = "Adadelta Adafactor Adagrad Adamax AdamW Ftrl Lamb Lion Muon Nadam RMSprop".split()
JOBS = {name: (lambda name=name: blocks(getattr(optimizers, name)()), {}) for name in KINDS} | {
    "clipped average": (lambda: blocks(adam(global_clipnorm=0.1, use_ema=True)), {}),
    "scaled microbatches": (
        lambda: blocks(optimizers.LossScaleOptimizer(adam())),
        {"microbatches": 2},
    ),
    "accumulation": (lambda: blocks(adam(gradient_accumulation_steps=2)), {}),
    "steps": (lambda: blocks(adam(), steps_per_execution=2), {}),
    "eager": (lambda: blocks(adam(), run_eagerly=True), {"offload": "optimizer"}),
    "unrolled": (lambda: blocks(adam()), {"remat": lambda layer: layer.name == "sequential_1"}),
}


@on_jax
@pytest.mark.versions(only=["steps"])
@pytest.mark.slow(but=["clipped average", "scaled microbatches"])
@pytest.mark.parametrize("job", JOBS)
def test_numbers_are_the_same(job):
    build, options = JOBS[job]
    options = options | (
        {"remat": lambda layer: len(layer.weights) == 4} if "remat" in options else {}
    )
    settings = {"offload": "all", **options}
    auto = kd.AutoParallel(mesh_of(a=2, b=2), batch_dim_name="a", **settings)
    reference, model = twins(build, auto if job == "unrolled" else fsdp(**settings))
    assert_fits_alike(
        reference, model, X, X, batch_size=4, epochs=2, tolerance=1e-4, replicated=job == "unrolled"
    )
    assert memory_kinds(model) == {"pinned_host"}


@on_jax
@pytest.mark.slow(but=["weights"])
@pytest.mark.parametrize("kind", ["weights", "orbax"])
def test_slots_are_saved_and_restored_on_the_host(kind, tmp_path):
    path = str(tmp_path / ("own.weights.h5" if kind == "weights" else "orbax"))
    saver = (
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        if kind == "weights"
        else keras.callbacks.OrbaxCheckpoint(path, save_on_background=False)
    )
    with fsdp(offload="optimizer").scope():
        model, other = blocks(adam(), count=1), blocks(adam(), count=1)
    model.fit(X, X, verbose=0, callbacks=[saver])
    other.optimizer.build(other.trainable_variables)
    other.load_weights(path)
    assert_close(list(other.optimizer.variables), list(model.optimizer.variables), 0)
    assert memory_kinds(other) == {"pinned_host"}
    kd.distribute(other, fsdp())
    assert "pinned_host" not in memory_kinds(other)


@on_jax
def test_job_that_the_host_cannot_hold_is_refused_before_its_slots_exist(monkeypatch):
    with fsdp(offload="optimizer").scope():
        model = blocks(adam())
    nearly_full = psutil.virtual_memory()._replace(available=999)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: nearly_full)
    with pytest.raises(ValueError, match="of this host's memory, and 999"):
        model.fit(X, X)
    assert not model.optimizer.built


@on_jax
@pytest.mark.slow(but=["adam"])
@pytest.mark.parametrize("name", ["adam", "scaled"])
def test_each_level_lowers_a_gpus_peak(name):
    def report(offload):
        def build():
            return blocks(
                adam() if name == "adam" else optimizers.LossScaleOptimizer(adam()), 1024, 8
            )

        mesh = kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices("rtx4090-2"))
        own = kd.FullyShardedDataParallel(
            mesh, batch_dim_name="fsdp", remat="full", offload=offload
        )
        return kd.dry_run(build, x, x, distribution=own, verbose=False)

    x = np.zeros((2, 8192, 1024), "float32")
    plain, slots, both = map(report, (None, "optimizer", "all"))
    assert slots.host_bytes == plain.optimizer_bytes and not slots.optimizer_bytes
    assert slots.peak_bytes < plain.peak_bytes - 0.6 * slots.host_bytes
    assert (
        both.peak_bytes < slots.peak_bytes and both.host_bytes - slots.host_bytes == 8 * x[0].nbytes
    )
    assert slots.step_seconds > slots.host_bytes / slots.hardware.host_bandwidth


@pytest.mark.backend("tensorflow")
def test_tensorflow_refuses_it_by_name():
    with pytest.raises(ValueError, match=r"offload='optimizer' needs JAX, and TensorFlow"):
        fsdp(offload="optimizer")


@on_jax
def test_search_offloads_when_nothing_else_fits():
    def build():
        return blocks(adam(), 1024, 4)

    x, weights = np.zeros((1, 8, 1024), "float32"), 4 * 8 * 1024**2 * 4
    options = {
        "devices": kd.gpu_devices("rtx3090-1"),
        "memory_limit": 3 * weights,
        "verbose": False,
    }
    best = kd.search(build, x, x, **options)[0]
    assert best.report.fits and 'offload="optimizer"' in best.code
