"""Ops on variables that lie on the mesh, where each device has a variable of its own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from keras_dist.backends.tensorflow.spmd import opdefs
from keras_dist.backends.tensorflow.spmd.builder import Ref, Writer
from keras_dist.backends.tensorflow.spmd.inference import constant
from keras_dist.backends.tensorflow.spmd.ir import UNKNOWN, Attrs, Info, Op, Value
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, replicated

ASSIGNMENTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
SCATTERS = {f"ResourceScatter{how}" for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")}
_OTHERS = {"ReadVariableOp", "VarIsInitializedOp", "DisableCopyOnRead", "DestroyResourceOp"}
SHARD_BY_SHARD = ASSIGNMENTS | SCATTERS | _OTHERS

SHARDED_CAPTURE = (
    "A sharded variable cannot be handed to a function that runs on its own, such as a step of a "
    "tf.data pipeline. Leave the variables of the layers that it uses replicated."
)

AddOp = Callable[[str, list[Value], Attrs], list[Value]]


def acts_on_shards(op: Op) -> bool:
    return op.type in SHARD_BY_SHARD and op.inputs[0].info.home is not None


def rewrite_variable_op(op: Op, add: AddOp) -> list[Value] | None:
    """Rewrites an op on mesh variables as reads and assignments. None if it can run as it is."""
    on_mesh = [value for value in dict.fromkeys(op.inputs) if value.info.home is not None]
    if not on_mesh or op.type == "VariableShape":
        return None
    shape: Any = (on_mesh[0].info.content or UNKNOWN).shape
    if op.type in ASSIGNMENTS and op.inputs[1].info.shape != shape:
        # Shards of the wrong shape could pass for right ones, so check the whole value.
        attrs = {"T": op.attrs["dtype"]} | opdefs.attr_values("EnsureShape", {"shape": shape})
        (checked,) = add("EnsureShape", op.inputs[1:], attrs)
        checked.info = Info(checked.info.dtype, shape)
        return add(op.type, [op.inputs[0], checked], op.attrs)
    if op.type in SHARD_BY_SHARD and (op.type not in SCATTERS or _has_known_rows(op, shape)):
        return None
    if opdefs.takes_functions(op.type):
        if any(any(value.info.home or ()) for value in on_mesh):
            raise ValueError(f"At {op.name!r}, in the op {op.type}: {SHARDED_CAPTURE}")
        return None  # It keeps the first replica.

    def on_variable(op_type: str, variable: Value, *inputs: Value, **attrs: Any) -> list[Value]:
        dtype = (variable.info.content or UNKNOWN).dtype
        handle = [] if op_type == "VarHandleOp" else [variable]
        attrs = opdefs.attr_values(op_type, {"dtype": dtype} | attrs)
        return add(op_type, [*handle, *inputs], attrs)

    if op.type in ("ResourceGather", "ResourceGatherNd"):
        (table,) = on_variable("ReadVariableOp", op.inputs[0])
        attrs = {"Tparams": op.attrs["dtype"], "Tindices": op.attrs["Tindices"]}
        if op.type == "ResourceGatherNd":
            return add("GatherNd", [table, op.inputs[1]], attrs)
        batch_dims = op.attrs["batch_dims"]
        first_own_dim = batch_dims.i + (op.inputs[1].rank if batch_dims.i < 0 else 0)
        axis = Value(constant(first_own_dim, tf.int32.as_datatype_enum))
        attrs |= {"batch_dims": batch_dims} | opdefs.attr_values("GatherV2", {"Taxis": tf.int32})
        return add("GatherV2", [table, op.inputs[1], axis], attrs)

    # The fallback: run the op on ordinary copies of the variables, then write those back.
    copies = {}
    for variable in on_mesh:
        shape = (variable.info.content or UNKNOWN).shape
        (copies[variable],) = on_variable(
            "VarHandleOp", variable, shape=shape, shared_name=context.anonymous_name()
        )
        on_variable("AssignVariableOp", copies[variable], *on_variable("ReadVariableOp", variable))
    results = add(op.type, [copies.get(value, value) for value in op.inputs], op.attrs)
    for variable, copy in copies.items():
        on_variable("AssignVariableOp", variable, *on_variable("ReadVariableOp", copy))
    return results


def _has_known_rows(scatter: Op, shape: tuple[int, ...]) -> bool:
    updates = scatter.inputs[2]
    return updates.info.shape == () or (
        updates.info.shape is not None
        and updates.dims[max(updates.rank - len(shape) + 1, 0) :] == shape[1:]
    )


def wanted_specs(op: Op) -> list[Spec]:
    home = op.inputs[0].info.home or ()
    wanted = [value.replicated for value in op.inputs]
    if op.type in ASSIGNMENTS:
        wanted[1] = home
    elif op.type in SCATTERS and op.inputs[2].rank:
        wanted[2] = replicated(op.inputs[2].rank - len(home) + 1) + home[1:]
    return wanted


def keep_own_rows(on: Writer, op: Op, inputs: list[Ref], mesh: Mesh, device: int) -> list[Ref]:
    """Returns a scatter's inputs, narrowed to the rows that this device holds."""
    handle, indices, updates = inputs
    home = op.inputs[0].info.home or ()
    shape: Any = (op.inputs[0].info.content or UNKNOWN).shape
    rows, *rest = mesh.shard_shape(shape, home)
    shard = mesh.shard_index(device, home[0])
    indices = on.reshape(indices, [-1])
    # The first and last shards keep the indices that are out of range, and report them.
    valid = on.op("Maximum", indices, on.like(indices, 0))
    valid = on.op("Minimum", valid, on.like(indices, shape[0] - 1))
    owner = on.op("FloorDiv", valid, on.like(indices, rows))
    mine = on.reshape(on.op("Where", on.op("Equal", owner, on.like(indices, shard))), [-1])
    indices = on.op("GatherV2", indices, mine, on.ints(0))
    if op.inputs[2].info.shape != ():
        updates = on.op("GatherV2", on.reshape(updates, [-1, *rest]), mine, on.ints(0))
    return [handle, on.op("Sub", indices, on.like(indices, shard * rows)), updates]
