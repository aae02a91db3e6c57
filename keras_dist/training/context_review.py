"""Warns where context parallelism cannot keep a model's sequence sharded."""

from collections.abc import Collection, Iterator

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import longest_of
from keras_dist.core.formatting import bullet_list
from keras_dist.core.graph import Graph, Op, Value, Variable
from keras_dist.core.spec import Axes, OpenSpec
from keras_dist.core.types import Nested, StepKind, unchanged
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.runtime.reporting import report
from keras_dist.runtime.trace import tracing


def review(model: keras.Model, kind: StepKind, batch: Nested, policy: Policy) -> None:
    """Warns, once per model, of uneven sequences and of layers that all-gather the sequence."""
    record, roles = layer_record(model), policy.roles
    count, lengths = roles.mesh.count(roles.sequence), longest_of(batch, dims=slice(1, 2))
    if count == 1 or lengths < count:
        return
    if lengths % count and not backend().traits.has_uneven_shards:
        if "uneven" not in record.context_reviews:
            report(
                f"Sequences of {lengths} tokens do not divide over the context axis of {count} "
                "devices, so on this backend each of them computes all tokens outside attention. "
                f"Pad the sequences to a multiple of {count}.",
                strict=policy.strict,
            )
        record.context_reviews.add("uneven")
    elif "gathers" not in record.context_reviews:
        if found := _gathering_layers(model, kind, batch, policy):
            lines = [f"{path}: {name}" for path, name in found.items()]
            report(
                "These layers work along the sequence, so they get it whole, and the context axis "
                f"saves no memory in them. The numbers are right:{bullet_list(lines)}If they "
                "dominate the model, give those devices to FSDP or the tensor axis.",
                strict=policy.strict,
            )
        record.context_reviews.add("gathers")


def _gathering_layers(
    model: keras.Model, kind: StepKind, batch: Nested, policy: Policy
) -> dict[str, str]:
    """Returns, by layer path, the first op in each layer that all-gathers the sequence."""
    if model.run_eagerly or backend().tracer.runs_op_by_op(model):
        return {}
    if type(model).call is not keras.Model.call:
        kind = "predict"  # The forward pass is enough, and is faster to trace.
    variables = [Variable(i.key, i.shape, 4, None, None, i.variable) for i in inventory(model)]
    with tracing(labels_ops=True), compat.names_and_seeds_restored():
        graph, _ = backend().tracer.read_step(
            model, kind, batch, variables, policy.roles, unchanged
        )
    found: dict[str, str] = {}
    for op in _gathering_ops(graph, policy.roles.sequence, backend().traits.ops_with_halos):
        if op.label and op.label != SCOPE:
            found.setdefault(op.label, op.name)
    return {path: name for path, name in found.items() if not _is_inside(path, found)}


def _is_inside(path: str, others: dict[str, str]) -> bool:
    """Whether the layer is nested in one of `others` below the model, as a cell is in an RNN."""
    return any("/" in other and path.startswith(f"{other}/") for other in others)


def _gathering_ops(graph: Graph, axes: Axes, harmless: Collection[str]) -> Iterator[Op]:
    """Yields the ops that all-gather the sequence, which the mesh axes `axes` shard.

    Outside loops, it skips ops named in `harmless` and ops with only one number per token.
    """
    split: dict[Value, set[int]] = {}
    batches = {op.outputs[0].shape[:2] for op in graph.batch}

    def dims_in(spec: OpenSpec) -> set[int]:
        return {dim for dim, own in enumerate(spec) if set(own or ()) & set(axes)}

    for op in graph.ops:
        given = [(place, dim) for place, x in enumerate(op.inputs) for dim in split.get(x, ())]
        is_mask = all(len(x.shape) < 3 for x in (*op.inputs, *op.outputs))
        is_harmless = op.runs == 1 and (op.name in harmless or is_mask)
        if op.fixed is not None:
            for value, spec in zip(op.outputs, op.fixed[len(op.inputs) :], strict=True):
                is_own = given or op.name in ("batch", "region") or value.shape[:2] in batches
                split[value] = dims_in(spec) if is_own else set()
            is_gathered = any(not dims_in(op.fixed[place]) for place, _ in given)
        elif op.rule is not None:
            factors = {op.rule.inputs[place][dim] for place, dim in given}
            for value, dims in zip(op.outputs, op.rule.outputs, strict=False):
                split[value] = {dim for dim, own in enumerate(dims) if own in factors - {None}}
            # Scores have the sequence twice, and stay sharded if either dimension can.
            whole = {place for place, _ in given}
            whole -= {place for place, dim in given if op.rule.inputs[place][dim] is not None}
            is_gathered = bool(whole)
            if is_gathered and is_harmless:
                _keep_dims(op, given, split)
        if given and is_gathered and not is_harmless:
            yield op


def _keep_dims(op: Op, given: list[tuple[int, int]], split: dict[Value, set[int]]) -> None:
    for value in op.outputs:
        same_rank = (dim for place, dim in given if len(op.inputs[place].shape) == len(value.shape))
        split[value] |= {dim for dim in same_rank if value.shape[dim] > 1}
