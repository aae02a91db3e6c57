"""Drawn models, meshes, distributions, entry points and row counts give one device's numbers."""

import math
import warnings
from dataclasses import dataclass

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_same_state,
    assert_shards,
    integers,
    mesh_of,
    normal,
    shard_shape,
    twins,
    with_rules,
)
from integration_tests.variants import commit_seed, slow

L = keras.layers
TOKENS, WORDS = 3, 12
TOLERANCE = 1e-4
BLOCKS = {
    "dense": lambda x, width: L.Dense(width, "tanh")(x),
    "dropout": lambda x, width: L.Dropout(0.3)(x),
    # With one or two rows the variance is near zero, and a small epsilon would magnify rounding.
    "batch norm": lambda x, width: L.BatchNormalization(epsilon=0.1)(x),
    "layer norm": lambda x, width: L.LayerNormalization(epsilon=0.1)(x),
    "residual": lambda x, width: x + L.Dense(x.shape[-1])(L.Dense(width, "gelu")(x)),
    "softmax": lambda x, width: L.Softmax()(x),
    "attention": lambda x, width: L.MultiHeadAttention(1 + width % 4, 4)(x, x),
    "convolution": lambda x, width: L.Conv1D(width, 2, padding="same")(x),
}
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05, momentum=0.5),
    "adam": lambda: keras.optimizers.AdamW(0.01, epsilon=1e-2, global_clipnorm=1.0),
}


def with_drawn_rules(a, b):
    rules = {"head/kernel": ("b", None), "first/.*(kernel|embeddings)": (None, ("b", "a"))}
    return with_rules(rules, mesh_of(b=b, a=a), batch_dim_name="a")


def fully_sharded(a, b, **roles):
    return kd.FullyShardedDataParallel(mesh_of(a=a, b=b), **roles)


DISTRIBUTIONS = {
    "data": lambda a, b: kd.DataParallel(mesh_of(a=a * b)),
    "zero": lambda a, b: kd.DataParallel(mesh_of(a=a * b), shard_optimizer=True),
    "rules": with_drawn_rules,
    "fsdp": lambda a, b: fully_sharded(a, b, batch_dim_name=("a", "b")),
    "slices": lambda a, b: fully_sharded(a, b, batch_dim_name="b", extra_data_axis="a"),
    "tensor": lambda a, b: fully_sharded(a, b, batch_dim_name="a", tensor_axis="b"),
    "auto": lambda a, b: kd.AutoParallel(
        mesh_of(a=a, b=b), batch_dim_name="a", hardware=kd.Hardware("1GiB", 1e6, 1e6, 1e7)
    ),
}


def own_compiled_function(model, x, y):
    if not ON_JAX:
        import tensorflow as tf

        return tf.function(lambda x: model(x, training=True))(x)
    import jax

    state = [v.value for v in model.trainable_variables], model.non_trainable_variables
    state = state[0], [v.value for v in state[1]]
    return jax.jit(lambda *given: model.stateless_call(*given, training=True))(*state, x)[0]


ENTRY_POINTS = {
    "fit": lambda model, x, y: model.fit(x, y, 32, 2, shuffle=False, verbose=0).history,
    "evaluate": lambda model, x, y: model.evaluate(x, y, verbose=0),
    "predict": lambda model, x, y: model.predict(x, verbose=0),
    "train_on_batch": lambda model, x, y: model.train_on_batch(x, y),
    "test_on_batch": lambda model, x, y: model.test_on_batch(x, y),
    "predict_on_batch": lambda model, x, y: model.predict_on_batch(x),
    "call": lambda model, x, y: model(x, training=True),
    "own function": own_compiled_function,
}


@dataclass
class Job:
    source: str
    width: int
    blocks: list[tuple[str, int]]
    outputs: int
    optimizer: str
    mesh: tuple[int, int]
    distribution: str
    rows: int

    def model(self):
        if self.source == "tokens":
            inputs = keras.Input((TOKENS,), dtype="int32")
            x = L.Embedding(WORDS, self.width, name="first")(inputs)
        else:
            inputs = keras.Input((TOKENS, 6) if self.source == "sequences" else (6,))
            x = L.Dense(self.width, name="first")(inputs)
        for name, width in self.blocks:
            if len(x.shape) == 3 or name not in ("attention", "convolution"):
                x = BLOCKS[name](x, width)
        model = keras.Model(inputs, L.Dense(self.outputs, name="head")(x))
        losses = keras.losses
        loss = losses.SparseCategoricalCrossentropy(True) if self.source == "tokens" else "mse"
        model.compile(OPTIMIZERS[self.optimizer](), loss)
        return model

    def data(self):
        if self.source == "tokens":
            return integers(WORDS, self.rows, TOKENS), integers(self.outputs, self.rows, TOKENS)
        leading = (self.rows, TOKENS) if self.source == "sequences" else (self.rows,)
        return normal(*leading, 6), normal(*leading, self.outputs, seed=1)


WIDTHS = st.sampled_from([32, 24, 16, 12, 10, 8, 7, 6, 3, 2])
MESHES = [(a, b) for a in range(8, 0, -1) for b in range(1, 9) if 2 <= a * b <= 8]
JOBS = st.builds(
    Job,
    source=st.sampled_from(["vectors", "sequences", "tokens"]),
    width=WIDTHS,
    blocks=st.lists(st.tuples(st.sampled_from(list(BLOCKS)), WIDTHS), max_size=3),
    outputs=WIDTHS,
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    mesh=st.sampled_from(MESHES),
    distribution=st.sampled_from(list(DISTRIBUTIONS)),
    rows=st.integers(1, 12) | st.integers(1, 100),
)


def check(job, entry_point):
    keras.backend.clear_session(free_memory=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kd.LayoutWarning)  # Many drawn widths do not divide.
        reference, model = twins(job.model, DISTRIBUTIONS[job.distribution](*job.mesh))
        results = [ENTRY_POINTS[entry_point](twin, *job.data()) for twin in (model, reference)]
    assert_close(*results, TOLERANCE)
    if reference.optimizer.built:
        assert_same_state(reference, model, TOLERANCE, replicated=True)
    else:
        assert_close(model.get_weights(), reference.get_weights(), TOLERANCE)
    if job.distribution in ("fsdp", "tensor"):
        count = math.prod(job.mesh)
        for weight in model.weights:
            if weight.ndim > 1 and any(size % count == 0 for size in weight.shape):
                assert np.prod(shard_shape(weight)) * count == np.prod(weight.shape), weight.path


@pytest.mark.timeout(3600)
@pytest.mark.slow(only=["400"])
@pytest.mark.parametrize("examples", [6, 400])
def test_drawn_job(examples):
    @hypothesis.seed(commit_seed())
    @hypothesis.settings(max_examples=examples, derandomize=False, database=None)
    @hypothesis.given(JOBS, st.sampled_from(list(ENTRY_POINTS)))
    def run(job, entry_point):
        check(job, entry_point)

    run()


@pytest.mark.parametrize("counts", [(100, 2), pytest.param((4, 6, 34), marks=slow)], ids=str)
@pytest.mark.parametrize("entry_point", ["predict", "predict_on_batch", "own function"])
@pytest.mark.parametrize(
    ("distribution", "mesh", "blocks"),
    [("fsdp", (8, 1), []), ("tensor", (4, 2), []), ("data", (8, 1), [("dropout", 0)])],
)
def test_rows_that_share_a_factor_with_the_mesh(distribution, mesh, blocks, entry_point, counts):
    """XLA splits such a result over a part of an axis, which JAX cannot name."""
    job = Job("vectors", 32, blocks, 10, "sgd", mesh, distribution, 0)
    reference, model = twins(job.model, DISTRIBUTIONS[distribution](*mesh))
    for job.rows in counts:
        assert_close(*(ENTRY_POINTS[entry_point](x, *job.data()) for x in (model, reference)))
    assert_shards(model)
