"""Manual regions, against the same mathematics on one device."""

import gc

import keras
import numpy as np
import pytest
from keras import ops

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    mesh_of,
    normal,
    rows,
    shard_shape,
    twins,
    with_rules,
)

enable, disable = kd.enable_manual_sharding, kd.disable_manual_sharding
collectives = kd.collectives
ALL = ("batch", "model")


@pytest.fixture
def distribution():
    with (distribution := with_rules({})).scope():
        yield distribution


def value_and_gradient(function, x):
    """The gradient is that of a weighted sum of the result."""

    def total(x):
        y = function(x)
        return ops.sum(y * normal(*y.shape, seed=5)), y

    if ON_JAX:
        import jax

        gradient, y = jax.jit(jax.grad(total, has_aux=True))(x)
        return y, gradient
    import tensorflow as tf

    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss, y = total(x)
    return y, tf.convert_to_tensor(tape.gradient(loss, x))


def in_groups(x, axes, exchange):
    """`x` has a row for each device. `exchange` maps a group's list of tensors to another."""
    groups = {"model": [[0, 1], [2, 3]], ALL: [[0, 1, 2, 3]], ALL[::-1]: [[0, 2, 1, 3]]}[axes]
    results = {}
    for group in groups:
        results.update(zip(group, exchange([x[device] for device in group]), strict=True))
    return ops.stack([results[device] for device in range(4)])


def reduced(name):
    return lambda xs: [getattr(ops, name)(ops.stack(xs), 0)] * len(xs)


EXCHANGES = {
    **{
        op: (lambda x, axes, op=op: collectives.all_reduce(x, axes, op), reduced(op))
        for op in ("sum", "mean", "max", "min")
    },
    "all_gather": (
        lambda x, axes: collectives.all_gather(x, axes, -1),
        lambda xs: [ops.concatenate(xs, 1)] * len(xs),
    ),
    "reduce_scatter": (collectives.reduce_scatter, lambda xs: ops.split(sum(xs), len(xs))),
    **{
        f"all_to_all_{dim}": (
            lambda x, axes, dim=dim: collectives.all_to_all(x, axes, 0, dim),
            lambda xs, dim=dim: [
                ops.concatenate([ops.split(x, len(xs))[i] for x in xs], dim) for i in range(len(xs))
            ],
        )
        for dim in (0, 1)
    },
    "permute": (
        lambda x, axes: collectives.permute(x, axes, [(0, 1)]),
        lambda xs: [xs[0] * (i == 1) for i in range(len(xs))],
    ),
    "axis_index": (
        lambda x, axes: x * ops.cast(collectives.axis_index(axes), "float32"),
        lambda xs: [x * i for i, x in enumerate(xs)],
    ),
}


@pytest.mark.parametrize("axes", ["model", ALL[::-1]], ids=str)
@pytest.mark.parametrize("name", EXCHANGES)
def test_collective_and_its_gradient(name, axes, distribution):
    ours, plain = EXCHANGES[name]
    x = np.round(normal(4, 4, 3))  # With ties for the maximum.

    def region(x):
        y = ours(enable(x, (ALL,))[0], axes)
        return disable(y[None], (ALL,), (4, *y.shape))

    expected = value_and_gradient(lambda x: in_groups(x, axes, plain), x)
    assert_close(value_and_gradient(region, x), expected)


def test_inputs_of_every_kind_and_several_outputs(distribution):
    x, table = normal(4, 6), normal(6, 2, seed=1)
    weight, gain = keras.Variable(table), keras.Variable(np.float32(3))
    local = enable(x, ALL)
    assert local.shape == (2, 3)
    product = local @ enable(weight, ("model",))
    first = disable(gain * collectives.all_reduce(product, "model"), ("batch",), (4, 2))
    shift = ops.cast(collectives.axis_index("batch"), "float32")
    mixed = np.float32([1, 2, 3]) * local + ops.ones((3,)) * local + shift
    second = disable(mixed, ALL, (None, 6))
    expected = x * np.tile([2, 3, 4], 2) + np.repeat([0, 1], 2)[:, None]
    assert_close((first, second), (3 * x @ table, expected))
    assert (shard_shape(first), shard_shape(second)) == ((2, 2), (2, 3))


def test_mesh_argument_needs_no_distribution():
    mesh, x = mesh_of(one=1, ring=4), normal(8)
    local = enable(x, (("one", "ring"),), mesh=mesh)
    total = collectives.all_reduce(local, ("one", "ring"))
    assert_close(disable(total, (), (2,), mesh=mesh), x.reshape(4, 2).sum(0))


@keras.saving.register_keras_serializable("manual_test")
class Block(keras.layers.Layer):
    """Each kind computes the same with and without a distribution."""

    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind, self.inner = kind, keras.layers.Dense(8, "tanh")

    def build(self, shape):
        self.up, self.down = self.add_weight((8, 12)), self.add_weight((12, 8))
        self.experts = self.add_weight((2, 8, 8))
        self.inner.build(shape)

    def call(self, x):
        x = self.inner(x) + 0 * (ops.sum(self.up) + ops.sum(self.down) + ops.sum(self.experts))
        is_plain = keras.distribution.distribution() is None
        return getattr(self, f"{self.kind}_{'plain' if is_plain else 'manual'}")(x)

    def pair_plain(self, x):
        return self.inner(ops.relu(x @ self.up) @ self.down)

    def pair_manual(self, x):
        hidden = ops.relu(enable(x, ("batch",)) @ enable(self.up, (None, "model")))
        y = collectives.all_reduce(hidden @ enable(self.down, ("model",)), "model")
        return disable(self.inner(y), ("batch",), (None, 8))

    def experts_plain(self, x):
        gates = ops.one_hot(ops.argmax(x[:, :2], -1), 2)
        return ops.einsum("te,td,edf->tf", gates, x, self.experts)

    def experts_manual(self, x):
        tokens = enable(x, (ALL,))
        gates = ops.one_hot(ops.argmax(tokens[:, :2], -1), 2)
        sent = collectives.all_to_all(ops.einsum("te,td->etd", gates, tokens), "model", 0, 1)
        done = ops.reshape(sent, (2 * tokens.shape[0], 8)) @ enable(self.experts, ("model",))[0]
        back = collectives.all_to_all(done[None], "model", 1, 0)
        return disable(ops.sum(back, 0), (ALL,), ops.shape(x))

    def ring_plain(self, x):
        return ops.tanh(x @ ops.transpose(x)) @ x

    def ring_manual(self, x):
        own = enable(x, (ALL,))

        def visit(_, state):
            total, other = state
            total += ops.tanh(own @ ops.transpose(other)) @ other
            return total, collectives.permute(other, ALL, [(i, (i + 1) % 4) for i in range(4)])

        total, _ = ops.fori_loop(0, 4, visit, (ops.zeros_like(own), own))
        return disable(total, (ALL,), (None, 8))


def compiled(inputs, outputs):
    model = keras.Model(inputs, keras.layers.Dense(4)(outputs))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def with_block(kind):
    inputs = keras.Input((8,))
    return compiled(inputs, Block(kind)(inputs))


@pytest.mark.slow(but=["experts"], on="jax")
@pytest.mark.slow(but=["ring"], on="tensorflow")
@pytest.mark.parametrize("kind", ["pair", "experts", "ring"])
def test_layer_with_a_region_trains_to_one_devices_numbers(kind):
    reference, model = twins(lambda: with_block(kind), with_rules({}))
    x, y = rows(20)
    assert_fits_alike(reference, model, x, y, batch_size=8, tolerance=1e-4, replicated=True)
    if kind == "pair":
        for use in (lambda m: m.evaluate(x, y, 8, verbose=0), lambda m: m.predict(x, 8, verbose=0)):
            assert_close(use(model), use(reference), 1e-4)
        with pytest.raises(ValueError, match=r"does not divide 3.*short last batch.*drop"):
            model.fit(x[:3], y[:3], verbose=0)
        assert_close(model(x), reference(x), 1e-4)


def functional():
    inputs, table = keras.Input((8,)), keras.Variable(normal(8, 6), name="table")
    dense, shift = keras.layers.Dense(5, "tanh"), normal(6, seed=3)
    if keras.distribution.distribution() is None:
        first = keras.layers.Dense(6, use_bias=False)
        first.build((None, 8))
        first.set_weights([table.numpy()])
        return compiled(inputs, dense(first(inputs) + shift))
    local = enable(inputs, ALL)
    assert local.shape == (None, 4)
    part = local @ (1.0 * enable(table, ("model",))) + shift / 2
    y = dense(collectives.all_reduce(part, "model"))
    return compiled(inputs, disable(y, ("batch",), (None, 5)))


@pytest.mark.versions
def test_region_of_a_functional_model_trains_saves_and_loads(tmp_path):
    reference, model = twins(functional, with_rules({}))
    x, y = rows(12)
    assert_fits_alike(reference, model, x, y, batch_size=8, replicated=True)
    model.save(tmp_path / "m.keras")
    with with_rules({}, mesh_of(batch=4, model=2)).scope():
        elsewhere = keras.saving.load_model(tmp_path / "m.keras")
    for loaded in (elsewhere, keras.saving.load_model(tmp_path / "m.keras")):
        assert_close(loaded.predict(x, verbose=0), reference.predict(x, verbose=0))


def test_sublayers_with_state_loops_and_masks(distribution):
    x = normal(4, 3, 64) + 2
    x[:, 2] = 0
    norm, lstm = keras.layers.BatchNormalization(momentum=0.0), keras.layers.LSTM(2)
    masking, local = keras.layers.Masking(), enable(x, ("batch",))
    norm(local, training=True)
    assert_close(norm.moving_mean, x.mean((0, 1)))
    assert_close(disable(lstm(masking(local)), ("batch",), (4, 2)), lstm(x[:, :2]))
    dropout = keras.layers.Dropout(0.5)
    kept = [disable(dropout(local, training=True), ("batch",), x.shape) for _ in range(2)]
    first, second = (ops.convert_to_numpy(y) != 0 for y in kept)
    assert (first[:2] != first[2:]).any()
    assert (first != second).any()


class Leaky(keras.layers.Layer):
    def call(self, x):
        return 2 * enable(x, ("batch",))


def symbolic_leak(_):
    inputs = keras.Input((4,))
    return keras.Model(inputs, enable(inputs, ("batch",)) + 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: disable(enable(x, ALL), ALL, (4, 8)), r"\(4, 8\).*make up \(4, 4\)"),
        (lambda x: disable(enable(x, ALL), ALL, (4,)), "full_shape is"),
        (lambda x: enable(x[:, :3], ALL), "dimension 1 .* does not divide 3"),
        (lambda x: enable(x, ("rows",)), "'rows'.*batch"),
        (lambda x: collectives.all_gather(enable(x, ALL), "rows"), "'rows'.*batch"),
        (lambda x: collectives.all_reduce(x, "model"), "only inside a manual region"),
        (lambda x: (gc.collect(), collectives.axis_index("model")), "only inside a manual region"),
        (lambda x: collectives.reduce_scatter(enable(x, ALL), ALL), "does not divide 2"),
        (lambda x: collectives.permute(enable(x, ALL), "model", [(0, 1), (1, 1)]), "twice"),
        (lambda x: disable(enable(x, ALL), ("batch",), (4, 2)), r"replicated over \['model'\]"),
        (lambda x: disable(x, ALL, (8, 8)), "needs a local tensor"),
        (lambda x: enable(enable(x, ALL), ALL), "do not nest"),
        (lambda x: np.asarray(enable(x, ALL)), "disable_manual_sharding"),
        (lambda x: Leaky()(x), "disable_manual_sharding"),
        (lambda x: Leaky()(keras.Input((4,))), "disable_manual_sharding"),
        (symbolic_leak, "disable_manual_sharding"),
    ],
)
def test_mistake_is_explained(mistake, message, distribution):
    with pytest.raises(ValueError, match=message):
        mistake(normal(4, 4))
