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
    return loss, clipped(gradients), 0.0


def measures(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, gradients, norm_of(gradients)


def looks_ahead(differentiate, x, y):
    """Sharpness-aware minimization, whose second gradient depends on the first."""
    loss, first = differentiate(x, y)
    shifts = [dense(each) / norm_of(first) for each in first]
    return loss, clipped(differentiate(x, y, shifts)[1]), norm_of(first)


def clips_each_row(differentiate, x, y):
    rows = x.shape[0] or 2  # Stock Keras on TensorFlow leaves that size open.
    found = [differentiate(x[n : n + 1], y[n : n + 1]) for n in range(rows)]
    each = [map(dense, clipped(own)) for _, own in found]
    means = [sum(own) / len(found) for own in zip(*each, strict=True)]
    return sum(loss for loss, _ in found) / len(found), means, 0.0


def guards(differentiate, x, y):
    loss, gradients = differentiate(x, y)
    return loss, scaled(gradients, ops.cast(loss < 100, "float32")), 0.0


class Own(keras.Sequential):
    """`recipe` returns the loss, the optimizer's gradients and a measure of them."""

    def __init__(self, recipe, is_noisy=True, **options):
        noise = [layers.Dropout(0.3)] * is_noisy
        hidden = [layers.Embedding(12, 8, mask_zero=is_noisy), layers.Dense(8, "tanh"), *noise]
        super().__init__([keras.Input((6,), dtype="int32"), *hidden, layers.Dense(4)])
        self.recipe, self.means = recipe, [keras.metrics.Mean(x) for x in ("own", "measure")]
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
        with keras.StatelessScope(zip(self.metrics_variables, metrics, strict=True)) as scope:
            logs = self.report(loss, measure)
        metrics = list(map(scope.get_current_value, self.metrics_variables))
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return logs, (weights, fixed, slots, metrics)


def tokens(count):
    x = (1 + integers(11, count, 6)) * (np.arange(6) <= integers(6, count, 1, seed=1))
    return x, integers(4, count, 6, seed=2)


@pytest.mark.versions(only=["clips-data and FSDP"])
@pytest.mark.slow(but=["clips-data and FSDP", "looks_ahead-data"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("recipe", [clips, measures, looks_ahead])
def test_step_sees_the_whole_batchs_gradients(recipe, distribution, request):
    reference, model = twins(lambda: Own(recipe), DISTRIBUTIONS[distribution](microbatches=3))
    for count in (12, 5)[: 1 + request.config.option.thorough]:
        assert_fits_alike(reference, model, *tokens(count), replicated=distribution == "auto")


@pytest.mark.slow(on="tensorflow")
def test_clipping_of_each_row_stays_so():
    reference, model = twins(lambda: Own(clips_each_row, is_noisy=False), fsdp(microbatches=2))
    assert_fits_alike(reference, model, *tokens(2))


@pytest.mark.slow(but=["guards"])
@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [(guards, {}, "such as the loss"), (clips, {"run_eagerly": True}, "runs eagerly")],
    ids=["guards", "eager"],
)
def test_step_that_cannot_see_them_gets_a_warning(recipe, options, cause):
    reference, model = twins(lambda: Own(recipe, **options), fsdp(microbatches=2))
    with pytest.warns(kd.LayoutWarning, match=f"{cause}.* one microbatch's gradients"):
        model.train_on_batch(*tokens(8))
    if recipe is guards:  # Its factor is 1 for every microbatch.
        reference.train_on_batch(*tokens(8))
        assert_close(model.get_weights(), reference.get_weights())
