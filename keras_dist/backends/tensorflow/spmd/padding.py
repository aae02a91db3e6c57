"""Sharding a dimension that its mesh axes do not divide evenly, as in a padded variable.

Every shard then has the size of the first, and its padding holds anything at all. So only ops that
keep it apart from the values may run on it, and it is overwritten before it would be summed.
"""

import numpy as np
import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Ref, Writer
from keras_dist.backends.tensorflow.spmd.ir import Op, Value
from keras_dist.backends.tensorflow.spmd.rules import elementwise, random, reductions
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Factor
from keras_dist.core.spec import Spec

_HARMLESS = {
    *elementwise.UNARY,
    *elementwise.BINARY,
    *elementwise.GRADIENTS,
    *random.COUNTER_STEP,
    *reductions.REDUCERS,
    *"""
    AddN ArgMax ArgMin BatchMatMulV2 BatchMatMulV3 BiasAdd BiasAddGrad Bitcast BroadcastTo
    ClipByValue ConcatV2 Cumsum Einsum ExpandDims Fill GatherV2 L2Loss LogSoftmax MatMul Pack Pad
    PadV2 Reshape Select SelectV2 Slice Softmax Split SplitV Squeeze StridedSlice StridedSliceGrad
    Tile Transpose Unpack UnsortedSegmentSum
    """.split(),
}


def tolerates_padding(op: Op, rule: LoweredRule, factor: Factor) -> bool:
    if op.type in elementwise.DIVISIONS and tf.as_dtype(op.outputs[0].info.dtype).is_integer:
        return False
    operands = zip((*rule.inputs, *rule.outputs), op.inputs + op.outputs, strict=True)
    sizes = {value.dims[dims.index(factor)] for dims, value in operands if factor in dims}
    return op.type in _HARMLESS and len(sizes) == 1


def neutralized(
    on: Writer, op: Op, rule: LoweredRule, inputs: list[Ref], mesh: Mesh, device: int
) -> list[Ref]:
    """Returns the inputs with padding values that change no result and make no kernel fail."""
    inputs = list(inputs)
    operands = zip(op.inputs, op.wanted, rule.inputs, strict=True)
    for index, (value, spec, dims) in enumerate(operands):
        if not mesh.pads(value.dims, spec) or (op.type, index) == ("GatherV2", 0):
            continue
        is_index = index == 1 and op.type in ("GatherV2", "UnsortedSegmentSum")
        for dim, factor in enumerate(dims):
            if is_index or factor not in rule.outputs[0]:
                neutral = on.like(inputs[index], _neutral(rule.reducer, value))
                is_real = _real_places(mesh, device, value, spec, dim)
                if not is_real.all():
                    inputs[index] = on.op("SelectV2", on.const(is_real), inputs[index], neutral)
    return inputs


def _real_places(mesh: Mesh, device: int, value: Value, spec: Spec, dim: int) -> np.ndarray:
    if not spec[dim]:
        return np.ones((), bool)
    each = -(-value.dims[dim] // mesh.count(spec[dim]))
    places = np.arange(each) + each * mesh.shard_index(device, spec[dim])
    return (places < value.dims[dim]).reshape(each, *[1] * (value.rank - dim - 1))


def _neutral(reducer: str | None, value: Value) -> float:
    dtype = tf.as_dtype(value.info.dtype)
    if reducer == "Maximum":
        return -np.inf if dtype.is_floating else dtype.min
    if reducer == "Minimum":
        return np.inf if dtype.is_floating else dtype.max
    return int(reducer in ("Mul", "LogicalAnd"))
