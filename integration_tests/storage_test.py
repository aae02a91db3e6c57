"""Creating, saving and loading sharded variables."""

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    MLP_RULES,
    ON_JAX,
    assert_close,
    assert_fits_alike,
    fsdp,
    mesh_of,
    mlp,
    normal,
    rows,
    run_python,
    shard_shape,
    shards,
    twins,
    with_rules,
)

I = keras.initializers  # noqa: E741
INITIALIZERS = {
    "uniform": lambda: I.GlorotUniform(seed=1),
    "normal": lambda: I.RandomNormal(mean=0.3, seed=1),
    "truncated": lambda: I.HeNormal(seed=1),
    "generator": lambda: I.RandomUniform(seed=keras.random.SeedGenerator(1)),
    "orthogonal": lambda: I.Orthogonal(seed=1),
    "identity": I.Identity,
    "constant": lambda: I.Constant(normal(14, 12)),
    "numpy": lambda: lambda shape, dtype: np.random.normal(size=shape),
    "global-seed": lambda: lambda shape, dtype: keras.random.normal(shape),
}


@pytest.mark.slow(
    but=[
        "axes0-uniform",
        "axes0-normal",
        "axes0-truncated",
        "axes0-generator",
        "axes0-orthogonal",
        "axes0-identity",
        "axes0-constant",
        "axes0-numpy",
        "axes0-global-seed",
    ]
)
@pytest.mark.parametrize("name", INITIALIZERS)
@pytest.mark.parametrize("axes", [("batch", "model"), (None, ("model", "batch"))])
def test_seed_gives_the_weights_of_one_device(name, axes):
    def build():
        keras.utils.set_random_seed(0)
        layer, initializer = keras.layers.Layer(name="layer"), INITIALIZERS[name]()
        return [layer.add_weight((14, 12), initializer, name=f"w{i}") for i in range(2)]

    expected = build()
    with with_rules({"layer/w.": axes}).scope():
        variables = build()
    assert_close(variables, expected, 0)
    assert shard_shape(variables[0]) == ((7, 6) if axes[0] else (14, 3))


def test_variable_from_an_array_or_with_its_own_layout(mesh):
    array = normal(4, 6)
    with with_rules({"table": (None, "model")}, mesh).scope():
        by_rule = keras.Variable(array, name="table")
        pinned = keras.Variable("ones", (4, 6), layout=kd.TensorLayout(("batch",), mesh))
    expected = array.copy()
    array[:] = 0
    assert_close(shards(by_rule)[1], expected[:, 3:], 0)
    assert shard_shape(pinned) == (2, 6)
    with pytest.raises(ValueError, match="shape"):
        by_rule.assign(normal(4, 3))


@pytest.mark.slow(but=["model.keras"], on="tensorflow")
@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_files_load_onto_another_mesh_and_onto_none(name, tmp_path):
    reference, model = twins(mlp, with_rules(MLP_RULES))
    x, y = rows(16)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    path = tmp_path / name

    def load():
        if name.endswith(".keras"):
            return keras.saving.load_model(path)
        loaded = mlp()
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(path)
        return loaded

    (model.save if name.endswith(".keras") else model.save_weights)(path)
    plain = load()
    with fsdp().scope():
        resharded = load()
    assert shard_shape(resharded.weights[0]) == (8, 4)
    assert_close(plain.optimizer.variables, reference.optimizer.variables)
    assert_fits_alike(plain, resharded, x, y, batch_size=8)


def test_backup_restores_onto_another_mesh(tmp_path):
    class Preempt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise InterruptedError

    reference, model = twins(mlp, with_rules(MLP_RULES))
    options = {"batch_size": 8, "epochs": 4, "shuffle": False, "verbose": 0}
    reference.fit(*rows(16), **options)
    with pytest.raises(InterruptedError):
        model.fit(
            *rows(16), **options, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), Preempt()]
        )
    with with_rules(MLP_RULES, mesh_of(batch=2, model=4)).scope():
        resumed = mlp()
    resumed.fit(*rows(16), **options, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert_close(resumed.get_weights(), reference.get_weights())


def test_loading_sends_each_device_only_its_shard(tmp_path, monkeypatch):
    source = keras.Sequential([keras.Input((64,)), keras.layers.Dense(96, name="d1")])
    source.compile("adam", "mse")
    source.optimizer.build(source.trainable_variables)
    source.save(tmp_path / "model.keras")
    source.save_weights(tmp_path / "model.weights.h5")
    whole_shapes, staged = {(64, 96)}, []

    # Every way onto a device ends in one of these, so they see whatever is staged there.
    if ON_JAX:
        from jax._src.interpreters import pxla as owner

        def record(aval, sharding, *args, original=owner.batched_device_put, **kwargs):
            staged.append(sharding.shard_shape(aval.shape))
            return original(aval, sharding, *args, **kwargs)

        monkeypatch.setattr(owner, "batched_device_put", record)
    else:
        from tensorflow.python.framework import constant_op as owner

        def record(value, *args, original=owner.convert_to_eager_tensor, **kwargs):
            tensor = original(value, *args, **kwargs)
            staged.append(tuple(tensor.shape))
            return tensor

        monkeypatch.setattr(owner, "convert_to_eager_tensor", record)

    with with_rules({".*kernel": (None, "model")}).scope():
        model = keras.saving.load_model(tmp_path / "model.keras")
    model.load_weights(tmp_path / "model.weights.h5")
    model.set_weights(source.get_weights())
    assert (64, 48) in staged
    assert not whole_shapes & set(staged)
    source.load_weights(tmp_path / "model.weights.h5")
    assert whole_shapes <= set(staged)
    assert_close(model.get_weights(), source.get_weights(), 0)


def test_export_and_weights_leave_for_a_process_without_keras_dist(tmp_path):
    def build():
        return mlp("adam", keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))

    reference, model = twins(build, with_rules({**MLP_RULES, ".*d1/output": ("batch", "model")}))
    x, y = rows(16)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    model.export(tmp_path / "served", verbose=False)
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x[:3])
    script = """
        import sys
        sys.modules["keras_dist"] = None
        import keras, numpy as np, tensorflow as tf
        folder = sys.argv[1]
        x = np.load(f"{folder}/x.npy")
        loaded = tf.saved_model.load(f"{folder}/served")
        served = loaded.serve(x)
        np.save(f"{folder}/y.npy", [served, keras.saving.load_model(f"{folder}/model.keras")(x)])
    """
    run_python(script, tmp_path, KERAS_BACKEND="tensorflow" if ON_JAX else "jax", XLA_FLAGS="")
    assert_close(list(np.load(tmp_path / "y.npy")), [reference(x[:3])] * 2)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    assert shard_shape(model.weights[0]) == (8, 8)
