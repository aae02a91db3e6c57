"""Microbatches' gradients cross a plain data axis once a step, whatever computes them."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_dist as kd
from integration_tests.parity import ON_JAX, assert_fits_alike, integers, mesh_of, normal, twins

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")


def sequential(shape, *inner):
    model = keras.Sequential([keras.Input(shape), *inner])
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model


def blocks():
    stack = [keras.Sequential([layers.Dense(64, "relu"), layers.Dense(32)]) for _ in range(3)]
    return sequential((32,), *stack)


def language_model(words=8192, experts=False, dtype="float32"):
    tokens, table = keras.Input((32,), dtype="int32"), layers.ReversibleEmbedding(words, 32)
    inner = kd.layers.MixtureOfExperts(4, 2, 64) if experts else layers.Dense(512, dtype=dtype)
    model = keras.Model(tokens, table(layers.Dense(32)(inner(table(tokens))), reverse=True))
    model.compile(keras.optimizers.SGD(0.1, 0.9), losses.SparseCategoricalCrossentropy(True))
    return model


class Derived(layers.Layer):
    """Its kernel is a normalized, masked and sliced product of weights, and it has a branch."""

    def build(self, shape):
        self.left, self.right = self.add_weight((32, 16)), self.add_weight((16, 64))
        self.other = self.add_weight((32, 32))

    def call(self, x):
        kernel = self.left @ self.right
        kernel = kernel / ops.norm(kernel, axis=0) * np.tri(32, 64, 32, dtype="float32")
        x = (x @ kernel[:, :32]) * (x @ kernel[:, 32:])
        return ops.cond(ops.sum(self.other**2) > 0, lambda: x @ self.other, lambda: x)

    def compute_output_shape(self, shape):
        return shape


def mixed():
    return sequential((4, 8), layers.Conv1D(32, 2), layers.SimpleRNN(32), Derived())


def recurrent():
    both_ways = layers.Bidirectional(layers.GRU(16, return_sequences=True, reset_after=False))
    return sequential((4, 8), both_ways, layers.LSTM(32))


def images():
    stack = layers.Conv2D(16, 3), layers.DepthwiseConv2D(3), layers.Conv2DTranspose(32, 1)
    return sequential((6, 6, 4), *stack, layers.GlobalAveragePooling2D())


class Clipping(keras.Sequential):
    def train_step(self, *given):
        def clipped(gradients):
            norm = ops.sqrt(sum(ops.sum(ops.square(x)) for x in gradients))
            return [x * ops.minimum(1.0, 0.01 / norm) for x in gradients]

        x, y = given[-1][:2]
        if not ON_JAX:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, y, self(x))
            gradients = clipped(tape.gradient(loss, self.trainable_variables))
            self.optimizer.apply(gradients, self.trainable_variables)
            return {"own": loss}
        import jax

        weights, fixed, slots, metrics = given[0]
        (loss, _), gradients = jax.value_and_grad(self.compute_loss_and_updates, has_aux=True)(
            weights, fixed, metrics, x, y, None
        )
        weights, slots = self.optimizer.stateless_apply(slots, clipped(gradients), weights)
        return {"own": loss}, (weights, fixed, slots, metrics)


def clipping():
    model = Clipping(blocks().layers)
    model.build((None, 32))
    model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
    return model


def float8():
    """It has no biases, whose gradients Keras rounds to bfloat16."""
    policy = keras.dtype_policies.QuantizedFloat8DTypePolicy("float8", "float32", 4)
    options = {"use_bias": False, "dtype": policy}
    return sequential((32,), layers.Dense(64, "relu", **options), layers.Dense(32, **options))


def replicas(sizes=None, **options):
    mesh, axes = mesh_of(data=2, fsdp=2, **sizes or {}), {f"{x}_axis": x for x in sizes or ()}
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", microbatches=4, **axes, **options
    )


def planned():
    mesh = mesh_of(data=2, model=2)
    pinned = kd.LayoutMap(mesh)
    pinned[".*kernel"] = (None, "model")
    return kd.AutoParallel(mesh, batch_dim_name="data", layout_map=pinned, microbatches=4)


CASES = {
    "remat": (blocks, lambda: replicas(remat="full"), 32),
    "plain": (blocks, lambda: replicas(remat=None), 32),
    "own clipping": (clipping, lambda: replicas(remat="full"), 32),
    "tied head": (language_model, lambda: replicas(fused_loss=True), 32),
    "sharded head": (language_model, lambda: replicas({"tensor": 2}, fused_loss=True), 32),
    "experts": (lambda: language_model(16, experts=True), lambda: replicas({"expert": 2}), 32),
    "uneven experts": (lambda: language_model(16, experts=True), replicas, 24),
    "half precision": (lambda: language_model(16, dtype="mixed_bfloat16"), replicas, 32),
    "uneven loops and branches": (mixed, replicas, 24),
    "two sizes": (mixed, replicas, 13),
    "recurrent": (recurrent, replicas, 32),
    "images": (images, replicas, 32),
    "float8": (float8, replicas, 32),
    "planned": (lambda: sequential((32,), layers.Dense(64), layers.Dense(32)), planned, 32),
}


@pytest.mark.versions(only=["uneven loops and branches"])
@pytest.mark.slow(but=["tied head", "uneven loops and branches", "float8", "planned"])
@pytest.mark.parametrize("name", CASES)
def test_gradients_cross_the_data_axis_once(name):
    build, distribution, count = CASES[name]
    reference, model = twins(build, distribution())
    x, y = normal(count, *reference.input_shape[1:]), normal(count, 32, seed=1)
    if reference.inputs[0].dtype == "int32":
        x = y = integers(16, count, 32)
    report = kd.dry_run(build, x, y, distribution=distribution(), verbose=False)
    sums = (each for each in report.collectives if each.kind in ("all-reduce", "reduce-scatter"))
    crossing = sum(each.bytes for each in sums if "data" in each.axes)
    assert 0.9 < crossing / report.weight_bytes < 1.1
    tolerance = 0.01 if name == "half precision" else 1e-5
    assert_fits_alike(reference, model, x, y, tolerance=tolerance, epochs=2)


@pytest.mark.slow(on="tensorflow")
def test_plan_with_no_room_for_each_replicas_sums_says_so():
    def train(limit):
        pinned = kd.LayoutMap(mesh := mesh_of(data=4))
        pinned[".*(kernel|bias)"] = ()
        options = {"layout_map": pinned, "memory_limit": limit, "remat": None}
        with kd.AutoParallel(mesh, batch_dim_name="data", microbatches=4, **options).scope():
            model = sequential((32,), layers.Dense(256), layers.Dense(32))
        model.train_on_batch(normal(32, 32), normal(32, 32))

    with pytest.raises(ValueError, match="No plan fits") as refusal:
        train(1000)
    with pytest.warns(kd.LayoutWarning, match="in each of its 4 microbatches"):
        train(refusal.value.needed + 1)
