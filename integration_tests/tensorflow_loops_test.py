"""Training code that users write with TensorFlow itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_dist as kd
from integration_tests.parity import (
    MLP_RULES,
    assert_close,
    assert_fits_alike,
    fsdp,
    integers,
    mlp,
    normal,
    rows,
    shard_shape,
    twins,
    with_rules,
)


class Gan(keras.Model):
    def __init__(self):
        super().__init__(name="gan")
        dense = layers.Dense
        self.generator = keras.Sequential(
            [keras.Input((4,)), dense(16, "tanh"), dense(8)], name="g"
        )
        self.critic = keras.Sequential([keras.Input((8,)), dense(12, "tanh"), dense(1)], name="c")
        self.seed = keras.random.SeedGenerator(1)
        self.compile()
        self.g_optimizer, self.c_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], 4), seed=self.seed)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(noise)
            with tf.GradientTape() as inner:
                inner.watch(fake)
                scores = self.critic(tf.concat([real, fake], axis=0))
            penalty = tf.reduce_mean(inner.gradient(scores, fake) ** 2)
            real_score, fake_score = map(tf.reduce_mean, tf.split(scores, 2))
            losses = {"c_loss": fake_score - real_score + penalty, "g_loss": -fake_score}
        for name, part in (("c", self.critic), ("g", self.generator)):
            gradients = tape.gradient(losses[f"{name}_loss"], part.trainable_weights)
            getattr(self, f"{name}_optimizer").apply(gradients, part.trainable_weights)
        return losses


def test_gan_with_two_optimizers():
    reference, model = twins(Gan, fsdp())
    assert_fits_alike(reference, model, normal(30, 8), batch_size=8, epochs=2)
    slots = {k: v for k, v in kd.get_variable_map(model).items() if k.endswith("kernel/momentum")}
    assert [key.partition("/")[0] for key in slots] == ["c_optimizer"] * 2 + ["g_optimizer"] * 2
    assert [shard_shape(slot) for slot in slots.values()] == [(8, 3), (3, 1), (4, 4), (4, 8)]


def embedder():
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(12, 8, name="words"),
            layers.GRU(8),
            layers.Dense(4),
        ]
    )
    model.compile("adam")
    return model


@pytest.mark.slow(but=["step"])
@pytest.mark.parametrize("compiled", ["step", "model", "nothing"])
def test_gradient_tape_loop(compiled):
    results = []
    for twin in twins(embedder, fsdp()):
        metric = keras.metrics.Mean()
        forward = tf.function(twin) if compiled == "model" else twin

        def step(x, y, twin=twin, forward=forward, metric=metric):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((forward(x, training=True) - y) ** 2)
            twin.optimizer.apply(
                tape.gradient(loss, twin.trainable_weights), twin.trainable_weights
            )
            metric.update_state(loss)

        step = tf.function(step) if compiled == "step" else step
        for x, y in tf.data.Dataset.from_tensor_slices((integers(12, 19, 3), normal(19, 4))).batch(
            8
        ):
            step(x, y)
        results.append((metric.result(), twin.get_weights()))
    assert_close(*results)
    assert shard_shape(twin.weights[0]) == (3, 8)


@pytest.mark.slow(but=["adam-axes0", "adam-axes1", "adam-axes2"])
@pytest.mark.parametrize("axes", [("model", None), (None, "model"), ("batch", "model")])
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "adagrad"])
def test_sparse_gradients(axes, optimizer):
    def build():
        model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(12, 4)])
        model.compile(optimizer, "mse")
        return model

    reference, model = twins(build, with_rules({".*embeddings": axes}))
    assert_fits_alike(reference, model, integers(12, 16, 3), normal(16, 3, 4), batch_size=4)


def test_index_out_of_range_fails_as_on_one_device_and_training_goes_on():
    reference, model = twins(embedder, with_rules({".*embeddings": ("model", None)}))
    tokens = integers(12, 4, 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="words"):
        model.predict(np.where(np.eye(4, 3), 12, tokens), verbose=0)
    assert_close(model.predict(tokens, verbose=0), reference.predict(tokens, verbose=0))


def test_every_variable_is_a_dvariable():
    with with_rules(MLP_RULES).scope():
        model = mlp("adam", layers.Dropout(0.1), metrics=["mae"])
    model.fit(*rows(8), verbose=0)
    variables = kd.get_variable_map(model).values()
    assert all(isinstance(v.value, tf.experimental.dtensor.DVariable) for v in variables)
    layout = tf.experimental.dtensor.fetch_layout(model.weights[0].value)
    assert layout.sharding_specs == ["unsharded", "model"]


class OnTheHost(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = []

    def call(self, x):
        def ranks(values):
            self.calls.append(values.shape)
            return np.argsort(values, axis=0).astype("float32")

        ranked = tf.numpy_function(ranks, [tf.stop_gradient(x)], tf.float32)
        ranked.set_shape(x.shape)
        positive = tf.gather_nd(x, tf.where(x > 0))
        return x * ranked + tf.reduce_mean(positive)


def test_python_callbacks_run_once_and_shapes_may_depend_on_data():
    reference, model = twins(lambda: mlp("adam", OnTheHost()), with_rules(MLP_RULES))
    assert_fits_alike(reference, model, *rows(16), batch_size=8)
    assert model.layers[1].calls == reference.layers[1].calls


def test_strings_ragged_and_sparse_inputs():
    def build():
        inputs = [
            keras.Input((1,), dtype="string"),
            keras.Input((None,), dtype="int32", ragged=True),
            keras.Input((6,), sparse=True),
        ]
        words = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=4)(inputs[0])
        parts = [
            keras.ops.mean(layers.Embedding(4, 4)(words), axis=1),
            layers.Lambda(lambda x: tf.cast(x.row_lengths(), "float32")[:, None], (1,))(inputs[1]),
            layers.Dense(4)(inputs[2]),
        ]
        model = keras.Model(inputs, layers.Dense(4)(layers.Concatenate()(parts)))
        model.compile("adam", "mse")
        return model

    x = (
        tf.constant([["a b"], ["b c a"], ["a"], ["c"]] * 2),
        tf.ragged.constant([[1], [1, 2], [], [3]] * 2),
        tf.sparse.from_dense(np.maximum(normal(8, 6), 0)),
    )
    data = tf.data.Dataset.from_tensor_slices((x, normal(8, 4))).batch(4)
    assert_fits_alike(*twins(build, fsdp()), data, epochs=2)


def test_preprocessing_layer_made_under_the_distribution_runs_in_tf_data():
    images = tf.data.Dataset.from_tensor_slices(normal(8, 4, 4, 3)).batch(4)
    expected = list(images.map(layers.RandomFlip(seed=1)))
    with fsdp().scope():
        assert_close(list(images.map(layers.RandomFlip(seed=1))), expected, 0)


def test_checkpoint_of_tensorflow_itself(tmp_path):
    with with_rules(MLP_RULES).scope():
        model, restored = mlp(), mlp()
    plain = mlp()
    path = tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
    for target in (restored, plain):
        tf.train.Checkpoint(target).restore(path).expect_partial()
        assert_close(target.get_weights(), model.get_weights(), 0)
    assert shard_shape(restored.weights[0]) == (8, 8)


def test_safe_route_warns_once_of_large_gathers():
    class Median(layers.Layer):
        def call(self, x):
            return x - tf.reshape(tf.sort(tf.reshape(x, [-1])), x.shape) + tf.cumsum(x, axis=0)

    def build():
        x = keras.Input(batch_shape=(512, 513))
        return keras.Model(x, Median(name="median")(layers.Identity(name="before")(x)))

    reference, model = twins(build, kd.DataParallel())
    x = normal(512, 513)
    with pytest.warns(kd.LayoutWarning) as caught:
        assert_close(model.predict(x, 512, verbose=0), reference.predict(x, 512, verbose=0))
        model.predict(x, 512, verbose=0)
    (warning,) = [w for w in caught if w.category is kd.LayoutWarning]
    assert "median: Cumsum, 1.0 MiB" in str(warning.message)
    assert "median: TopKV2, 1.0 MiB" in str(warning.message)

    with kd.DataParallel(strict=True).scope():
        model = build()
    with pytest.raises(ValueError, match="Cumsum"):
        model.predict(x, 512, verbose=0)


def test_what_cannot_run_names_the_layer_and_the_op():
    class Pipeline(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((8, 8), name="kernel")

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return (
                tf.data.Dataset.from_tensors(x)
                .map(lambda row: row @ self.kernel)
                .get_single_element()
            )

    with fsdp().scope():
        model = keras.Sequential([keras.Input((8,)), Pipeline(name="piped")])
    with pytest.raises(ValueError, match=r"piped.*MapDataset.*replicated"):
        model.predict(normal(4, 8), verbose=0)


def test_tf_distribute_strategy_is_refused():
    with fsdp().scope():
        model = mlp()
    with tf.distribute.OneDeviceStrategy("cpu:0").scope(), pytest.raises(ValueError, match="both"):
        model.predict(normal(4, 8), verbose=0)


def test_list_of_sharded_tensors_leaves_a_function(mesh):
    @tf.function
    def rows_and_doubled(x):
        return tf.TensorArray("float32", 2, infer_shape=False).write(0, x).write(1, x * 2).flow

    x = normal(4, 6)
    flow = rows_and_doubled(kd.distribute_tensor(x, kd.TensorLayout(("batch",), mesh)))
    stacked = tf.raw_ops.TensorListStack(
        input_handle=flow, element_shape=-1, element_dtype="float32"
    )
    assert_close(stacked, np.stack([x, x * 2]), 0)


def test_sampling_under_xla_draws_the_numbers_of_one_device(mesh):
    sample = tf.function(lambda x: keras.random.categorical(x, 3, seed=1), jit_compile=True)
    x = normal(4, 6)
    assert_close(sample(kd.distribute_tensor(x, kd.TensorLayout(("batch",), mesh))), sample(x), 0)
