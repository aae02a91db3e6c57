"""A train_step that works on its gradients, in microbatches, against one device's whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests.microbatches_test import DISTRIBUTIONS
from integration_tests.parity import ON_JAX, assert_close, assert_fits_alike, fsdp, integers, twins

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")


def values_of(gradient):
    return getattr(gradient, "values", gradient)


def dense(gradient):
    if values_of(gradient) is gradient:
        return gradient
    return ops.scatter(gradient.indices[:, None], gradient.values, (12, 8))


def norm_of(gradients):
    return ops.sqrt(sum(ops.sum(ops.square(values_of(x))) for x in gradients))


def scaled(gradients, factor):
    return [
        x * factor if values_of(x) is x else type(x)(x.values * factor, x.indices, x.dense_shape)
        for x in gradients
    ]


def clipped(gradients):
    return scaled(gradients, ops.minimum(1.0, 0.02 / norm_of(gradients)))


def clips(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, clipped(gradients), norm_of(gradients)


def measures(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, gradients, norm_of(gradients)


def looks_ahead(differentiate, x, y):
    """Sharpness-aware minimization, whose second gradient depends on the first."""
    loss, first = differentiate(x, y)
    shifts = [dense(each) / norm_of(first) for each in first]
    return loss, clipped(differentiate(x, y, shifts)[1]), 0.0


def clips_each_row(differentiate, x, y):
    found = [differentiate(x[n : n + 1], y[n : n + 1]) for n in range(x.shape[0])]
    each = [map(dense, clipped(own)) for _, own in found]
    means = [sum(own) / len(found) for own in zip(*each, strict=True)]
    return sum(loss for loss, _ in found) / len(found), means, 0.0


def divides(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, scaled(gradients, 1 / x.shape[0]), 0.0


def mixes(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, clipped(gradients), loss * norm_of(gradients)


def guards(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, scaled(gradients, ops.cast(loss < 100, "float32")), 0.0


class Own(keras.Sequential):
    """`recipe` returns the loss, the optimizer's gradients and a measure of them."""

    def __init__(self, recipe, **options):
        hidden = [
            layers.Embedding(12, 8, mask_zero=True),
            layers.Dense(8, "tanh"),
            layers.Dropout(0.3),
        ]
        super().__init__([keras.Input((6,), dtype="int32"), *hidden, layers.Dense(4)])
        self.recipe, self.means = recipe, [keras.metrics.Mean(x) for x in ("own", "measure")]
        self.average, self.seeds = (
            self.add_weight((), "zeros", trainable=False),
            keras.random.SeedGenerator(1),
        )
        self.compile(keras.optimizers.Adam(0.01), **options)
        self.criterion = keras.losses.SparseCategoricalCrossentropy(True)

    @property
    def metrics(self):
        return self.means

    def loss_of(self, x, y):
        return self.criterion(y, self(x, training=True))

    def report(self, loss, measure):
        for mean, value in zip(self.means, (loss, measure), strict=True):
            mean.update_state(value)
        noise = keras.random.normal((8,), seed=self.seeds)
        self.average.assign(0.9 * self.average + measure * ops.max(noise))
        return {"measure": self.means[1].result(), "last measure": measure}

    def train_step(self, *given):
        x, y = given[-1][:2]
        return self.on_jax(*given[0], x, y) if ON_JAX else self.on_tensorflow(x, y)

    def on_tensorflow(self, x, y):
        import tensorflow as tf

        def differentiate(x, y, shifts=()):
            for weight, shift in zip(weights, shifts, strict=False):
                weight.assign_add(shift)
            with tf.GradientTape() as tape:
                loss = self.loss_of(x, y)
            gradients = tape.gradient(loss, weights)
            for weight, shift in zip(weights, shifts, strict=False):
                weight.assign_sub(shift)
            return loss, gradients

        weights = self.trainable_variables
        loss, gradients, measure = self.recipe(differentiate, x, y)
        logs = self.report(loss, measure)
        self.optimizer.apply(gradients, weights)
        return logs

    def on_jax(self, weights, fixed, slots, metrics, x, y):
        from jax import value_and_grad

        def loss_of(weights, x, y):
            pairs = zip(variables, [*weights, *fixed], strict=True)
            with keras.StatelessScope(pairs) as scope:
                loss = self.loss_of(x, y)
            return loss, list(map(scope.get_current_value, self.non_trainable_variables))

        def differentiate(x, y, shifts=None):
            nonlocal fixed
            at = weights if shifts is None else list(map(ops.add, weights, shifts))
            (loss, fixed), gradients = value_and_grad(loss_of, has_aux=True)(at, x, y)
            return loss, gradients

        variables = self.trainable_variables + self.non_trainable_variables
        loss, gradients, measure = self.recipe(differentiate, x, y)
        pairs = zip(
            self.non_trainable_variables + self.metrics_variables, [*fixed, *metrics], strict=True
        )
        with keras.StatelessScope(pairs) as scope:
            logs = self.report(loss, measure)
        fixed = list(map(scope.get_current_value, self.non_trainable_variables))
        metrics = list(map(scope.get_current_value, self.metrics_variables))
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return logs, (weights, fixed, slots, metrics)


def tokens(count):
    x = (1 + integers(11, count, 6)) * (np.arange(6) <= integers(6, count, 1, seed=1))
    return x, integers(4, count, 6, seed=2)


@pytest.mark.versions(only=["clips-data and FSDP"], on="jax")
@pytest.mark.slow(but=["clips-data and FSDP", "looks_ahead-data"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("recipe", [clips, measures, looks_ahead])
def test_step_sees_the_whole_batchs_gradients(recipe, distribution, request):
    reference, model = twins(lambda: Own(recipe), DISTRIBUTIONS[distribution](microbatches=3))
    for count in (12, 5)[: 1 + request.config.option.thorough]:
        assert_fits_alike(reference, model, *tokens(count), replicated=distribution == "auto")


WARNED = {
    "guards": (guards, "such as its loss"),
    "divides": (divides, "its loss or size"),
    "rows": (clips_each_row, "parts of its batch"),
    "mixes": (mixes, "both gradients and the batch"),
    "eager": (clips, "runs eagerly"),
}


@pytest.mark.slow(but=["divides"])
@pytest.mark.parametrize("name", WARNED)
def test_step_that_cannot_see_them_gets_a_warning(name):
    recipe, cause = WARNED[name]
    with fsdp(microbatches=2).scope():
        model = Own(recipe, run_eagerly=name == "eager")
    with pytest.warns(kd.LayoutWarning, match=f"{cause}.* one microbatch's gradients"):
        model.train_on_batch(*tokens(4))


def test_step_that_updates_its_weights_by_itself_is_refused():
    class Decaying(keras.Sequential):
        def train_step(self, *given):
            if ON_JAX:
                return {}, ([0.9 * x for x in given[0][0]], *given[0][1:])
            self.weights[0].assign(0.9 * self.weights[0])
            return {}

    with fsdp(microbatches=2).scope():
        model = Decaying([keras.Input((6,)), layers.Dense(4)])
        model.compile("sgd")
    before = model.get_weights()
    with pytest.raises(ValueError, match="kernel' without a Keras optimizer"):
        model.train_on_batch(*tokens(4))
    assert_close(model.get_weights(), before)
