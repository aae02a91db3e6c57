"""Context parallelism: saying where a model's sequence does not stay split."""

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import longest_of
from keras_dist.core.formatting import bullet_list
from keras_dist.core.graph import Variable
from keras_dist.core.types import Nested, StepKind, unchanged
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.runtime.reporting import report
from keras_dist.runtime.trace import tracing
from keras_dist.training.sequence_flow import gathering_ops


def review(model: keras.Model, kind: StepKind, batch: Nested, policy: Policy) -> None:
    """Reports each finding once for the model."""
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
    """The first such op of each, by the layer's path."""
    if model.run_eagerly or backend().tracer.runs_op_by_op(model):
        return {}
    if type(model).call is not keras.Model.call:
        kind = "predict"  # The forward pass says it all, and is traced sooner.
    variables = [Variable(i.key, i.shape, 4, None, None, i.variable) for i in inventory(model)]
    with tracing(labels_ops=True), compat.names_and_seeds_restored():
        graph, _ = backend().tracer.read_step(
            model, kind, batch, variables, policy.roles, unchanged
        )
    found: dict[str, str] = {}
    for op in gathering_ops(graph, policy.roles.sequence, backend().traits.ops_with_halos):
        if op.label and op.label != SCOPE:
            found.setdefault(op.label, op.name)
    return {path: name for path, name in found.items() if not _is_inside(path, found)}


def _is_inside(path: str, others: dict[str, str]) -> bool:
    """As a recurrent layer's cell is. A model's own ops do not hide those of its layers."""
    return any("/" in other and path.startswith(f"{other}/") for other in others)
