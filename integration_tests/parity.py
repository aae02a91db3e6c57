"""Comparing a sharded model with the same model on one device, and reading real shards."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np

import keras_dist as kd

ROOT = Path(__file__).parents[1]
ON_JAX = keras.backend.backend() == "jax"
MLP_RULES = {".*d1/kernel": (None, "model"), ".*d1/bias": ("model",), ".*d2/kernel": ("model",)}
KERNEL_RULES = {".*d1/kernel": (None, "model"), ".*d2/kernel": ("model", None)}


def mesh_of(**sizes):
    count = int(np.prod(list(sizes.values())))
    return kd.DeviceMesh(tuple(sizes.values()), tuple(sizes), kd.list_devices()[:count])


def with_rules(rules, mesh=None, **options):
    mesh = mesh or mesh_of(batch=2, model=2)
    layout_map = kd.LayoutMap(mesh)
    layout_map.update(rules)
    return kd.ModelParallel(mesh, layout_map, **{"batch_dim_name": "batch", **options})


def fsdp(**options):
    return kd.FullyShardedDataParallel(mesh_of(fsdp=4), batch_dim_name="fsdp", **options)


def fsdp_2d(**options):
    mesh = mesh_of(fsdp=2, tensor=2)
    return kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", tensor_axis="tensor", **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, high, size=shape).astype("int32")


def rows(count):
    return normal(count, 8, seed=1), normal(count, 4, seed=2)


def mlp(optimizer="adam", *between, **options):
    dense = keras.layers.Dense
    layers = [keras.Input((8,)), dense(16, "tanh", name="d1"), *between, dense(4, name="d2")]
    model = keras.Sequential(layers, name="mlp")
    model.compile(optimizer, "mse", **options)
    return model


def twins(build, distribution):
    """The model on one device and under the distribution, with equal weights and seeds."""
    keras.utils.set_random_seed(7)
    reference = build()
    keras.utils.set_random_seed(7)
    with distribution.scope():
        model = build()
    model.set_weights(reference.get_weights())
    return reference, model


def assert_close(actual, expected, tolerance=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    for got, want in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        got, want = (np.asarray(keras.ops.convert_to_numpy(x), "float64") for x in (got, want))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def assert_fits_alike(reference, model, *data, tolerance=1e-5, **options):
    options = {"shuffle": False, "verbose": 0, **options}
    before = reference.get_weights()
    expected = reference.fit(*data, **options).history
    assert_close(model.fit(*data, **options).history, expected, tolerance)
    assert_close(model.get_weights(), reference.get_weights(), tolerance)
    assert any((old != new).any() for old, new in zip(before, reference.get_weights(), strict=True))


def shards(x):
    """What each device really holds, by device number, asked of the backend itself."""
    value = x.value if isinstance(x, keras.Variable) else x
    if ON_JAX:
        return {shard.device.id: np.asarray(shard.data) for shard in value.addressable_shards}
    import tensorflow as tf

    parts = tf.experimental.dtensor.unpack(tf.convert_to_tensor(value))
    return {int(part.device.rpartition(":")[2]): part.numpy() for part in parts}


def shard_shape(x):
    (shape,) = {shard.shape for shard in shards(x).values()}
    return shape


def run_python(source, *args, **environment):
    """Runs a script in a fresh process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, args)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
