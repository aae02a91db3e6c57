"""The ends of a manual region, and its collectives.

In a traced graph each is an op that cannot run by itself, and whose token says what it stands for.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_dist.backends.tensorflow.spmd.builder import Ref, Writer
from keras_dist.backends.tensorflow.spmd.ir import Info, Op
from keras_dist.backends.tensorflow.spmd.transfers import Collector, Pieces, Span, even_cuts
from keras_dist.core.collectives import Exchange, exchange_from
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, used_axes
from keras_dist.core.types import Size

CARRIER = "PyFuncStateless"
PREFIX = "keras_dist manual region: "
MANUAL = "Manual"
_REDUCERS = {"sum": "AddN", "max": "Maximum", "min": "Minimum"}


def _order(token: str) -> dict[str, Any]:
    return json.loads(token.removeprefix(PREFIX))


def end_spec(op: Op, end: str) -> Spec | None:
    """The global tensor's layout, if the op is that end of a region: "enter" or "leave"."""
    spec = _order(op.attrs["token"]).get(end)
    return None if spec is None else tuple(map(tuple, spec))


def result_info(token: str, operand: Info) -> Info:
    order, shape = _order(token), operand.shape
    mesh = Mesh(tuple(order["sizes"].values()), tuple(order["sizes"]), ())
    if "exchange" in order:
        collective = exchange_from(order["exchange"])
        shape = None if shape is None else collective.result_shape(mesh, shape)
        return Info(operand.dtype, shape, varying=collective.result_varies(operand.varying))
    spec = order["enter" if "enter" in order else "leave"]
    pairs = zip(shape or [None] * len(spec), map(mesh.count, spec), strict=True)
    if "enter" in order:
        local = tuple(size and size // count for size, count in pairs)
        return Info(operand.dtype, local, varying=operand.varying | set(used_axes(spec)))
    if differing := sorted(operand.varying - set(used_axes(spec))):
        raise ValueError(
            f"A manual region's output is declared replicated over {differing}, but can differ "
            "along them. Name those axes in its spec, or reduce or gather over them first."
        )
    return Info(operand.dtype, tuple(size and size * count for size, count in pairs))


def write(
    op: Op, refs: list[Ref], mesh: Mesh, writers: Sequence[Writer], collector: Collector
) -> list[Ref]:
    """Each device's result."""
    order, operand = _order(op.attrs["token"]), op.inputs[0]
    refs = [on.fetch(ref) for on, ref in zip(writers, refs, strict=True)]
    if "exchange" not in order:
        return refs
    collective = exchange_from(order["exchange"])
    count = mesh.count(collective.axes)
    indices = [mesh.shard_index(device, collective.axes) for device in range(len(writers))]
    if collective.kind == "axis_index":
        return [
            on.op("Identity", on.const(np.array(i, np.int32)))
            for on, i in zip(writers, indices, strict=True)
        ]
    if collective.kind == "all_reduce" and not operand.info.varying & set(collective.axes):
        factor = count if collective.reduction == "sum" else 1
        return [on.op("Mul", x, on.like(x, factor)) for on, x in zip(writers, refs, strict=True)]
    if collective.kind == "permute":
        sources = {to: source for source, to in collective.pairs}
        return [
            on.fetch(
                collector.bring(
                    refs[mesh.holder(d, collective.axes, sources[i])], on.device, operand.dims
                )
            )
            if i in sources
            else on.op("ZerosLike", refs[d])
            for d, (on, i) in enumerate(zip(writers, indices, strict=True))
        ]
    return _collected(collective, operand.dims, refs, mesh, writers, collector)


def _collected(
    collective: Exchange,
    shape: tuple[Size, ...],
    refs: list[Ref],
    mesh: Mesh,
    writers: Sequence[Writer],
    collector: Collector,
) -> list[Ref]:
    count, devices = mesh.count(collective.axes), range(len(writers))
    groups = [[refs[mesh.holder(d, collective.axes, i)] for i in range(count)] for d in devices]
    boxes: list[list[Span]] = [[None] * len(shape) for _ in devices]
    if collective.split_dim is not None:
        cuts = even_cuts(shape[collective.split_dim], count)
        for device in devices:
            index = mesh.shard_index(device, collective.axes)
            boxes[device][collective.split_dim] = (cuts[index], cuts[index + 1])

    def from_each(members: slice) -> list[Ref]:
        """Several members' parts are reduced."""
        uncut = [[0, size] for size in shape]
        pieces = Pieces(
            uncut, lambda device, _: groups[device][members], _REDUCERS[collective.reduction]
        )
        return collector.collect(pieces, boxes)

    if collective.concat_dim is None:
        return from_each(slice(None))
    parts = zip(*(from_each(slice(index, index + 1)) for index in range(count)), strict=True)
    return [
        on.concat(list(own), collective.concat_dim) for on, own in zip(writers, parts, strict=True)
    ]
