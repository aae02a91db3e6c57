"""Sharding rules for ops that combine elements along some dimensions."""

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.builder import Ref
from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, Site, each_device, rule_for
from keras_dist.core.op_rules import all_but

REDUCERS = {"Sum": "AddN", "Mean": "AddN", "Prod": "Mul", "Max": "Maximum", "Min": "Minimum"}
REDUCERS |= {"All": "LogicalAnd", "Any": "LogicalOr"}


@rule_for(*REDUCERS)
def _reduction(op: Op) -> LoweredRule | None:
    if op.const(1) is None:
        return None
    rank = op.inputs[0].rank
    kept = all_but(rank, *op.const(1).flat)
    if not op.attrs["keep_dims"].b:
        kept = [factor for factor in kept if factor is not None]
    rule = LoweredRule([range(rank)], [kept], REDUCERS[op.type], linear=op.type == "Sum")
    if op.type == "Mean":
        rule.lowering = _mean
        if tf.as_dtype(op.outputs[0].info.dtype).is_integer:
            rule.reducer = None  # Each shard's mean would be rounded.
    return rule


@each_device
def _mean(site: Site, device: int) -> list[Ref]:
    on = site.writers[device]
    (mean,) = site.run(device, site.inputs[device])
    (source, _), result = site.op.inputs, site.op.outputs[0]
    terms = 1.0
    for size, axes in zip(source.dims, site.op.wanted[0], strict=True):
        if set(axes) & set(result.partial):
            count = site.mesh.count(axes)
            # A shard's mean has counted its padding.
            terms *= count * size / (size + -size % count)
    return [mean if terms == 1 else on.op("RealDiv", mean, on.like(mean, terms))]


@rule_for("L2Loss")
def _total(op: Op) -> LoweredRule:
    return LoweredRule([range(op.inputs[0].rank)], [()], "AddN")


@rule_for("ArgMax", "ArgMin", "Cumsum", "Cumprod", "CumulativeLogsumexp")
def _along_an_axis(op: Op) -> LoweredRule | None:
    if op.const(1) is None:
        return None
    dims = all_but(op.inputs[0].rank, *op.const(1).flat)
    kept = dims if op.type.startswith("Cum") else [f for f in dims if f is not None]
    return LoweredRule([dims], [kept])


# For each op: how many inputs are stacks of examples, and how many dimensions an example has.
PER_EXAMPLE = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2", "NthElement"), (1, 1)),
    **dict.fromkeys(("FFT", "IFFT", "RFFT", "IRFFT", "MatrixDiagV3"), (1, 1)),
    **dict.fromkeys(("FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D"), (1, 2)),
    **dict.fromkeys(("FFT3D", "IFFT3D"), (1, 3)),
    **dict.fromkeys(("SoftmaxCrossEntropyWithLogits", "InTopKV2", "Cross"), (2, 1)),
    **dict.fromkeys(("SparseSoftmaxCrossEntropyWithLogits", "LowerBound", "UpperBound"), (2, 1)),
    **dict.fromkeys(("Cholesky", "Lu", "Qr", "Svd", "SelfAdjointEigV2", "Eig"), (1, 2)),
    **dict.fromkeys(("MatrixBandPart", "MatrixDiagPartV3", "MatrixInverse"), (1, 2)),
    **dict.fromkeys(("MatrixDeterminant", "LogMatrixDeterminant"), (1, 2)),
    **dict.fromkeys(("MatrixSolve", "MatrixTriangularSolve", "MatrixSetDiagV3"), (2, 2)),
    **dict.fromkeys(("RGBToHSV", "HSVToRGB", "AdjustHue", "AdjustSaturation"), (1, 1)),
    "AdjustContrastv2": (1, 3),
}


@rule_for(*PER_EXAMPLE)
def _per_example(op: Op) -> LoweredRule | None:
    count, example_rank = PER_EXAMPLE[op.type]
    batch = op.inputs[0].dims[: max(op.inputs[0].rank - example_rank, 0)]
    if op.type == "MatrixDiagV3" and (op.const(1) is None or len(set(op.const(1).flat)) > 1):
        return None  # Several diagonals take up one more dimension.
    if op.type == "MatrixTriangularSolve" and op.inputs[0].rank != op.inputs[1].rank:
        return None
    if any(value.dims[: len(batch)] != batch for value in op.inputs[:count]):
        return None
    dims = range(len(batch))
    # Decompositions return an empty vector in place of a result that was not asked for.
    return LoweredRule([dims] * count, [() if value.dims == (0,) else dims for value in op.outputs])
