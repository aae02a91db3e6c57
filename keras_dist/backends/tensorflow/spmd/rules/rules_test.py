"""Every op that has a rule runs sharded here, and matches one device in values and gradients."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import keras_dist as kd
from keras_dist.backends.tensorflow import execution
from keras_dist.backends.tensorflow.spmd.opdefs import op_def
from keras_dist.backends.tensorflow.spmd.rules import elementwise
from keras_dist.backends.tensorflow.spmd.rules.rule import RULES

R = tf.raw_ops
RNG = np.random.default_rng(0)


def floats(*shape, low=-2.0, high=2.0):
    return RNG.uniform(low, high, shape).astype("float32")


def ints(high, *shape, low=0):
    return RNG.integers(low, high, shape).astype("int32")


X, Y, UNIT = floats(4, 6, 8), floats(4, 6, 8), floats(4, 6, 8, low=0.1, high=0.9)
Z = (X + 1j * Y).astype("complex64")
N = ints(9, 4, 6, 8, low=1)
IMAGES, VOLUMES, RGB = (
    floats(4, 6, 6, 8),
    floats(4, 4, 4, 4, 2),
    floats(4, 6, 6, 3, low=0.1, high=0.9),
)
SQUARES = floats(4, 2, 6, 6) + 6 * np.eye(6, dtype="float32")
POSITIVE = SQUARES @ SQUARES.swapaxes(-1, -2)


def raw(name):
    """The op with its inputs in order."""
    op = getattr(R, name)
    names = [arg.name for arg in op_def(name).input_arg]
    return lambda *args: op(**dict(zip(names, args, strict=True)))


def together(*functions):
    return lambda *args: [function(*args) for function in functions]


_INTEGER = {
    "Invert",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
    "LeftShift",
    "RightShift",
    "TruncateDiv",
}
_COMPLEX = {"Angle", "ComplexAbs", "Conj", "Imag", "Real"}
_SPECIAL = {
    "Acosh",
    "Cast",
    "Polygamma",
    "Mod",
    "TruncateMod",
    "LogicalNot",
    "LogicalAnd",
    "LogicalOr",
}
_GENERAL = _INTEGER | _COMPLEX | _SPECIAL


def each(names):
    return together(*(raw(name) for name in sorted(names)))


def pooled(x):
    pools = (tf.nn.max_pool, tf.nn.avg_pool)
    return [pool(x, 2, 2, padding) for pool in pools for padding in ("SAME", "VALID")]


def resized(x):
    legacy = tf.compat.v1.image
    methods = ("bilinear", "nearest", "bicubic", "lanczos3")
    return [tf.image.resize(x, (9, 4), m) for m in methods] + [
        tf.stop_gradient(legacy.resize_area(x, (3, 3)))
    ]


def convolved(x, kernel):
    options = ({}, {"strides": 2}, {"dilations": 2})[: 3 if len(x.shape) == 4 else 2]
    return [tf.nn.convolution(x, kernel, padding="SAME", **option) for option in options]


def drawn(x):
    seed = [1, 2]
    draws = (
        tf.random.stateless_uniform,
        tf.random.stateless_normal,
        tf.random.stateless_truncated_normal,
    )
    whole_numbers = tf.random.stateless_uniform(x.shape, seed, 0, 99, tf.int32)
    return [x * draw(x.shape, seed) for draw in draws] + [x * tf.cast(whole_numbers, "float32")]


def decomposed(x):
    frozen = tf.stop_gradient(x)
    return [
        *map(tf.abs, tf.linalg.qr(x)),
        tf.linalg.svd(x, compute_uv=False),
        tf.linalg.eigvalsh(x),
        tf.linalg.eig(frozen)[0],
        tf.linalg.cholesky(x),
        *tf.linalg.lu(frozen),
        tf.linalg.inv(x),
        tf.linalg.det(x / 36),
        *tf.linalg.slogdet(x),
    ]


# For each case: a function, and its inputs. Inputs are sharded in every way that fits.
CASES = {
    "unary": (each(set(elementwise.UNARY) - _GENERAL), UNIT),
    "unary-special": (lambda x: [tf.acosh(x + 1), tf.cast(x, "float64"), ~(x > 0.5)], UNIT),
    "unary-complex": (each(_COMPLEX), Z),
    "binary": (each(set(elementwise.BINARY) - _GENERAL), UNIT, floats(6, 1, low=0.5)),
    "binary-integer": (each(_INTEGER - {"Invert"} | {"Mod", "TruncateMod"}), N, ints(4, 8, low=1)),
    "binary-special": (
        lambda x, y: [(x > 0) & (y > 0), (x > 0) | (y > 0), tf.math.polygamma(1.0, x * x + 1)],
        X,
        Y,
    ),
    "saturating-gradients": (each(("EluGrad", "SeluGrad")), X, Y),
    "invert": (raw("Invert"), N),
    "n-ary": (
        lambda x, y: [tf.add_n([x, y, x]), tf.where(x > 0, x, y[0]), tf.clip_by_value(x, -1, 1)],
        X,
        Y,
    ),
    "clip": (
        lambda x: tf.stop_gradient(R.ClipByValue(t=x, clip_value_min=0.0, clip_value_max=1.0)),
        X,
    ),
    "select": (lambda c, x: R.Select(condition=c > 0, x=x, y=-x), floats(4), X),
    "bits": (
        lambda x: [
            tf.bitcast(x, "int32"),
            tf.bitcast(x, "uint8"),
            R.Bucketize(input=x, boundaries=[0.0, 1.0]),
        ],
        X,
    ),
    "bias": (
        lambda x, b: [tf.nn.bias_add(x, b), tf.nn.bias_add(tf.transpose(x, (0, 2, 1)), b, "NCW")],
        X,
        floats(8),
    ),
    "reductions": (
        lambda x: [
            reduce(x, axis, keepdims)
            for reduce in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
            for axis, keepdims in ((None, False), (0, True), ((1, -1), False))
        ],
        X,
    ),
    "product": (lambda x: [tf.reduce_prod(x, 0), tf.reduce_prod(x, -1), tf.nn.l2_loss(x)], X),
    "exact-reductions": (
        lambda n: [tf.reduce_mean(n, (0, 2)), tf.reduce_all(n > 1, 0), tf.reduce_any(n > 7, -1)],
        N,
    ),
    "along-an-axis": (
        lambda x: [
            function(x, axis=axis)
            for function in (
                tf.argmax,
                tf.argmin,
                tf.cumsum,
                tf.math.cumprod,
                tf.math.cumulative_logsumexp,
            )
            for axis in (0, -1)
        ],
        UNIT,
    ),
    "rows": (
        lambda x: [
            tf.nn.softmax(x),
            tf.nn.log_softmax(x),
            *tf.math.top_k(x, 3),
            R.NthElement(input=x, n=2),
        ],
        X,
    ),
    "cross-entropy": (
        lambda x, labels: [
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x),
            tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, 8), x),
            tf.math.in_top_k(labels, x, 3),
        ],
        floats(12, 8),
        ints(8, 12),
    ),
    "search": (
        lambda x, y: [tf.searchsorted(x, y, side) for side in ("left", "right")],
        np.sort(floats(4, 8)),
        floats(4, 6),
    ),
    "cross": (tf.linalg.cross, floats(4, 6, 3), floats(4, 6, 3)),
    "fourier": (each(("FFT", "IFFT", "FFT2D", "IFFT2D", "FFT3D", "IFFT3D")), Z.reshape(4, 6, 2, 4)),
    "real-fourier": (
        lambda x: [
            tf.signal.irfft(tf.signal.rfft(x) * 2),
            tf.signal.irfft2d(tf.signal.rfft2d(x) * 2),
        ],
        X,
    ),
    "decompositions": (decomposed, POSITIVE),
    "solvers": (together(tf.linalg.solve, tf.linalg.triangular_solve), SQUARES, floats(4, 2, 6, 2)),
    "diagonals": (
        lambda x, d: [
            tf.linalg.band_part(x, 1, 0),
            tf.linalg.diag_part(x),
            tf.linalg.diag(d, k=1),
            tf.linalg.set_diag(x, d),
        ],
        X,
        floats(4, 6),
    ),
    "colours": (
        lambda x: [
            tf.image.rgb_to_hsv(x),
            *map(
                tf.stop_gradient,
                (
                    tf.image.hsv_to_rgb(x),
                    tf.image.adjust_hue(x, 0.2),
                    tf.image.adjust_saturation(x, 0.5),
                    tf.image.adjust_contrast(x, 2.0),
                ),
            ),
        ],
        RGB,
    ),
    "matmul": (lambda a, b: [a @ b, tf.matmul(b, a, True, True)], floats(4, 8), floats(8, 6)),
    "batch-matmul": (
        lambda a, b: [a @ b, R.BatchMatMulV3(x=b, y=a, Tout="float32", adj_x=True, adj_y=True)],
        floats(4, 2, 6, 8),
        floats(2, 8, 4),
    ),
    "einsum": (
        lambda a, b: [
            tf.einsum(e, a, b) for e in ("btd,dhk->bthk", "...d,dhk->...k", "btd,dtb->d")
        ],
        X,
        floats(8, 6, 4),
    ),
    "einsum-diagonal": (lambda a: tf.einsum("bii->bi", a), floats(4, 6, 6)),
    "reshape": (
        lambda x: [
            *(
                tf.reshape(x, shape)
                for shape in ([-1], [24, 8], [4, 48], [2, 2, 6, 2, 4], [6, 4, 8], [3, 64])
            ),
            tf.squeeze(tf.expand_dims(x, 1) * 2),
        ],
        X,
    ),
    "transpose": (
        lambda z: [tf.transpose(z, (2, 0, 1)), tf.transpose(z, (0, 2, 1), conjugate=True)],
        Z,
    ),
    "join": (
        lambda x, y: [join([x, y], axis) for join in (tf.concat, tf.stack) for axis in (0, -1)],
        X,
        Y,
    ),
    "part": (lambda x: [*tf.split(x, 2, 0), *tf.split(x, [3, 5], -1), *tf.unstack(x, axis=1)], X),
    "reorder": (
        lambda x, n: [tf.reverse(x, [0]), tf.roll(x, 3, -1), tf.reverse_sequence(x, n, seq_axis=1)],
        X,
        ints(7, 4),
    ),
    "pad": (
        lambda x: [
            tf.pad(x, [[1, 1], [0, 0], [0, 0]]),
            tf.pad(x, [[0, 0], [0, 0], [0, 2]], constant_values=3.0),
            tf.pad(x, [[0, 0], [2, 1], [0, 0]], "REFLECT"),
        ],
        X,
    ),
    "expand": (
        lambda x, y: [
            x * tf.fill(x.shape, tf.reduce_max(y)),
            x * tf.broadcast_to(y, x.shape),
            x * tf.tile(y[None], [4, 1, 8]),
            tf.tile(x, [2, 1, 1]),
        ],
        X,
        floats(6, 1),
    ),
    "slice": (
        lambda x, i: [
            tf.slice(x, [1, 0, 2], [2, -1, 5]),
            tf.slice(x, [0, i[0], 0], [4, 2, 8]),
            x[:, i[1]],
            x[:, i[0] :],
            tf.stop_gradient(xla.dynamic_slice(x, [0, i[0], 0], [4, 2, 8])),
            tf.stop_gradient(xla.dynamic_update_slice(x, -x[:, :2], [0, i[1], 0])),
        ],
        X,
        ints(4, 2),
    ),
    "strided-slice": (
        lambda x: [
            x[:, ::-1],
            x[::-1],
            x[:, None],
            x[..., 1:7:2],
            x[-1],
            x[0:4, ..., None, 3:],
            x[:9, 5, -3:],
            x[2:2],
        ],
        X,
    ),
    "gather": (lambda x, i: [tf.gather(x, i, axis=axis) for axis in (0, 1, -1)], X, ints(4, 2, 6)),
    "batch-gather": (
        lambda x, i: [tf.gather(x, i, axis=a, batch_dims=1) for a in (1, 2)],
        X,
        ints(6, 4, 2),
    ),
    "segments": (
        lambda table, x, i: table + tf.math.unsorted_segment_sum(x, i, 12),
        floats(12, 8),
        X,
        ints(12, 4, 6, low=-1),
    ),
    "coordinates": (
        lambda x, i, rows: [
            tf.gather_nd(x, i),
            tf.scatter_nd(i, rows, x.shape),
            tf.tensor_scatter_nd_add(x, i, rows),
            tf.tensor_scatter_nd_update(x, i, rows),
        ],
        X,
        np.array([[0, 1], [3, 5], [2, 2], [1, 0]], "int32"),
        floats(4, 8),
    ),
    "one-hot": (lambda n: [tf.one_hot(n, 10), tf.one_hot(n, 10, axis=1)], N),
    "convolution": (convolved, IMAGES, floats(3, 3, 8, 4)),
    "convolution-3d": (convolved, VOLUMES, floats(2, 2, 2, 2, 4)),
    "grouped-convolution": (
        tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), jit_compile=True),
        IMAGES,
        floats(3, 3, 4, 4),
    ),
    "depthwise": (
        lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"),
        IMAGES,
        floats(3, 3, 8, 2),
    ),
    "one-channel-and-one-image": (
        lambda y, x, k: [
            y * tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"),
            tf.batch_to_space(y, [2, 2], [[0, 0], [0, 0]]),
        ],
        IMAGES,
        floats(4, 6, 6, 1),
        floats(3, 3, 1, 8),
    ),
    "pooling": (pooled, IMAGES),
    "pooling-3d": (pooled, VOLUMES),
    "resize": (resized, IMAGES),
    "per-image": (
        lambda x: [
            tf.nn.depth_to_space(x, 2),
            tf.nn.space_to_depth(x, 2),
            tf.nn.local_response_normalization(x, 2),
            tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID"),
            tf.space_to_batch(x, [3, 1], [[0, 0], [1, 1]]),
        ],
        IMAGES,
    ),
    "volume-patches": (
        lambda x: tf.extract_volume_patches(x, [1, 2, 2, 2, 1], [1] * 5, "VALID"),
        VOLUMES,
    ),
    "projective": (
        lambda x, t: tf.stop_gradient(
            R.ImageProjectiveTransformV3(
                images=x,
                transforms=t / 20 + [1, 0, 0, 0, 1, 0, 0, 0],
                output_shape=[6, 6],
                fill_value=0.0,
                interpolation="BILINEAR",
            )
        ),
        IMAGES,
        floats(4, 8),
    ),
    "random": (drawn, floats(6, 5, 6)),
}
_ran_sharded = {}


def with_gradients(function):
    def run(*args):
        inputs = [x for x in args if x.dtype.is_floating or x.dtype.is_complex]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.nest.flatten(function(*args))
            inexact = [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex]
            # A weight that depends on the result makes every element's cotangent differ.
            terms = [
                tf.reduce_sum(tf.cast(tf.math.real(y * tf.stop_gradient(tf.sin(y) + 2)), "float32"))
                for y in inexact
            ]
            total = tf.add_n([tf.zeros(()), *terms])
        return outputs, [
            tf.convert_to_tensor(g) for g in tape.gradient(total, inputs) if g is not None
        ]

    return tf.function(run, autograph=False)


def layouts(arrays):
    """The first input takes each placement in turn. The others agree with it, or clash."""
    rank = arrays[0].ndim
    placements = [
        {0: "a"},
        {-1: "a"},
        {0: ("b", "a")},
        {0: "a", -1: "b"},
        {1 % rank: "a", -2 % rank: "b"},
    ]
    for first, others in zip(placements * 2, placements + placements[1:] + [{}], strict=True):
        yield [first, *[others] * (len(arrays) - 1)]


def placed(array, axes_by_dim, mesh):
    axes = [None] * array.ndim
    for dim, names in axes_by_dim.items():
        count = 4 if isinstance(names, tuple) else 2
        if array.shape[dim % array.ndim] % count == 0:
            axes[dim % array.ndim] = names
    return kd.distribute_tensor(array, kd.TensorLayout(axes, mesh)), tuple(axes)


def check(name):
    """Returns the types of the ops that ran sharded."""
    if name in _ran_sharded:
        return _ran_sharded[name]
    function, *arrays = CASES[name]
    function = with_gradients(function)
    expected = tf.nest.flatten(function(*map(tf.constant, arrays)))
    mesh = kd.DeviceMesh((2, 2), ("a", "b"), kd.list_devices()[:4])
    seen = set()
    with execution.observed.set(programs := []):
        for layout in layouts(arrays):
            args, axes = zip(*map(placed, arrays, layout, itertools.repeat(mesh)), strict=True)
            if axes in seen:
                continue
            seen.add(axes)
            actual = tf.nest.flatten(function(*args))
            for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
                want = want.numpy()
                tolerance = 1e-5 * np.abs(want.astype("complex128")).max(initial=1.0)
                np.testing.assert_allclose(
                    got.numpy(),
                    want,
                    0,
                    tolerance,
                    err_msg=f"result {index} under {axes}",
                    strict=True,
                )
    _ran_sharded[name] = set().union(*(program.sharded_op_types for program in programs))
    return _ran_sharded[name]


@pytest.mark.parametrize("name", CASES)
def test_case_matches_one_device(name):
    assert check(name)


def test_every_op_with_a_rule_has_run_sharded():
    assert sorted(set(RULES) - set().union(*map(check, CASES))) == []
