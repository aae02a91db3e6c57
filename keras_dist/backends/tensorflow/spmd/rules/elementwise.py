"""Sharding rules for elementwise ops."""

from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, rule_for
from keras_dist.core.op_rules import broadcast

UNARY = """
    Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Cast Ceil
    ComplexAbs Conj Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Imag Invert IsFinite IsInf
    IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike Real Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh ZerosLike
""".split()
BINARY = """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul
    MulNoNan NextAfter NotEqual Polygamma Pow RealDiv RightShift SquaredDifference Sub TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy
""".split()
DIVISIONS = {"Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod", "Pow"}
"""The ops that can fail on integers, as by dividing by zero."""
GRADIENTS = """
    EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
""".split()


@rule_for(*UNARY, *BINARY, *GRADIENTS, "AddN", "SelectV2", "ClipByValue", "Bucketize")
def _elementwise(op: Op) -> LoweredRule | None:
    rank = op.outputs[0].rank
    if any(value.rank > rank for value in op.inputs):
        return None  # Equal and NotEqual may answer with one scalar for shapes that do not fit.
    linear = op.type in ("Add", "AddV2", "AddN", "Sub", "Neg")
    inputs = [broadcast(value.rank, rank) for value in op.inputs]
    return LoweredRule(inputs, [range(rank)], linear=linear)


@rule_for("Select")
def _select(op: Op) -> LoweredRule:
    """The rule for Select, whose condition, unlike SelectV2's, aligns with the first dimension."""
    return LoweredRule([range(value.rank) for value in op.inputs], [range(op.outputs[0].rank)])


@rule_for("Bitcast")
def _bitcast(op: Op) -> LoweredRule:
    shared = range(min(op.inputs[0].rank, op.outputs[0].rank))
    return LoweredRule([shared], [shared])


@rule_for("BiasAdd", "BiasAddGrad")
def _bias(op: Op) -> LoweredRule:
    dims = range(op.inputs[0].rank)
    channel = [dims[1 if op.attrs["data_format"].s == b"NCHW" else -1]]
    if op.type == "BiasAdd":
        return LoweredRule([dims, channel], [dims])
    return LoweredRule([dims], [channel], reducer="AddN")
