"""Models of many kinds train to one device's numbers, with Adam, over several steps."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp_2d,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    twins,
    with_rules,
)


@pytest.fixture
def distribution():
    """It splits the batch, the weights and the features, all at once."""
    return fsdp_2d()


def adam():
    # Where a gradient is zero but for rounding, the default epsilon would magnify that rounding.
    return keras.optimizers.Adam(0.01, epsilon=1e-3)


def compiled(inputs, outputs, loss="mse", **options):
    model = keras.Model(inputs, outputs)
    model.compile(adam(), loss, **options)
    return model


@pytest.mark.slow(but=["<lambda>"], on="jax")
@pytest.mark.slow(but=["fsdp_2d"], on="tensorflow")
@pytest.mark.parametrize("make", [fsdp_2d, lambda: kd.DataParallel(mesh_of(batch=4))])
def test_resnet(make):
    def block(x, filters, strides):
        y = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        y = layers.ReLU()(layers.BatchNormalization()(y))
        y = layers.BatchNormalization()(
            layers.Conv2D(filters, 3, padding="same", dilation_rate=2)(y)
        )
        return layers.ReLU()(y + layers.Conv2D(filters, 1, strides)(x))

    def build():
        images = keras.Input((12, 12, 4))
        x = layers.MaxPooling2D(2, 1, "same")(block(block(images, 8, 1), 12, 2))
        logits = layers.Dense(4)(layers.GlobalAveragePooling2D()(x))
        return compiled(images, logits, keras.losses.SparseCategoricalCrossentropy(True))

    # Each shard's images have a mean of their own, so local statistics would be far off.
    images = normal(24, 12, 12, 4) + np.arange(24, dtype="float32")[:, None, None, None] % 8
    assert_fits_alike(*twins(build, make()), images, integers(4, 24), batch_size=8)


def test_recurrent_with_masks_states_and_dropout(distribution):
    def build():
        tokens = keras.Input((6,), dtype="int32")
        x = layers.Embedding(12, 8, mask_zero=True)(tokens)
        lstm = layers.LSTM(
            8, return_sequences=True, return_state=True, dropout=0.2, recurrent_dropout=0.2
        )
        x, hidden, cell = lstm(x)
        x = layers.Bidirectional(layers.GRU(8, dropout=0.2))(x, initial_state=[hidden, cell])
        return compiled(tokens, layers.Dense(4)(x))

    tokens = (integers(11, 19, 6) + 1) * (np.arange(6) <= integers(6, 19, 1))
    assert_fits_alike(*twins(build, distribution), tokens, normal(19, 4), batch_size=8)


def test_stateful_recurrence(distribution):
    def build():
        steps = keras.Input(batch_shape=(8, 3, 4))
        return compiled(steps, layers.SimpleRNN(4, stateful=True)(steps))

    assert_fits_alike(*twins(build, distribution), normal(24, 3, 4), normal(24, 4), batch_size=8)


class ControlFlow(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((8, 8), name="kernel")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        kernel = ops.convert_to_tensor(self.kernel)

        def step(carry, scale):
            carry = ops.tanh(carry @ kernel) * scale
            return carry, carry

        x = ops.cond(ops.mean(x) > 0, lambda: ops.sin(x @ kernel), lambda: x * 2)
        x = ops.fori_loop(0, 2, lambda i, y: ops.tanh(y @ kernel) + y, x)
        # JAX cannot differentiate a loop whose length depends on the data.
        halved = ops.while_loop(lambda y: ops.max(y) > 0.3, lambda y: y / 2, ops.stop_gradient(x))
        last, every = ops.scan(step, x, ops.convert_to_tensor([1.0, 0.5, 2.0]))
        return last + ops.mean(every, axis=0) + halved


def test_control_flow(distribution):
    def build():
        x = keras.Input((8,))
        return compiled(x, layers.Dense(4)(ControlFlow()(layers.Dense(8)(x))))

    x, y = rows(32)
    x[:8], x[8:16] = np.abs(x[:8]), -np.abs(x[:8])
    assert_fits_alike(*twins(build, distribution), x, y, batch_size=8)


def test_several_inputs_and_outputs_with_sample_weights(distribution):
    def build():
        inputs = {
            "floats": keras.Input((8,), name="floats"),
            "ids": keras.Input((3,), dtype="int32", name="ids"),
        }
        words = layers.Flatten()(layers.Embedding(10, 4)(inputs["ids"]))
        x = layers.Concatenate()([inputs["floats"], words])
        x = layers.Dense(8, "relu", activity_regularizer="l2", kernel_regularizer="l1")(x)
        outputs = {
            "kind": layers.Dense(4, "softmax", name="kind")(x),
            "size": layers.Dense(2, name="size")(x),
        }
        losses = {"kind": "sparse_categorical_crossentropy", "size": "huber"}
        return compiled(
            inputs, outputs, losses, weighted_metrics={"kind": "accuracy", "size": "mae"}
        )

    x = {"floats": normal(22, 8), "ids": integers(10, 22, 3)}
    y = {"kind": integers(4, 22), "size": normal(22, 2)}
    weights = {"kind": np.abs(normal(22)), "size": np.abs(normal(22, seed=3))}
    assert_fits_alike(*twins(build, distribution), x, y, sample_weight=weights, batch_size=8)


def test_class_weights(distribution):
    def build():
        x = keras.Input((8,))
        return compiled(x, layers.Dense(4, "softmax")(x), "sparse_categorical_crossentropy")

    weights = {0: 0.2, 1: 3.0, 2: 1.0, 3: 0.5}
    data = normal(22, 8), integers(4, 22)
    assert_fits_alike(*twins(build, distribution), *data, class_weight=weights, batch_size=8)


def test_mixed_precision_with_loss_scaling(distribution):
    keras.mixed_precision.set_global_policy("mixed_float16")
    # The first steps overflow, and must be skipped alike.
    reference, model = twins(
        lambda: mlp(keras.optimizers.LossScaleOptimizer(adam(), 2.0**20, 3)), distribution
    )
    # Half precision has three digits.
    assert_fits_alike(reference, model, *rows(96), batch_size=8, tolerance=2e-3)
    assert_close(model.optimizer.dynamic_scale, reference.optimizer.dynamic_scale, 0)
    assert float(model.optimizer.dynamic_scale) < 2.0**20


def test_rematerialization(distribution):
    class Block(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((16, 16), name="kernel")

        def call(self, x):
            return x + ops.gelu(x @ self.kernel)

    def build():
        # Keras alone cannot recompute a layer that takes `training`, so the reference does not.
        with keras.RematScope("full" if keras.distribution.distribution() else None):
            recomputed = [Block(), layers.LayerNormalization(), layers.Dense(16)]
            recomputed += [layers.Dropout(0.2), layers.BatchNormalization()]
        return mlp(adam(), *recomputed)

    assert_fits_alike(*twins(build, distribution), *rows(24), batch_size=8)


@pytest.mark.versions
def test_convolution_gradients_do_not_count_replicas():
    def build():
        steps = keras.Input((8, 4))
        x = layers.Conv1D(4, 3, padding="same")(layers.Identity(name="split")(steps))
        x = layers.Conv1D(4, 3, groups=2)(layers.DepthwiseConv1D(3)(x))
        model = keras.Model(steps, x)
        model.compile("sgd", "mse")  # Adam would hide a constant factor.
        return model

    mesh = mesh_of(batch=2, model=2, idle=2)
    reference, model = twins(build, with_rules({"split/output": ("batch", "model")}, mesh))
    x, y = normal(11, 8, 4), normal(11, 4, 4)
    assert_fits_alike(reference, model, x, y, batch_size=8, replicated=True)
