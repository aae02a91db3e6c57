"""Keras's ways of running a model give one device's numbers."""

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
    fsdp_2d,
    mesh_of,
    mlp,
    normal,
    rows,
    shard_shape,
    shards,
    twins,
    with_rules,
)

X, Y = rows(21)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 21, 8)]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)


def noisy_mlp(**options):
    layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    return mlp("adam", *layers, metrics=["mae"], **options)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_data_sources():
    reference, model = twins(noisy_mlp, with_rules(MLP_RULES))
    for source in (Batches, tf_data, lambda: (batch for batch in BATCHES)):
        results = [
            (
                twin.fit(source(), shuffle=False, verbose=0).history,
                twin.evaluate(source(), verbose=0),
                twin.predict(source(), verbose=0),
                twin.get_weights(),
            )
            for twin in (model, reference)
        ]
        assert_close(*results)


@pytest.mark.slow(but=["zero", "fsdp", "2d"], on="jax")
@pytest.mark.slow(but=["data", "2d"], on="tensorflow")
@pytest.mark.versions(only=["2d"])
@pytest.mark.parametrize(
    "distribution",
    [
        lambda: kd.DataParallel(devices=kd.list_devices()[2:6]),
        lambda: kd.DataParallel(mesh_of(a=2, b=2), batch_dim_name=("b", "a"), shard_optimizer=True),
        lambda: with_rules(MLP_RULES, mesh_of(model=4, batch=1)),
        lambda: with_rules(MLP_RULES, mesh_of(batch=3, model=2)),
        lambda: with_rules(MLP_RULES, mesh_of(batch=1, model=1)),
        fsdp,
        fsdp_2d,
    ],
    ids=["data", "zero", "model-first", "three", "one", "fsdp", "2d"],
)
def test_distributions(distribution):
    reference, model = twins(noisy_mlp, distribution := distribution())
    x, y = rows(30)
    options = {"batch_size": 24, "epochs": 2, "validation_data": (x[:7], y[:7])}
    is_alone = distribution.device_mesh.devices.size == 1
    assert_fits_alike(reference, model, x, y, replicated=is_alone, **options)


@pytest.mark.slow(but=["options0"])
@pytest.mark.versions(only=["options0"])
@pytest.mark.parametrize(
    "options", [{"steps_per_execution": 2}, {"run_eagerly": True}, {"jit_compile": not ON_JAX}]
)
def test_compile_options(options):
    reference, model = twins(lambda: noisy_mlp(**options), with_rules(MLP_RULES))
    assert_fits_alike(reference, model, X, Y, batch_size=8)
    assert_close(model.predict(X, 8, verbose=0), reference.predict(X, 8, verbose=0))
    assert_close(model.evaluate(X, Y, 8, verbose=0), reference.evaluate(X, Y, 8, verbose=0))
    assert shard_shape(model.weights[0]) == (8, 8)


@pytest.mark.slow(but=["3"], on="jax")
@pytest.mark.slow(but=["8"], on="tensorflow")
@pytest.mark.parametrize("count", [8, 3])
def test_single_batches_and_eager_calls(count):
    results = []
    x, y = rows(count)
    for twin in twins(noisy_mlp, with_rules(MLP_RULES)):
        steps = [twin.train_on_batch(x, y, sample_weight=np.abs(x[:, 0])) for _ in range(2)]
        eager = twin(x, training=True)[:, None, ::-1] + keras.ops.ones((4,))
        tested = twin.test_on_batch(x, y)
        results.append((steps, eager, tested, twin.predict_on_batch(x), twin.get_weights()))
    assert_close(*results)


def test_callbacks(tmp_path):
    results = []
    for index, twin in enumerate(twins(mlp, with_rules(MLP_RULES))):
        seen = []
        path = tmp_path / f"{index}.weights.h5"
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 3),
            keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=10),
            keras.callbacks.EarlyStopping(
                "loss", patience=2, min_delta=10, restore_best_weights=True
            ),
            keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=2),
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_, twin=twin, seen=seen: seen.append(
                    twin.predict(X, verbose=0)
                )
            ),
        ]
        history = twin.fit(X, Y, 8, epochs=5, shuffle=False, callbacks=callbacks).history
        saved = mlp()
        saved.load_weights(path, skip_mismatch=True)
        results.append((history, seen, twin.get_weights(), saved.get_weights()))
    assert len(results[0][1]) == 3
    assert_close(*results)


class Lazy(keras.Model):
    def __init__(self):
        super().__init__(name="lazy")
        self.first = keras.layers.Dense(16, "relu", name="d1")
        self.second = keras.layers.Dense(4, name="d2")

    def call(self, x):
        return self.second(self.first(x))


def test_model_remembers_its_distribution_until_it_is_moved():
    keras.utils.set_random_seed(0)
    reference = Lazy()
    keras.utils.set_random_seed(0)
    with with_rules(MLP_RULES).scope():
        model = Lazy()
    for twin in (reference, model):
        twin.compile("adam", "mse", metrics=[keras.metrics.MeanAbsoluteError()])
    for _ in range(2):
        expected = reference.fit(X, Y, 8, shuffle=False, verbose=0).history
        with kd.DataParallel().scope():
            assert_close(model.fit(X, Y, 8, shuffle=False, verbose=0).history, expected)
        assert shard_shape(model.first.kernel) == (8, 8)
        assert all(len(shards(variable)) == 4 for variable in model.metrics_variables)

    mesh = kd.DeviceMesh((2,), ("fsdp",), kd.list_devices()[6:])
    kd.distribute(model, kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp"))
    assert_fits_alike(reference, model, X, Y, batch_size=8)
    assert all(set(shards(v)) == {6, 7} for v in kd.get_variable_map(model).values())


def test_model_that_shares_moved_layers_follows_them():
    reference, model = twins(mlp, with_rules(MLP_RULES))
    features = keras.Model(model.inputs, model.layers[0].output)
    features.predict(X, verbose=0)
    kd.distribute(model, fsdp())
    assert_fits_alike(reference, model, X, Y)
    assert_close(features.predict([X], verbose=0), reference.layers[0](X))


def test_output_rules_constrain_activations_and_keep_masks():
    def build():
        tokens = keras.Input((6,), dtype="int32")
        x = keras.layers.Embedding(10, 8, mask_zero=True, name="words")(tokens)
        x = keras.layers.GlobalAveragePooling1D(name="pool")(x)
        model = keras.Model(tokens, keras.layers.Dense(4, "softmax", name="head")(x))
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    rules = {"words/output": ("batch", "model", None), "head/output": (None, "model")}
    reference, model = twins(build, with_rules(rules))
    tokens = np.tril(np.arange(1, 7) * np.ones((8, 1), "int32"))
    assert shard_shape(model(tokens)) == (8, 2)
    assert_fits_alike(reference, model, tokens, np.arange(8) % 4, epochs=2, replicated=True)


def test_output_rule_that_fits_nothing_is_reported():
    with with_rules({".*d2/output": ("batch", None, "model")}).scope():
        model = mlp()
    with pytest.warns(kd.LayoutWarning, match=r"'mlp/d2/output' of shape \(4, 4\)"):
        model.predict(normal(4, 8), verbose=0)


def test_keras_own_mesh_layouts_and_map_are_accepted():
    stock = keras.distribution
    mesh = stock.DeviceMesh((2, 2), ["batch", "model"], kd.list_devices()[:4])
    layout_map = stock.LayoutMap(mesh)
    layout_map[".*d1/kernel"] = stock.TensorLayout((None, "model"))
    distribution = kd.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
    assert isinstance(distribution, stock.ModelParallel)
    reference, model = twins(mlp, distribution)
    assert_fits_alike(reference, model, X, Y)
    assert shard_shape(model.weights[0]) == (8, 8)
    assert shard_shape(stock.distribute_tensor(X[:4], distribution.get_data_layout((4, 8)))) == (
        2,
        8,
    )


def test_predicting_after_freezing_and_after_lora():
    reference, model = twins(mlp, fsdp())
    for change in (lambda layer: setattr(layer, "trainable", False), lambda x: x.enable_lora(4)):
        model.predict(X, verbose=0)
        change(model.layers[0])
        assert_close(model.predict(X, verbose=0), reference(X))


def test_preprocessing_model_is_not_held_to_the_rules():
    with with_rules(MLP_RULES, strict=True).scope():
        assert_close(keras.Sequential([keras.layers.Rescaling(2.0)])(X), X * 2)


def test_slot_that_does_not_divide_is_reported():
    distribution = with_rules(
        {"optimizer/.*d2/kernel/momentum": (None, "model")}, mesh_of(batch=1, model=8)
    )
    with distribution.scope():
        model = mlp()
    with pytest.warns(kd.LayoutWarning, match=r"d2/kernel/momentum' of shape \(16, 4\)"):
        model.fit(X, Y, verbose=0)
