"""Communication inside a manual region.

`axis_name` is a mesh axis or a tuple of them. The devices that differ only along those axes form
a group, in which they are numbered with the first axis major.
"""

import dataclasses
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.collectives import REDUCTIONS, Exchange, exchange_from, parse_dim, parse_pairs
from keras_dist.core.export import export_in
from keras_dist.core.spec import parse_spec
from keras_dist.core.types import AxisNames, Json, Tensor
from keras_dist.ops.manual.boundaries import serializable
from keras_dist.ops.manual.local_ops import exchange_on_shard, is_symbolic
from keras_dist.ops.manual.local_tensors import LocalTensor, Region, on_shard, region_of


@serializable
class Collective(compat.Operation):
    def __init__(self, exchange: dict[str, Json], name: str | None = None):
        super().__init__(name=name)
        self.exchange = exchange_from(exchange)

    def call(self, x: Tensor) -> Tensor:
        return exchange_on_shard(None if self.exchange.kind == "axis_index" else x, self.exchange)

    def compute_output_spec(self, x: Tensor) -> Tensor:
        state: Any = on_shard()
        collective, dtype = self.exchange.checked(state.mesh, x.shape), x.dtype
        if collective.reduction == "mean" and not keras.backend.is_float_dtype(dtype):
            dtype = keras.config.floatx()
        shape = collective.result_shape(state.mesh, x.shape)
        return keras.KerasTensor(shape, "int32" if collective.kind == "axis_index" else dtype)

    def get_config(self) -> dict[str, Json]:
        return {"name": self.name, "exchange": dataclasses.asdict(self.exchange)}


def _exchange(x: Tensor, kind: str, axis_name: AxisNames, **options: Any) -> Tensor:
    (axes,) = parse_spec([axis_name])
    if not axes:
        raise ValueError(f"{kind} needs a mesh axis, or a tuple of them, but got {axis_name!r}.")
    collective = Exchange(kind, axes, **options)
    if region_of(x):
        name = None if is_symbolic(x) else kind
        return Collective(dataclasses.asdict(collective), name).symbolic_call(x)
    if not on_shard():
        raise ValueError(
            f"{kind} works only inside a manual region, on a tensor that derives from "
            "keras_dist.enable_manual_sharding(x, spec)."
        )
    return exchange_on_shard(None if x is None else keras.ops.convert_to_tensor(x), collective)


@export_in("collectives")
def all_reduce(x: Tensor, axis_name: AxisNames, op: str = "sum") -> Tensor:
    """Gives each device the `"sum"`, `"mean"`, `"max"` or `"min"` over its group.

    Args:
        x: A local tensor.
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.
        op: The reduction.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = keras_dist.collectives.all_reduce(local, "batch", op="mean")
    ```
    """
    if op not in REDUCTIONS:
        raise ValueError(f"op must be one of {REDUCTIONS}, but is {op!r}.")
    return _exchange(x, "all_reduce", axis_name, reduction=op)


@export_in("collectives")
def all_gather(x: Tensor, axis_name: AxisNames, axis: int = 0) -> Tensor:
    """Gives each device its group's tensors, concatenated along the dimension `axis`.

    Args:
        x: A local tensor.
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.
        axis: The dimension that grows.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = keras_dist.collectives.all_gather(local, "batch")
    ```
    """
    return _exchange(x, "all_gather", axis_name, concat_dim=parse_dim(axis, "axis"))


@export_in("collectives")
def reduce_scatter(x: Tensor, axis_name: AxisNames, axis: int = 0) -> Tensor:
    """Sums over the group, and gives each device its own part of the dimension `axis`.

    Args:
        x: A local tensor.
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.
        axis: The dimension that shrinks.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = keras_dist.collectives.reduce_scatter(local, "batch", axis=1)
    ```
    """
    return _exchange(x, "reduce_scatter", axis_name, split_dim=parse_dim(axis, "axis"))


@export_in("collectives")
def all_to_all(x: Tensor, axis_name: AxisNames, split_axis: int, concat_axis: int) -> Tensor:
    """Sends part i of `split_axis` to device i, which concatenates along `concat_axis`.

    Args:
        x: A local tensor.
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.
        split_axis: The dimension that shrinks.
        concat_axis: The dimension that grows.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = keras_dist.collectives.all_to_all(local, "batch", split_axis=1, concat_axis=0)
    ```
    """
    split, concat = parse_dim(split_axis, "split_axis"), parse_dim(concat_axis, "concat_axis")
    return _exchange(x, "all_to_all", axis_name, split_dim=split, concat_dim=concat)


@export_in("collectives")
def permute(x: Tensor, axis_name: AxisNames, pairs: Any) -> Tensor:
    """Sends along `(source, destination)` pairs. A device that receives nothing gets zeros.

    Args:
        x: A local tensor.
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.
        pairs: The sender's and the receiver's index in the group, for each transfer.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = keras_dist.collectives.permute(local, "batch", [(0, 1), (1, 0)])
    ```
    """
    return _exchange(x, "permute", axis_name, pairs=parse_pairs(pairs))


@export_in("collectives")
def axis_index(axis_name: AxisNames) -> Tensor:
    """Returns the device's index in its group, as a local int32 scalar.

    Args:
        axis_name: The mesh axis, or tuple of axes, whose devices form a group.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    local = keras_dist.enable_manual_sharding(np.ones((8, 8)), ("batch", None), mesh=mesh)
    y = local * keras_dist.collectives.axis_index("batch")
    ```
    """
    region = None if on_shard() else Region.in_use()
    if region is None or region.anchor is not None:
        return _exchange(region and region.anchor, "axis_index", axis_name)
    (scalar,) = backend().manual.run(lambda *_: [keras.ops.zeros(())], region.mesh, [], [])
    anchor = LocalTensor(scalar, region)
    anchor.as_symbolic = lambda into: into.anchor
    return _exchange(anchor, "axis_index", axis_name)
