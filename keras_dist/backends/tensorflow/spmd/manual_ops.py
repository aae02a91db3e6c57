"""The ops that enter and leave a manual region, and the collectives inside one.

Each is traced as a placeholder op that cannot run by itself. Its token describes it in JSON.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_dist.backends.tensorflow.spmd.builder import Refs, Writer
from keras_dist.backends.tensorflow.spmd.ir import Info, Op
from keras_dist.backends.tensorflow.spmd.transfers import Network
from keras_dist.backends.tensorflow.spmd.transport import Transfer
from keras_dist.core.collectives import exchange_from
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, used_axes

CARRIER = "PyFuncStateless"
PREFIX = "keras_dist manual region: "
MANUAL = "Manual"
_REDUCERS = {"sum": "AddN", "max": "Maximum", "min": "Minimum"}


def order_in(token: str) -> dict[str, Any]:
    return json.loads(token.removeprefix(PREFIX))


def end_spec(op: Op, end: str) -> Spec | None:
    """Returns the global tensor's layout if the op is a region's `end`: "enter" or "leave"."""
    spec = order_in(op.attrs["token"]).get(end)
    return None if spec is None else tuple(map(tuple, spec))


def result_info(token: str, operand: Info) -> Info:
    order, shape = order_in(token), operand.shape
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


def write(op: Op, refs: Refs, mesh: Mesh, writers: Mapping[int, Writer], network: Network) -> Refs:
    order, operand = order_in(op.attrs["token"]), op.inputs[0]
    refs = {device: on.fetch(refs[device]) for device, on in writers.items()}
    if "exchange" not in order:
        return refs
    collective = exchange_from(order["exchange"])
    if collective.kind == "axis_index":
        places = {d: np.array(mesh.shard_index(d, collective.axes), np.int32) for d in writers}
        return {d: on.op("Identity", on.const(places[d])) for d, on in writers.items()}
    if collective.kind == "all_reduce" and not operand.info.varying & set(collective.axes):
        factor = mesh.count(collective.axes) if collective.reduction == "sum" else 1
        return {d: on.op("Mul", refs[d], on.like(refs[d], factor)) for d, on in writers.items()}
    transfer = Transfer(collective, operand.dims, _REDUCERS[collective.reduction])
    return network.exchange(transfer, refs)
