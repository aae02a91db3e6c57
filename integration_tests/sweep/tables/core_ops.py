"""Cases for control flow, the math functions of `keras.ops`, and `keras.random`."""

import keras
import numpy as np
from keras import ops

from integration_tests.sweep.arrays import (
    FRACTIONS,
    MATRIX,
    POSITIVE,
    SHAPE,
    X,
    Y,
    integers,
    normal,
    weight,
)
from integration_tests.sweep.cases import SEED, call, through
from integration_tests.sweep.tables.numpy_ops import AXES, op

SIGNALS = normal((4, 32))
DISTRIBUTIONS = {
    "beta": (2.0, 3.0),
    "binomial": (10.0, 0.4),
    "gamma": (2.0,),
    "normal": (),
    "randint": (0, 100),
    "truncated_normal": (),
    "uniform": (),
}


def cases():
    yield from _tensors()
    yield from _control_flow()
    yield from _math()
    yield from _random()


def _tensors():
    for dtype in ("float16", "int32", "bool"):
        yield op("cast", np.round(3 * X), dtype)
    yield op("saturate_cast", 200 * X, "uint8")
    yield op("convert_to_numpy", X)
    yield op("convert_to_tensor", X)
    yield through("ops.dtype", "", lambda x: ops.cast(x > 0, ops.dtype(x)) * x, X)
    yield through("ops.is_tensor", "", lambda x: x * float(ops.is_tensor(x)), X)
    yield through("ops.shape", "", lambda x: ops.reshape(x, ops.shape(x)[::-1]), X)
    yield through("ops.stop_gradient", "", lambda x: x * ops.stop_gradient(x), X)
    yield op("rearrange", X, "b t (h d) -> (b h) t d", h=2)
    rows = np.int32([[0, 1], [3, 5], [2, 0], [1, 4]])
    yield op("scatter", rows, normal((4, 8)), SHAPE)
    yield op("scatter_update", X, rows, normal((4, 8)))
    yield op("slice", X, (1, 2, 3), (2, 4, 4))
    yield op("slice", X, (0, 2, 0), (4, 2, 8))
    yield op("slice_update", X, (1, 2, 3), normal((2, 4, 4)))
    yield op("slice_update", X, (0, 2, 0), normal((4, 1, 8)))
    for axis in AXES:
        yield op("unstack", X, axis=axis)


def _control_flow():
    for axis in AXES:
        yield op("associative_scan", ops.add, X, axis=axis)
    yield through("ops.cond", "true branch", _branch_on_mean, POSITIVE)
    yield through("ops.cond", "false branch", _branch_on_mean, -POSITIVE)
    yield through("ops.switch", "", _switch_on_count, X)
    yield through("ops.fori_loop", "", _three_layers, X, weight(8, 8))
    yield through("ops.while_loop", "counted", _counted_loop, X)
    yield through("ops.while_loop", "until small", _halve_until_small, X)
    yield op("map", ops.softmax, X)
    yield op("vectorized_map", ops.softmax, X)
    yield op("scan", _accumulate, normal((6, 8)), X)
    yield op("scan", _accumulate, normal((6, 8)), X, reverse=True)
    yield through("ops.custom_gradient", "", _square_with_custom_gradient, X)
    yield through("ops.grad", "", lambda x: ops.grad(lambda y: ops.sum(ops.sin(y) * y))(x), X)


def _branch_on_mean(x):
    return ops.cond(ops.mean(x) > 0, lambda: ops.sin(x), lambda: x * ops.sum(x, axis=0))


def _switch_on_count(x):
    index = ops.sum(ops.cast(x > 0, "int32")) % 3
    return ops.switch(index, [ops.sin, ops.tanh, ops.square], x)


def _three_layers(x, kernel):
    return ops.fori_loop(0, 3, lambda _, y: ops.tanh(ops.matmul(y, kernel)), x)


def _counted_loop(x):
    return ops.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, ops.sin(y) + x), (0, x))


def _halve_until_small(x):
    return ops.while_loop(lambda y: ops.max(y) > 0.5, lambda y: (y / 2,), (x,))


def _accumulate(carry, x):
    carry = ops.tanh(carry + x)
    return carry, carry * x


def _square_with_custom_gradient(x):
    @ops.custom_gradient
    def square(y):
        def gradient(*args, upstream=None):
            return (args[0] if upstream is None else upstream) * ops.cos(y)

        return y * y, gradient

    return square(x)


def _math():
    for name in ("erf", "erfc", "erfinv", "lgamma", "rsqrt"):
        yield op(name, FRACTIONS)
    for name in ("fft", "fft2", "ifft2", "irfft"):
        yield op(name, (X, Y))
    for name in ("segment_max", "segment_min", "segment_prod", "segment_sum"):
        yield op(name, X, np.int32([1, 0, 0, 1]), num_segments=2)
    for axis in (*AXES, None):
        yield op("logsumexp", X, axis=axis)
    yield op("cdist", X, normal((4, 10, 8)))
    yield op("extract_sequences", SIGNALS, 8, 4)
    yield op("gammainc", POSITIVE, FRACTIONS)
    yield op("in_top_k", integers(0, 6, (4,)), MATRIX, 3)
    yield op("istft", (normal((4, 6, 5)), normal((4, 6, 5), 1)), 8, 4, 8)
    yield op("rfft", X)
    yield op("stft", SIGNALS, 8, 4, 8)
    yield op("top_k", X, 3)
    yield op("view_as_complex", normal((4, 6, 2)))
    yield op("view_as_real", (X + 1j * Y).astype("complex64"))


def _random():
    for name, parameters in DISTRIBUTIONS.items():
        yield through(f"random.{name}", "times x", _times_sample, X, name, parameters)
    yield call("random.categorical", MATRIX, 8, seed=SEED)
    yield call("random.dropout", X, 0.4, seed=SEED)
    yield call("random.dropout", X, 0.4, noise_shape=(4, 1, 8), seed=SEED)
    for axis in range(3):
        yield call("random.shuffle", X, axis=axis, seed=SEED)
    yield through("random.SeedGenerator", "two draws", _drop_twice, X)


def _times_sample(x, name, parameters):
    sample = getattr(keras.random, name)(ops.shape(x), *parameters, seed=SEED)
    return x * ops.cast(sample, "float32")


def _drop_twice(x):
    generator = keras.random.SeedGenerator(SEED)
    return [keras.random.dropout(x, 0.4, seed=generator) for _ in range(2)]
