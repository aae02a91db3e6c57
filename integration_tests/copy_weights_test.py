"""`copy_weights` between meshes, layouts and dtypes, against NumPy."""

import contextlib

import keras
import pytest
from keras import layers

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_shards,
    fsdp,
    fsdp_2d,
    integers,
    normal,
)


def on_devices(*numbers):
    mesh = kd.DeviceMesh((-1,), ("all",), [kd.list_devices()[n] for n in numbers])
    return kd.FullyShardedDataParallel(mesh, batch_dim_name="all")


def build(distribution, seed, dtype=None, rank=0, width=6):
    with distribution.scope() if distribution else contextlib.nullcontext():
        table = layers.Embedding(101, 7, dtype=dtype)  # No mesh divides it.
        model = keras.Sequential([keras.Input((3,)), table, layers.Dense(width, dtype=dtype)])
        for layer in model.layers if rank else ():
            layer.enable_lora(rank, lora_alpha=3)
        model.compile("sgd", "mse")
    model.set_weights([normal(*w.shape, seed=seed + n) for n, w in enumerate(model.weights)])
    return model


@contextlib.contextmanager
def without_the_host_or_a_compile(monkeypatch):
    if ON_JAX:
        import jax
        from jax._src import array, compiler

        monkeypatch.delattr(compiler, "compile_or_get_cached")
        monkeypatch.delattr(array.ArrayImpl, "_value")
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            yield
    else:
        from keras_dist.backends.tensorflow import execution, tensors

        for owner, name in (
            (execution, "joined"),
            (tensors, "from_host"),
            (execution.Call, "partition"),
        ):
            monkeypatch.delattr(owner, name)
        yield
    monkeypatch.undo()


TARGETS = {
    "2d": fsdp_2d,
    "other devices": lambda: on_devices(5, 2, 7),
    "other order": lambda: on_devices(3, 2, 1, 0),
    "same": fsdp,
    "none": lambda: None,
}


@pytest.mark.versions(only=["2d"])
@pytest.mark.slow(but=["2d", "other devices"])
@pytest.mark.parametrize("name", TARGETS)
def test_lora_is_merged_from_device_to_device(name, monkeypatch):
    source, target = build(fsdp(), 0, rank=2), build(TARGETS[name](), 9)
    x, y = integers(101, 12, 3), normal(12, 3, 6)
    kd.copy_weights(source, target)
    source.train_on_batch(x, y)
    with without_the_host_or_a_compile(monkeypatch):
        kd.copy_weights(source, target)
    own = {w.name: w.numpy() for w in source.weights}
    merged = [
        own[k] + 1.5 * own[f"lora_{k}_a"] @ own[f"lora_{k}_b"] for k in ("embeddings", "kernel")
    ]
    source.train_on_batch(x, y)  # It must not take the target's memory with it.
    assert_close(target.get_weights(), [*merged, own["bias"]])
    if name != "none":
        assert_shards(target)


def test_adapters_stay_apart_and_floats_are_cast():
    source, target = build(None, 0, rank=2), build(fsdp_2d(), 9, "bfloat16", rank=2)
    for model, value in ((source, "ones"), (target, "zeros")):
        model._tracker.unlock()
        model.add_weight((2,), value, name="lora_A")  # A user's own adapter.
    kd.copy_weights(source, target)
    expected = [
        x.astype(w.numpy().dtype) for x, w in zip(source.get_weights(), target.weights, strict=True)
    ]
    assert_close(target.get_weights(), expected, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 8}, r"bias.*shape \(6,\).*\(8,\)"), ({"rank": 3}, "rank 3")],
)
def test_mismatch_is_named_and_changes_nothing(options, message):
    before = (target := build(None, 9, **options)).get_weights()
    with pytest.raises(ValueError, match=message):
        kd.copy_weights(build(None, 0), target)
    assert_close(target.get_weights(), before, 0)
