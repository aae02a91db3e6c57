"""Cases for `keras.ops.numpy`."""

import numpy as np
from keras import ops

from integration_tests.sweep.arrays import (
    FRACTIONS,
    IDS,
    MATRIX,
    POSITIVE,
    VECTOR,
    X,
    Y,
    booleans,
    integers,
    normal,
    uniform,
    weight,
)
from integration_tests.sweep.cases import call, through

# The batch, a dimension that stays whole, and the features.
AXES = (0, 1, -1)
INTEGERS = integers(1, 30)
SHIFTS = integers(0, 4, seed=1)
WITH_NANS = np.where(booleans(true_share=0.1), np.float32("nan"), X)
NON_FINITE = np.where(np.abs(Y) > 1, Y * np.float32("inf"), WITH_NANS)
OTHER_VECTOR = normal((8,), seed=1)

# Functions, and the inputs that are in their domain.
ELEMENTWISE = (
    (
        (
            "abs absolute angle arcsinh arctan array cbrt ceil conj conjugate copy cos cosh "
            "deg2rad "
            "exp exp2 expm1 fabs floor i0 imag isreal negative ones_like rad2deg real round sign "
            "signbit sin sinc sinh square tanh trunc zeros_like"
        ),
        [X],
    ),
    ("log log10 log1p log2 reciprocal sqrt", [POSITIVE]),
    ("arccos arcsin arctanh tan", [FRACTIONS]),
    ("arccosh", [POSITIVE + 1]),
    ("isfinite isinf isnan isneginf isposinf", [NON_FINITE]),
    ("nan_to_num", [WITH_NANS]),
    ("bitwise_invert bitwise_not", [INTEGERS]),
    ("logical_not", [booleans()]),
    (
        (
            "add arctan2 copysign fmax fmin greater greater_equal heaviside hypot less less_equal "
            "logaddexp logaddexp2 maximum minimum multiply nextafter subtract"
        ),
        [X, Y],
    ),
    ("divide floor_divide fmod mod true_divide", [Y, POSITIVE]),
    ("divide_no_nan", [X, np.round(Y)]),
    ("float_power power", [POSITIVE, Y]),
    ("allclose equal isclose not_equal", [np.round(X), np.round(Y)]),
    ("bitwise_and bitwise_or bitwise_xor gcd lcm", [INTEGERS, integers(1, 30, seed=1)]),
    ("bitwise_left_shift bitwise_right_shift left_shift right_shift", [INTEGERS, SHIFTS]),
    ("ldexp", [X, SHIFTS]),
    ("logical_and logical_or logical_xor", [booleans(), booleans(seed=1)]),
)
REDUCTIONS = (
    ("amax amin argmax argmin average max mean median min ptp std sum var", [X]),
    ("prod", [POSITIVE]),
    ("all", [booleans(true_share=0.85)]),
    ("any", [booleans(true_share=0.15)]),
    ("count_nonzero", [SHIFTS]),
    (
        "nanargmax nanargmin nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar",
        [WITH_NANS],
    ),
    ("quantile", [X, 0.3]),
    ("percentile", [X, 30.0]),
    ("nanquantile", [WITH_NANS, 0.3]),
    ("nanpercentile", [WITH_NANS, 30.0]),
)
ALONG_AN_AXIS = (
    ("argsort cumprod cumsum diff expand_dims flip sort trapezoid", [X]),
    ("nancumprod nancumsum", [WITH_NANS]),
    ("concatenate stack", [[X, Y]]),
    ("append", [X, Y]),
    ("repeat split", [X, 2]),
    ("array_split roll", [X, 3]),
    ("take", [X, integers(0, 4, (2, 10))]),
    ("take_along_axis", [X, SHIFTS]),
)
INDEX_FORMS = {
    "x[1]": lambda x: x[1],
    "x[1:3]": lambda x: x[1:3],
    "x[::-1]": lambda x: x[::-1],
    "x[None]": lambda x: x[None],
    "x[:, None]": lambda x: x[:, None],
    "x[:, 1:5]": lambda x: x[:, 1:5],
    "x[:, -1]": lambda x: x[:, -1],
    "x[..., None]": lambda x: x[..., None],
    "x[..., ::-1]": lambda x: x[..., ::-1],
    "x[..., 1::2]": lambda x: x[..., 1::2],
    "x[..., :4]": lambda x: x[..., :4],
    "x[..., 5]": lambda x: x[..., 5],
    "x[1:, None, ::2, -3:]": lambda x: x[1:, None, ::2, -3:],
}
# Functions that take no tensor, with arguments that give a last dimension of 8.
CREATION = {
    "arange": (0.0, 8.0),
    "bartlett": (8,),
    "blackman": (8,),
    "eye": (6, 8),
    "full": ((4, 6, 8), 2.5),
    "hamming": (8,),
    "hanning": (8,),
    "identity": (8,),
    "kaiser": (8, 2.0),
    "ones": ((4, 6, 8),),
    "tri": (6, 8),
    "zeros": ((4, 6, 8),),
}


def op(name, /, *args, **kwargs):
    return call(f"ops.{name}", *args, **kwargs)


def cases():
    yield from _by_signature()
    yield from _rearranging()
    yield from _products()
    yield from _searching_and_counting()
    yield from _creation()


def _expand(table):
    return [(name, args) for names, args in table for name in names.split()]


def _by_signature():
    for name, args in _expand(ELEMENTWISE):
        yield op(name, *args)
    for name, args in _expand(REDUCTIONS):
        # In Keras 3.16 these are aliases of `max` and `min`.
        if name in ("amax", "amin") and getattr(ops, name) is getattr(ops, name[1:]):
            continue
        for axis in (*AXES, None):
            yield op(name, *args, axis=axis)
    for name, args in _expand(ALONG_AN_AXIS):
        for axis in AXES:
            yield op(name, *args, axis=axis)
    for name in ("max", "mean", "sum", "var"):
        yield op(name, X, axis=(0, 2), keepdims=True)
    for name in ("add", "maximum", "multiply"):
        yield op(name, X, weight(8))
        yield op(name, normal((4, 1, 8)), normal((1, 6, 1)))
    yield op("allclose", X, X)
    yield op("average", X, axis=0, weights=POSITIVE)
    yield op("clip", X, -0.5, 0.7)
    yield op("round", X, 1)


def _rearranging():
    for form, index in INDEX_FORMS.items():
        yield through("ops.get_item", form, index, X)
    yield op("get_item", X, 2)
    for name in (
        "diagonal",
        "fliplr",
        "flipud",
        "ravel",
        "rot90",
        "trace",
        "transpose",
        "tril",
        "triu",
    ):
        yield op(name, X)
    for name in ("dstack", "hstack", "vstack"):
        yield op(name, [X, Y])
    for name in ("dsplit", "hsplit", "vsplit"):
        yield op(name, X, 2)
    for shape in ((24, 8), (4, 48), (4, 6, 2, 4), (2, 2, 6, 8), (8, 6, 4), (3, -1)):
        yield op("reshape", X, shape)
    for axis in range(3):
        widths = [(1, 2) if dimension == axis else (0, 0) for dimension in range(3)]
        yield op("pad", X, widths, constant_values=1.5)
        yield op("pad", X, widths, mode="reflect")
        yield op("tile", X, [2 if dimension == axis else 1 for dimension in range(3)])
        yield op("split", X, [1, 3], axis=axis)
    yield op("pad", X, [(1, 1)] * 3, mode="symmetric")
    yield op("broadcast_to", normal((4, 1, 8)), (2, 4, 6, 8))
    yield op("column_stack", [MATRIX, normal((4, 2))])
    yield op("diag", VECTOR)
    yield op("diag", MATRIX, k=1)
    yield op("diagflat", MATRIX)
    yield op("meshgrid", VECTOR, normal((6,)))
    yield op("moveaxis", X, 0, -1)
    yield op("roll", X, 5)
    yield op("squeeze", normal((4, 1, 8)), axis=1)
    yield op("swapaxes", X, 0, 1)
    yield op("transpose", X, (0, 2, 1))
    yield op("view", X, "int32")


def _products():
    yield op("matmul", X, weight(8, 10))
    yield op("matmul", X, normal((4, 8, 10)))
    yield op("matmul", MATRIX, normal((6, 10)))
    yield op("matmul", X, VECTOR)
    yield op("dot", X, weight(8, 10))
    yield op("einsum", "abc,cd->abd", X, weight(8, 10))
    yield op("einsum", "bqd,bkd->bqk", X, Y)
    yield op("einsum", "abc,abd->cd", X, Y)
    yield op("einsum", "...c,cde->...ed", X, weight(8, 2, 10))
    yield op("einsum", "abc->ca", X)
    yield op("tensordot", X, weight(6, 8, 10), axes=2)
    yield op("tensordot", X, Y, axes=[[0], [0]])
    yield op("inner", X, normal((10, 8)))
    yield op("outer", VECTOR, normal((6,)))
    yield op("vdot", X, Y)
    yield op("kron", MATRIX, normal((2, 8)))
    yield op("cross", normal((4, 6, 3)), normal((4, 6, 3), seed=1))
    yield op("correlate", VECTOR, normal((4,)), mode="same")
    yield op("corrcoef", MATRIX)
    yield op("cov", MATRIX)
    yield op("vander", VECTOR, 4)
    yield op("slogdet", normal((4, 6, 6)) + 4 * np.eye(6, dtype="float32"))


def _searching_and_counting():
    yield op("bincount", integers(0, 6, (8,)), weights=VECTOR, minlength=6)
    # Keras 3.15 on TensorFlow fails on more than two dimensions.
    for axis in (0, 1):
        yield op("argpartition", MATRIX, 2, axis=axis)
    yield op("bincount", IDS, minlength=8)
    yield op("digitize", X, np.sort(VECTOR))
    yield op("histogram", X.ravel(), bins=6, range=(-2.0, 2.0))
    yield op("isin", INTEGERS, integers(1, 30, (10,)))
    yield op("nonzero", SHIFTS)
    yield op("searchsorted", np.sort(VECTOR), OTHER_VECTOR)
    yield op("select", [X > 1, Y > 0], [X, Y], 0.5)
    yield op("unique", INTEGERS)
    yield op("unravel_index", IDS, (2, 4))
    yield op("where", booleans(), X, Y)
    yield op("where", booleans((4, 6, 1)), X, 0.0)
    yield op("where", booleans())
    yield through("ops.vectorize", "square", lambda x: ops.vectorize(ops.square)(x), X)


def _creation():
    for name, args in CREATION.items():
        x = normal((4, 8, 8)) if name == "identity" else X
        yield through(f"ops.{name}", "added to x", _add_created, x, name, args)
    # Only the shape and dtype of these are defined.
    yield through("ops.empty", "", lambda x: x + ops.zeros_like(ops.empty(x.shape)), X)
    yield through("ops.empty_like", "", lambda x: x + ops.zeros_like(ops.empty_like(x)), X)
    yield op("full_like", X, 2.5)
    for name in ("geomspace", "linspace", "logspace"):
        yield op(name, uniform(0.5, 1, (4, 6)), uniform(1.5, 2, (4, 6)), num=8)
    yield through("ops.ndim", "", lambda x: x * ops.ndim(x), X)
    yield through("ops.size", "", lambda x: x * ops.cast(ops.size(x), "float32"), X)


def _add_created(x, name, args):
    return x + getattr(ops, name)(*args)
