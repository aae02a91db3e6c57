"""Sharding rules for convolution, pooling and other image ops. Spatial dims are replicated."""

import math

from keras_dist.backends.tensorflow.spmd.builder import Ref, Refs
from keras_dist.backends.tensorflow.spmd.ir import Op, Value
from keras_dist.backends.tensorflow.spmd.rules.rule import (
    LoweredRule,
    Results,
    Site,
    given_result_shape,
    rule_for,
    unchanged,
)
from keras_dist.backends.tensorflow.spmd.transport import Transfer
from keras_dist.core.collectives import Exchange
from keras_dist.core.op_rules import Factor

_BATCH = "batch"


def _channel_dim(op: Op) -> int:
    return 1 if "data_format" in op.attrs and op.attrs["data_format"].s[:2] == b"NC" else -1


def _image(op: Op, value: Value, channels: Factor | None) -> list[Factor | None]:
    dims: list[Factor | None] = [_BATCH, *[None] * (value.rank - 1)]
    dims[_channel_dim(op)] = channels
    return dims


# Where the image, the kernel and the convolved image are among the op's inputs and its result.
_CONVOLUTIONS = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), (0, 1, 2)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), (3, 1, 2)),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2"), (0, 3, 2)),
    "DepthwiseConv2dNativeBackpropInput": (3, 1, 2),
    "DepthwiseConv2dNativeBackpropFilter": (0, 3, 2),
}


@rule_for(*_CONVOLUTIONS)
def _convolution(op: Op) -> LoweredRule | None:
    places = _CONVOLUTIONS[op.type]
    values = op.inputs + op.outputs
    image, kernel, convolved = (values[place] for place in places)
    if image.rank != kernel.rank or not op.outputs[0].info.is_static:
        return None
    channels: tuple[Factor | None, ...] = ("in", "in", "out", "out")
    if op.type.startswith("Depthwise"):
        channels = ("in", "in", None, "in") if kernel.dims[-2] != 1 else (None,) * 4
    elif image.dims[_channel_dim(op)] != kernel.dims[-2]:
        channels = (None,) * 4  # It is grouped.
    dims: list[list[Factor | None]] = [[] for _ in values]
    dims[places[0]] = _image(op, image, channels[0])
    dims[places[1]] = [*[None] * (kernel.rank - 2), *channels[1:3]]
    dims[places[2]] = _image(op, convolved, channels[3])
    told_shape = next((index for index in range(len(values)) if index not in places), None)
    lowering = unchanged if told_shape is None else given_result_shape(told_shape)
    return LoweredRule(dims[:-1], dims[-1:], "AddN", lowering)


# Each op's inputs that are images. These ops treat every channel alike.
_PER_CHANNEL = {
    **dict.fromkeys(("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"), (0,)),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool3DGrad"), (0, 1, 2)),
    **dict.fromkeys(("AvgPoolGrad", "AvgPool3DGrad"), (1,)),
    **dict.fromkeys(("ResizeBilinear", "ResizeBicubic", "ResizeArea"), (0,)),
    **dict.fromkeys(("ResizeNearestNeighbor", "ResizeNearestNeighborGrad"), (0,)),
    **dict.fromkeys(("ResizeBilinearGrad", "ResizeBicubicGrad", "ScaleAndTranslateGrad"), (0, 1)),
    "ScaleAndTranslate": (0,),
}
_PER_IMAGE = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "LRN"), (0,)),
    **dict.fromkeys(("ExtractImagePatches", "ExtractVolumePatches"), (0,)),
    "LRNGrad": (0, 1, 2),
}


@rule_for(*_PER_CHANNEL, *_PER_IMAGE)
def _per_image(op: Op) -> LoweredRule | None:
    images = (_PER_CHANNEL | _PER_IMAGE)[op.type]
    channels = "channel" if op.type in _PER_CHANNEL else None
    for name in ("ksize", "strides"):
        sizes = op.attrs[name].list.i if name in op.attrs else [1, 1]
        if sizes[0] != 1:
            return None
        channels = channels if sizes[_channel_dim(op)] == 1 else None
    inputs = [_image(op, x, channels) if i in images else [] for i, x in enumerate(op.inputs)]
    rule = LoweredRule(inputs, [_image(op, op.outputs[0], channels)])
    if 0 not in images:
        rule.lowering = given_result_shape(0)
    return rule if 0 in images or op.outputs[0].info.is_static else None


@rule_for("ImageProjectiveTransformV3")
def _projective_transform(op: Op) -> LoweredRule:
    dims = _image(op, op.inputs[0], "channel")
    return LoweredRule([dims, [_BATCH]], [dims])


@rule_for("SpaceToBatchND", "BatchToSpaceND")
def _space_and_batch(op: Op) -> LoweredRule | None:
    """The rule for the ops of dilated convolutions, which concatenate copies of the batch."""
    if op.const(1) is None or not (op.inputs[0].info.is_static and op.outputs[0].info.is_static):
        return None
    if 1 in (op.inputs[0].dims[0], op.outputs[0].dims[0]):
        return None
    lowering = _to_batch if op.type == "SpaceToBatchND" else _to_space
    return LoweredRule([[_BATCH]], [[_BATCH]], lowering=lowering)


# In both directions the long batch is a sequence of equal runs: one for each copy and shard.
# Sharded, a device holds consecutive runs. The op needs one shard's run from every copy.


def _to_batch(site: Site) -> Results:
    made = {device: site.run(device, site.inputs[device])[0] for device in site.writers}
    moved = _with_runs_moved(site, made, site.op.outputs[0], is_forward=True)
    return {device: [ref] for device, ref in moved.items()}


def _to_space(site: Site) -> Results:
    given = {device: inputs[0] for device, inputs in site.inputs.items()}
    moved = _with_runs_moved(site, given, site.op.inputs[0], is_forward=False)
    return {device: site.run(device, [x, *site.inputs[device][1:]]) for device, x in moved.items()}


def _with_runs_moved(site: Site, refs: Refs, long: Value, is_forward: bool) -> Refs:
    """Redistributes the batch's runs by permutes, in which each device sends and receives one."""
    copies, shards, axes = int(site.op.const(1).prod()), site.count(_BATCH), site.split[_BATCH]
    parts = {device: site.writers[device].split(ref, copies) for device, ref in refs.items()}
    shape, common = (long.dims[0] // shards // copies, *long.dims[1:]), math.gcd(copies, shards)
    received: dict[int, dict[int, Ref]] = {device: {} for device in refs}
    for turn in range(copies):
        # Each end of a run is a shard, and a place in it.
        runs = [i * copies + (turn + i // (shards // common)) % copies for i in range(shards)]
        ends = [((run % shards, run // shards), divmod(run, copies)) for run in runs]
        ends = ends if is_forward else [(second, first) for first, second in ends]
        taken, given = (dict(side) for side in zip(*ends, strict=True))
        exchange = Exchange("permute", axes, pairs=tuple((a[0], b[0]) for a, b in ends))
        sent = {device: own[taken[site.index(device, _BATCH)]] for device, own in parts.items()}
        for device, ref in site.network.exchange(Transfer(exchange, shape), sent).items():
            received[device][given[site.index(device, _BATCH)]] = ref
    return {
        device: site.writers[device].concat([own[place] for place in range(copies)], 0)
        for device, own in received.items()
    }
