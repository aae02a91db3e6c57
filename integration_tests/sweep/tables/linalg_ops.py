"""Cases for `keras.ops.linalg`."""

import numpy as np
from keras import ops

from integration_tests.sweep.arrays import MATRIX, X, Y, normal, positive_definite
from integration_tests.sweep.cases import through
from integration_tests.sweep.tables.numpy_ops import AXES, op

SQUARES = positive_definite(4, 6, 6)


def cases():
    for name in ("cholesky", "det", "eig", "eigh", "inv", "logdet"):
        yield op(name, SQUARES)
    for name in ("matrix_rank", "pinv", "qr"):
        yield op(name, normal((4, 8, 6)))
    for axis in (*AXES, (1, 2)):
        yield op("norm", X, axis=axis)
    yield op("norm", MATRIX, ord=1)
    yield op("cholesky_inverse", np.tril(SQUARES[0]))
    yield op("lstsq", normal((8, 4)), normal((8, 2)))
    yield op("lu_factor", SQUARES[0])
    yield op("matrix_power", SQUARES, 3)
    yield op("solve", SQUARES, X)
    yield op("solve_triangular", np.tril(SQUARES), X, lower=True)
    yield op("svd", X, full_matrices=False)
    yield op("svd", X, compute_uv=False)
    yield through("ops.jvp", "sin", lambda x, tangent: ops.jvp(ops.sin, (x,), (tangent,)), X, Y)
