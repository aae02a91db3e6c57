"""Each linear op passes a pending sum on, whichever of its dimensions another axis shards."""

import numpy as np
import pytest
import tensorflow as tf

import keras_dist as kd
from integration_tests.parity import assert_close, mesh_of, normal
from keras_dist.backends.tensorflow import execution
from keras_dist.backends.tensorflow.accumulation import by_replica
from keras_dist.backends.tensorflow.spmd import replica_sums

R, OTHER = tf.raw_ops, 2 + np.abs(normal(4, 6, seed=2))
_GRADIENTS = "ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad".split()
_BINARY = "Add AddV2 DivNoNan Mul RealDiv Sub".split()
OPS = {
    **{name: lambda x, w, name=name: getattr(R, name)(y=w, dy=x) for name in _GRADIENTS},
    **{name: lambda x, w, name=name: getattr(R, name)(x=x, y=w) for name in _BINARY},
    "AddN": lambda x, w: tf.add_n([w, x, x]),
    "BatchMatMulV2": lambda x, w: tf.matmul(w[None], x[None], transpose_b=True),
    "BroadcastTo": lambda x, w: tf.broadcast_to(x, (2, 4, 6)),
    "Cast": lambda x, w: tf.cast(tf.cast(x, "float64"), "float32"),
    "ConcatV2": lambda x, w: tf.concat([w, x], 1),
    "Einsum": lambda x, w: tf.einsum("ab,ac->bc", x, w),
    "ExpandDims": lambda x, w: tf.expand_dims(x, 1),
    "MatMul": lambda x, w: tf.matmul(x, w, transpose_a=True),
    "Mean": lambda x, w: tf.reduce_mean(x, 0),
    "Neg": lambda x, w: -x,
    "Pack": lambda x, w: tf.stack([x, w]),
    "Pad": lambda x, w: tf.pad(x, [(1, 1), (0, 0)]),
    "ReluGrad": lambda x, w: R.ReluGrad(gradients=x, features=w - 2.5),
    "Reshape": lambda x, w: tf.reshape(x, (2, 12)),
    "ReverseV2": lambda x, w: tf.reverse(x, [0]),
    "Select": lambda x, w: R.Select(condition=w > 2.5, x=x, y=w),
    "SelectV2": lambda x, w: tf.where(w > 2.5, w, x),
    "Slice": lambda x, w: tf.slice(x, [1, 0], [2, 6]),
    "SoftplusGrad": lambda x, w: R.SoftplusGrad(gradients=x, features=w),
    "Split": lambda x, w: tf.split(x, 2)[1],
    "SplitV": lambda x, w: tf.split(x, [1, 3])[1],
    "Squeeze": lambda x, w: tf.squeeze(x[None]),
    "StridedSlice": lambda x, w: x[1:3],
    "StridedSliceGrad": lambda x, w: R.StridedSliceGrad(
        shape=[8, 6], begin=[1], end=[5], strides=[1], dy=x
    ),
    "Sum": lambda x, w: tf.reduce_sum(x, 0),
    "Tile": lambda x, w: tf.tile(x, (2, 1)),
    "Transpose": lambda x, w: tf.transpose(x),
    "Unpack": lambda x, w: tf.unstack(x)[2],
    "UnsortedSegmentSum": lambda x, w: tf.math.unsorted_segment_sum(x, [1, 0, 1, 1], 2),
}


def test_every_linear_op_has_a_case():
    assert set(OPS) == {*replica_sums.LINEAR_IN_ALL, *replica_sums.LINEAR_IN_ONE}


@pytest.mark.parametrize("axes", [(None, None), ("model", None), (None, "model")], ids=str)
def test_terms_add_up_and_no_sum_crosses_the_replicas(axes):
    def placed(x, *spec):
        return kd.distribute_tensor(x, kd.TensorLayout(spec, mesh))

    def results(left, right, w):
        return {name: op(tf.matmul(left, right, True), w) for name, op in OPS.items()}

    @tf.function(autograph=False)
    def terms(*given):
        own = results(*given).items()
        return {k: by_replica(x, mesh.abstract_mesh, ("data",), (None,) * x.ndim) for k, x in own}

    mesh, left, right = mesh_of(data=2, model=2), normal(8, 4), normal(8, 6, seed=1)
    given = placed(left, "data", axes[0]), placed(right, "data", axes[1]), placed(OTHER, *axes)
    with execution.observed.set(programs := []):
        found = terms(*given)
    assert [x for program in programs for x in program.sent if "data" in x.axes] == []
    assert_close({k: x.numpy().sum(0) for k, x in found.items()}, results(left, right, OTHER))
