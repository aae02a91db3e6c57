"""Meshes of GPUs that only compile, and the programs of steps on them. It needs JAX."""

import functools

import jax
import keras
import pytest

import keras_dist as kd
from keras_dist.backends.scopes import dry_run_hook


def on_gpus(topology="h100-8", nodes=1, **sizes):
    return kd.HybridMesh.from_parallelism(**sizes, devices=kd.gpu_devices(topology, nodes))


def on_tpus(topology, slices=1, **sizes):
    return kd.HybridMesh.from_parallelism(**sizes, devices=kd.tpu_devices(topology, slices))


def fully_sharded(mesh):
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", tensor_axis="tensor"
    )


def wide(width=256, dtype=None):
    dense = functools.partial(keras.layers.Dense, dtype=dtype)
    model = keras.Sequential(
        [keras.Input((width,)), dense(width, name="d1"), dense(width, name="d2")]
    )
    model.compile("adam", "mse")
    return model


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered_steps(build, distribution, *uses):
    """For each use of the model, such as a `fit`, the step that it would run."""
    steps = []

    def lower_only(lowered):
        steps.append(lowered.lowered)
        raise KeyboardInterrupt

    with dry_run_hook.set(lower_only):
        with distribution.scope():
            model = build()
        for use in uses:
            with pytest.raises(KeyboardInterrupt):
                use(model)
    return steps
