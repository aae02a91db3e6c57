"""Comparing a sharded model with the same model on one device, and reading real shards."""

import os
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import keras
import numpy as np

import keras_dist as kd
from keras_dist.model.inventory import inventory
from keras_dist.model.preparation import remembered_policy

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


def in_context(context=4, fsdp=1, tensor=1, **options):
    mesh = mesh_of(fsdp=fsdp, context=context, tensor=tensor)
    axes = {"batch_dim_name": "fsdp", "context_axis": "context", "tensor_axis": "tensor"}
    return kd.FullyShardedDataParallel(mesh, **axes, **options)


def with_experts(expert=4, fsdp=1, context=1, tensor=1, **options):
    mesh = mesh_of(fsdp=fsdp, expert=expert, context=context, tensor=tensor)
    axes = {f"{name}_axis": name for name in ("expert", "context", "tensor")}
    return kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", **axes, **options)


def in_stages(stages=2, microbatches=4, data=1, fsdp=1, expert=1, context=1, tensor=1, **options):
    sizes = {"fsdp": fsdp, "expert": expert, "context": context, "tensor": tensor}
    mesh = mesh_of(data=data, pipeline=stages, **sizes)
    axes = {f"{name}_axis": name for name in ("pipeline", "expert", "context", "tensor")}
    axes |= {"batch_dim_name": "fsdp", "extra_data_axis": "data"}
    return kd.FullyShardedDataParallel(mesh, microbatches=microbatches, **axes, **options)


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
        got, want = (on_host(x).astype("float64") for x in (got, want))
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def assert_fits_alike(reference, model, *data, tolerance=1e-5, replicated=False, **options):
    """`replicated` says that the distribution's rules or plan may split no variable at all."""
    options = {"shuffle": False, "verbose": 0, **options}
    before = reference.get_weights()
    expected = reference.fit(*data, **options).history
    assert_close(model.fit(*data, **options).history, expected, tolerance)
    assert_same_state(reference, model, tolerance, replicated=replicated)
    assert any((old != new).any() for old, new in zip(before, reference.get_weights(), strict=True))


def assert_same_state(reference, model, tolerance=1e-5, *, replicated=False):
    assert_close(model.get_weights(), reference.get_weights(), tolerance)
    assert_same_slots(model.optimizer.variables, reference.optimizer.variables, tolerance)
    assert_shards(model, replicated=replicated)


def assert_same_slots(actual, expected, tolerance=1e-5):
    """Adam's update hides a gradient's scale, and its slots show it, however small they are."""
    kinds = [slot.name.rpartition("_")[2] for slot in expected]
    actual, expected = ([on_host(x).astype("float64") for x in xs] for xs in (actual, expected))
    # A gradient that is zero but for rounding is measured against the others of its kind.
    largest = defaultdict(float)
    for kind, want in zip(kinds, expected, strict=True):
        largest[kind] = max(largest[kind], np.abs(want).max(initial=0))
    for kind, got, want in zip(kinds, actual, expected, strict=True):
        bound = 10 * tolerance * largest[kind]
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=kind, strict=True)


def assert_shards(model, *, replicated=False):
    """Every device holds the slice of every variable that the distribution gives it."""
    distribution = remembered_policy(model)
    if distribution is None:
        return
    mesh = distribution.device_mesh
    splits = []
    for info in inventory(model):  # `get_variable_map` would first put right what it finds.
        if info.record.role == "foreign":
            continue
        key, variable, axes = info.key, info.variable, info.record.decision.spec
        whole, held = on_host(variable), shards(variable)
        assert len(held) * kd.num_processes() == np.prod(mesh.shape), key
        for device, index in slices_by_device(mesh, whole.shape, axes).items():
            if device in held:
                own = held[device][tuple(map(slice, whole[index].shape))]
                assert held[device].shape == tuple(part.stop - part.start for part in index), key
                np.testing.assert_array_equal(own, whole[index], key, strict=True)
        splits.append(shard_shape(variable) != whole.shape)
    is_plain = isinstance(distribution, kd.DataParallel) and not distribution.shard_optimizer
    assert any(splits) or replicated or is_plain, "No variable is sharded."


def slices_by_device(mesh, shape, axes):
    """By the definition of a layout: the first of a dimension's axes is the major one."""
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    found = {}
    for device, place in zip(mesh.abstract_mesh.devices, np.ndindex(*mesh.shape), strict=True):
        place, index = dict(zip(mesh.axis_names, place, strict=True)), []
        for length, names in zip(shape, axes, strict=True):
            start, length = 0, length + -length % int(np.prod([sizes[name] for name in names]))
            for name in names:
                length //= sizes[name]
                start += place[name] * length
            index.append(slice(start, start + length))
        found[device_number(device)] = tuple(index)
    return found


def on_host(x):
    return np.asarray(keras.ops.convert_to_numpy(x))


def device_number(device):
    if ON_JAX:
        return device.id
    task = re.search(r"task:(\d+)", device)
    return 2048 * int(task[1] if task else 0) + int(device.rpartition(":")[2])


def shards(x):
    """What each device really holds, padding too, by device number, asked of the backend."""
    value = x._value if isinstance(x, keras.Variable) else x
    if ON_JAX:
        return {shard.device.id: np.asarray(shard.data) for shard in value.addressable_shards}
    import tensorflow as tf

    if isinstance(value, tf.Variable):
        handles = tf.experimental.dtensor.unpack(value.handle)
        parts = [tf.raw_ops.ReadVariableOp(resource=x, dtype=value.dtype) for x in handles]
    else:
        parts = tf.experimental.dtensor.unpack(value)
    return {device_number(part.device): np.asarray(part.numpy()) for part in parts}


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
