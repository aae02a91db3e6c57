"""Variables that their axes do not divide, against one device and the shards really held."""

import copy
import pickle

import keras
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests.optimizers_test import EVERY_OPTIMIZER
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    assert_same_state,
    assert_shards,
    fsdp,
    fsdp_2d,
    integers,
    mesh_of,
    normal,
    shard_shape,
    twins,
    with_rules,
)
from keras_dist.model.records import layer_record
from keras_dist.training.fused_loss import fusion

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")
WORDS = 101
RULES = {".*embeddings": (("model", "batch"),), ".*head/kernel": (None, "model")}
RULES[".*head/bias"] = ("model",)


def table_model(optimizer=None, words=WORDS, prepare=None, **options):
    table = layers.Embedding(words, 7, "he_normal", name="table")
    head = layers.Dense(words, "softmax", bias_initializer="normal", name="head", **options)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, head], name="model")
    if prepare:
        prepare(model)
    optimizer = optimizer or keras.optimizers.Adam(name="adam")
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def text(words=WORDS, rows=8):
    x, y = integers(words, rows, 3), integers(words, rows, 3, seed=1)
    x[0], y[0] = (0, words - 1, words - 1), words - 1
    return x, y


DISTRIBUTIONS = {
    "rules": lambda: with_rules(RULES),
    "fsdp": fsdp,
    "tensor": fsdp_2d,
    "zero": lambda: kd.DataParallel(mesh_of(batch=3), shard_optimizer=True),
    "automatic": lambda: kd.AutoParallel(mesh_of(batch=4), batch_dim_name="batch"),
}


@pytest.mark.slow(but=["rules"])
@pytest.mark.versions(only=["rules"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_softmax_over_padding_gives_one_devices_numbers(name):
    reference, model = twins(table_model, DISTRIBUTIONS[name]())
    x, y = text()
    options = {"epochs": 2, "validation_data": (x, y), "replicated": name == "automatic"}
    assert_fits_alike(reference, model, x, y, **options)
    assert_close(model.predict(x[:5], verbose=0), reference.predict(x[:5], verbose=0))
    if name in ("rules", "fsdp"):
        assert shard_shape(model.weights[0]) == shard_shape(model.optimizer.variables[2]) == (26, 7)


@pytest.mark.slow(but=["options"])
@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_optimizers_regularizers_and_constraints_see_no_padding(name):
    def build():
        # Each of these would make something of a zero, or count it.
        return table_model(
            EVERY_OPTIMIZER[name](),
            kernel_regularizer=lambda w: ops.mean(ops.exp(w)) + ops.min(ops.abs(w)) + ops.std(w),
            kernel_constraint=keras.constraints.UnitNorm(axis=1),
            bias_constraint=lambda b: b - ops.max(b - 1) - 1,
        )

    reference, model = twins(build, with_rules(RULES))
    assert_fits_alike(reference, model, *text(), epochs=3, tolerance=1e-4)


@pytest.mark.slow(but=["None"])
@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_lora_and_quantization(mode):
    def prepare(model):
        for layer in model.layers:
            if mode:
                layer.quantize(mode)
            layer.enable_lora(2, b_initializer="normal")

    reference, model = twins(lambda: table_model(prepare=prepare), fsdp())
    assert_fits_alike(reference, model, *text(), epochs=2)
    assert shard_shape(model.layers[0].lora_embeddings_a) == (26, 2)


@pytest.mark.slow(but=["tensor"])
@pytest.mark.parametrize("distribution", [fsdp_2d, fsdp], ids=["tensor", "fsdp"])
def test_padded_vocabulary_in_the_fused_loss(distribution, monkeypatch):
    def build():
        tokens, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(4097, 6)
        model = keras.Model(tokens, table(ops.tanh(table(tokens) * 20), reverse=True))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
        return model

    monkeypatch.setattr(fusion, "FEWEST_LOGITS", 1)
    reference, model = twins(build, distribution())
    assert_fits_alike(reference, model, *text(4097), epochs=2)
    assert layer_record(model).loss_paths["train"].startswith("fused")
    assert shard_shape(model.weights[0]) == ((1025, 6) if distribution is fsdp else (2049, 3))
    report = kd.dry_run(build, *text(4097), distribution=distribution(), verbose=False)
    whole = [use for use in report.collectives if use.bytes / use.count >= 4097 * 6 * 4]
    assert whole == []


@pytest.mark.slow(but=["fsdp"])
@pytest.mark.parametrize("name", ["fsdp", "rows", "replicas"])
def test_step_moves_only_the_rows_asked_for(name):
    def build():
        model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(10007, 7)])
        model.compile("adam", "mse")
        return model

    rule = {"rows": (("batch", "model"),), "replicas": ("model",)}.get(name)
    distribution = with_rules({".*embeddings": rule}, mesh_of(batch=1, model=4)) if rule else fsdp()
    x, y = text(10007)[0], normal(8, 3, 7)
    assert_fits_alike(*twins(build, distribution), x, y, epochs=2)
    report = kd.dry_run(build, x, y, distribution=distribution, verbose=False)
    assert sum(use.bytes for use in report.collectives) < 10007
    assert report.weight_bytes == 2502 * 7 * 4


@pytest.mark.versions
def test_users_see_only_the_logical_shape(capsys):
    keras.utils.set_random_seed(7)
    expected = table_model().get_weights()
    keras.utils.set_random_seed(7)
    with with_rules(RULES).scope():
        model = table_model()
    table = model.weights[0]
    assert_close(model.get_weights(), expected, 1e-6)
    assert tuple(table.shape) == tuple(table.value.shape) == table.numpy().shape == (WORDS, 7)
    assert model.count_params() == 15 * WORDS
    assert kd.get_layout(table).axes == (("model", "batch"), None)
    table.assign(normal(WORDS, 7))
    table.assign_add(ops.ones((WORDS, 7)))
    assert_close(table, normal(WORDS, 7) + 1)
    assert_shards(model)
    with pytest.raises(ValueError, match="shape"):
        table.assign(normal(104, 7))
    for twin in (pickle.loads(pickle.dumps(table)), copy.deepcopy(table)):
        twin.assign(twin * 2)
        assert_close(twin, 2 * table.numpy())
    kd.summary(model)
    kd.visualize(table)
    printed = " ".join(capsys.readouterr().out.split())
    assert "(104, 7)" in printed and "[78:101, 0:7]" in printed


def own_gradients(model, x):
    if ON_JAX:
        import jax

        def loss(weights):
            return ops.sum(model.stateless_call(weights, [], x)[0] ** 2)

        return jax.jit(jax.grad(loss))([weight.value for weight in model.weights])
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = ops.sum(model(x) ** 2)
    return list(map(tf.convert_to_tensor, tape.gradient(loss, model.weights)))


def test_own_loop():
    pair, gradients = twins(table_model, fsdp()), []
    for model in pair:
        gradients.append(own_gradients(model, text()[0]))
        model.optimizer.apply(gradients[-1], model.weights)
    assert_close(*gradients)
    assert_same_state(*pair)


@pytest.mark.slow(but=["m.weights.h5", "move"])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "orbax", "backup", "move"])
def test_files_and_moves_go_to_any_other_mesh(name, tmp_path):
    reference, model = twins(table_model, fsdp())
    path, callbacks = str(tmp_path / name), []
    if name == "orbax":
        callbacks = [keras.callbacks.OrbaxCheckpoint(path)]
    elif name == "backup":
        callbacks = [keras.callbacks.BackupAndRestore(path, delete_checkpoint=False)]
    reference.fit(*text(), verbose=0)
    model.fit(*text(), verbose=0, callbacks=callbacks)
    if name.startswith("m."):
        model.save(path) if name == "m.keras" else model.save_weights(path)
    path += "/latest.weights.h5" * (name == "backup")
    for other in (with_rules({".*embeddings": ("model",)}, mesh_of(batch=1, model=3)), None):
        keras.distribution.set_distribution(other)
        if name == "move":
            restored = kd.distribute(model, other or kd.DataParallel(mesh_of(batch=2))) or model
        else:
            restored = table_model()
            restored.optimizer.build(restored.weights)
            restored.load_weights(path)
        assert_same_state(reference, restored)
        assert other is None or shard_shape(restored.weights[0]) == (34, 7)


def test_plan_pads_what_does_not_fit_otherwise():
    def build():
        model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(10007, 7)])
        model.compile("adam", "mse")
        return model

    state = 3 * 10007 * 7 * 4
    auto = kd.AutoParallel(mesh_of(batch=4), batch_dim_name="batch", memory_limit=state // 2)
    reference, model = twins(build, auto)
    assert_fits_alike(reference, model, text(10007)[0], normal(8, 3, 7))
    assert shard_shape(model.weights[0]) == (2502, 7)
    assert auto.plan.predicted.peak_bytes >= 3 * 2502 * 7 * 4 and "uneven input" in auto.plan.pruned
