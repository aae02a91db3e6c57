"""A batch in microbatches against the whole batch on one device."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    fsdp,
    in_context,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    twins,
)

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")


def replicas_of_fsdp(**options):
    mesh = mesh_of(data=2, fsdp=2)
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", **options
    )


DISTRIBUTIONS = {
    "data and FSDP": replicas_of_fsdp,
    "data": lambda **options: kd.DataParallel(mesh_of(batch=2), **options),
    "context and tensor": lambda **options: in_context(2, tensor=2, **options),
    "auto": lambda **options: kd.AutoParallel(
        mesh_of(batch=2, model=2), batch_dim_name="batch", **options
    ),
}


def tagger(reduction, optimizer=None, **options):
    """Its three losses have three divisors: Keras's mask, an ignored class and none."""
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(12, 8, mask_zero=True)(tokens)
    x = layers.Dense(8, "tanh", kernel_regularizer="l2", activity_regularizer="l1")(x)
    model = keras.Model(tokens, [layers.Dense(5, name="tag")(x), layers.Dense(2, name="size")(x)])
    tags = losses.SparseCategoricalCrossentropy(True, ignore_class=3, reduction=reduction)
    model.compile(
        optimizer or keras.optimizers.Adam(0.01, global_clipnorm=0.1),
        [tags, losses.MeanSquaredError(reduction)],
        weighted_metrics=[["accuracy"], ["mae"]],
        **options,
    )
    return model


def tagged(count):
    tokens = (1 + integers(11, count, 6)) * (np.arange(6) <= integers(6, count, 1, seed=1))
    weights = np.abs(normal(count, 6, seed=2)) * (np.arange(count) > 1)[:, None]
    return (tokens, [integers(5, count, 6, seed=3), normal(count, 6, 2)]), {
        "sample_weight": [weights] * 2
    }


@pytest.mark.versions(only=["mean-data and FSDP"])
@pytest.mark.slow(but=["mean-data and FSDP"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_with_sample_weight"])
def test_numbers_are_the_whole_batchs(reduction, distribution):
    reference, model = twins(lambda: tagger(reduction), DISTRIBUTIONS[distribution](microbatches=3))
    for count in (12, 5):  # The second batch has microbatches of 2, 2 and 1 rows.
        data, weights = tagged(count)
        assert_fits_alike(reference, model, *data, replicated=distribution == "auto", **weights)
    assert_close(*(m.evaluate(*data, verbose=0, **weights) for m in (model, reference)))


OPTIONS = {
    "loss scaling": lambda: {
        "optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, clipnorm=0.1))
    },
    "eager": lambda: {"run_eagerly": True},
    "steps": lambda: {"steps_per_execution": 2},
    "Keras's accumulation": lambda: {
        "optimizer": keras.optimizers.Adam(0.01, gradient_accumulation_steps=2)
    },
}


@pytest.mark.slow(but=["loss scaling"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    reference, model = twins(lambda: tagger("mean", **OPTIONS[name]()), fsdp(microbatches=2))
    data, weights = tagged(16)
    assert_fits_alike(reference, model, *data, batch_size=8, **weights)


class Noisy(layers.Layer):
    """It has noise for attention, for whole features, for odd sizes, and for a weight."""

    def __init__(self):
        super().__init__()
        self.attend = layers.MultiHeadAttention(2, 4, dropout=0.3)
        self.noises = [layers.SpatialDropout1D(0.2), layers.GaussianNoise(0.5), layers.Dropout(0.3)]
        self.seeds = keras.random.SeedGenerator(3)

    def build(self, shape):
        self.attend.build(shape, shape)
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x, training=False):
        for noise in self.noises:
            x = noise(x, training=training)
        x *= keras.random.dropout(1 * self.gain, 0.3, seed=self.seeds) if training else self.gain
        return x + self.attend(x, x, training=training)


NOISY = {
    "short": lambda: fsdp(microbatches=2),
    "long": lambda: replicas_of_fsdp(microbatches=2),
    "remat": lambda: in_context(2, microbatches=3, remat="full"),
    "eager": lambda: fsdp(microbatches=2),
}


@pytest.mark.versions(only=["short"])
@pytest.mark.slow(but=["short"])
@pytest.mark.parametrize("name", NOISY)
def test_noise_is_the_whole_batchs(name, request):
    def build():
        blocks = [Noisy() for _ in range(2 if name == "remat" else 1)]
        model = keras.Sequential([keras.Input((16, 7)), *blocks, layers.Dense(8)])
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", run_eagerly=name == "eager")
        return model

    if name in ("long", "remat"):  # A mask of dropout that attention had to store would warn.
        request.getfixturevalue("short_is_long")
    reference, model = twins(build, NOISY[name]())
    x, y = normal(16, 16, 7), normal(16, 16, 8, seed=1)
    assert_fits_alike(reference, model, x, y, batch_size=8, tolerance=1e-4)
    assert_close(*([x.numpy() for x in m.non_trainable_variables] for m in (model, reference)), 0)


class Positioned(layers.Layer):
    """It looks up positions once and for each row, and takes its noise's size from a tensor."""

    def __init__(self):
        super().__init__()
        self.once, self.each = layers.Embedding(6, 4), layers.Embedding(6, 4)
        self.seeds, self.score = keras.random.SeedGenerator(1), layers.Dense(2)

    def call(self, x):
        rows = x.shape[0]
        if not ON_JAX:
            import tensorflow as tf

            rows = tf.shape(x)[0]
        positions = ops.arange(6)
        x *= keras.random.normal((rows, 6, 4), seed=self.seeds)
        x += self.once(positions) * self.each(ops.broadcast_to(positions, (rows, 6)))
        return self.score(ops.tanh(x))


@pytest.mark.slow(but=["traced"])
@pytest.mark.parametrize("mode", ["traced", "eager"])
def test_positions_noise_of_a_tensors_size_and_a_constant_gradient(mode):
    def build():
        model = keras.Sequential([keras.Input((6, 4)), Positioned()])
        optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.01)
        model.compile(optimizer, lambda y, scores: -ops.mean(scores), run_eagerly=mode == "eager")
        return model

    reference, model = twins(build, DISTRIBUTIONS["data"](microbatches=2))
    assert_fits_alike(reference, model, normal(8, 6, 4), normal(8, 1))


DRAWS = {
    "gamma": lambda x, seeds: keras.random.gamma(x.shape, 2.0, seed=seeds),
    "later rows": lambda x, seeds: keras.random.normal((1, *x.shape), seed=seeds)[0],
    "one row": lambda x, seeds: keras.random.normal(x.shape, seed=seeds),
}


@pytest.mark.slow(but=["gamma"])
@pytest.mark.parametrize("name", DRAWS)
def test_microbatches_never_share_their_rows_noise(name):
    class Scaled(layers.Layer):
        def build(self, shape):
            self.seeds, self.table = keras.random.SeedGenerator(1), self.add_weight((8, 4), "zeros")

        def call(self, ids):
            x = ops.one_hot(ids, 8) @ self.table
            return x * DRAWS[name](x, self.seeds) if x.shape[0] else x

    with fsdp(microbatches=8 if name == "one row" else 2).scope():
        model = keras.Sequential([keras.Input((), dtype="int32"), Scaled()])
        model.compile("sgd", "mse")
    model.train_on_batch(np.arange(8), np.ones((8, 4)))
    assert len(np.unique(model.get_weights()[0])) == 32


class OwnStep(keras.Sequential):
    """Its loss is no mean over rows, and its logs come from no metric."""

    rescales = False

    def loss_of(self, outputs, y):
        return ops.square(ops.mean(ops.abs(outputs - y)))

    def train_step(self, *given):
        x, y = given[-1][:2]
        if not ON_JAX:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.loss_of(self(x), y)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_variables), self.trainable_variables
            )
            for weight in self.trainable_variables if self.rescales else ():
                weight.assign(weight * 0.9)
            return {"own": loss}
        import jax

        weights, fixed, slots, metrics = given[0]
        loss, gradients = jax.value_and_grad(
            lambda w: self.loss_of(self.stateless_call(w, fixed, x)[0], y)
        )(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        weights = [w * 0.9 for w in weights] if self.rescales else weights
        return {"own": loss}, (weights, fixed, slots, metrics)


def own_step():
    model = OwnStep([keras.Input((4,)), layers.Dense(4)])
    model.compile(keras.optimizers.SGD(0.1))
    return model


def test_loss_that_the_user_reduces_is_averaged_by_rows():
    reference, model = twins(own_step, fsdp(microbatches=2))
    (x, y), start = (normal(7, 4), normal(7, 4, seed=1)), reference.get_weights()
    logs, ends = [], []
    for part in (slice(4), slice(4, 7)):
        reference.set_weights(start)
        logs.append(reference.train_on_batch(x[part], y[part], return_dict=True)["own"])
        ends.append(reference.get_weights())
    assert_close(
        model.train_on_batch(x, y, return_dict=True)["own"], np.average(logs, weights=[4, 3])
    )
    assert_close(
        model.get_weights(), [np.average(own, 0, [4, 3]) for own in zip(*ends, strict=True)]
    )


def test_step_that_uses_the_new_weights_is_refused():
    _, model = twins(own_step, fsdp(microbatches=2))
    model.rescales, before = True, model.get_weights()
    with pytest.raises(ValueError, match="after calling the optimizer"):
        model.train_on_batch(normal(8, 4), normal(8, 4))
    assert_close(model.get_weights(), before)


class Centered(layers.Layer):
    def call(self, x, training=False):
        return x - ops.mean(x, 0) if training else x


@pytest.mark.slow(but=["Centered"])
@pytest.mark.parametrize("kind", [layers.BatchNormalization, Centered])
def test_layer_that_mixes_rows_is_named(kind):
    _, model = twins(lambda: mlp("sgd", kind(name="mixer")), fsdp(microbatches=2))
    with pytest.warns(kd.LayoutWarning, match=r"mix the rows[^-]*- \S*mixer\nUse"):
        model.train_on_batch(*rows(8))


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_count(count, error):
    with pytest.raises(error, match="microbatches must be"):
        kd.DataParallel(microbatches=count)
