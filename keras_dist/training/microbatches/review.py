"""Warns of layers that mix a batch's rows, and so give other numbers in microbatches."""

from collections.abc import Iterator

import keras

from keras_dist import compat
from keras_dist.adapters import overrides, plain_paths
from keras_dist.backends import backend
from keras_dist.core.formatting import bullet_list
from keras_dist.core.graph import Graph, Value, Variable
from keras_dist.core.types import Nested
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.runtime.trace import tracing


def review(model: keras.Model, batch: Nested, policy: Policy) -> None:
    if "microbatches" in (seen := layer_record(model).warned_of):
        return
    layers = compat.layers_by_path(model)
    norms = (keras.layers.BatchNormalization,)
    found = [path for path, x in layers.items() if isinstance(x, norms) and x.trainable]
    is_known = (overrides.is_from_keras(type(x).call) or compat.is_ours(x) for x in layers.values())
    has_lambda = any(isinstance(x, keras.layers.Lambda) for x in layers.values())
    if (has_lambda or not all(is_known)) and not (
        model.run_eagerly or backend().tracer.runs_op_by_op(model)
    ):
        found += _reducing_rows(_forward_graph(model, batch, policy))
    if found:
        message = (
            f"These layers of {model.name!r} mix the rows of a batch. With microbatches="
            f"{policy.microbatches} they see one microbatch at a time, so the numbers are not the "
            f"whole batch's:{bullet_list(list(dict.fromkeys(found)))}Use layers that treat each "
            "row alone, such as LayerNormalization, or pass microbatches=1."
        )
        plain_paths.warn_once(model, "microbatches", message, policy)
    seen.add("microbatches")


def _forward_graph(model: keras.Model, batch: Nested, policy: Policy) -> Graph:
    def forward(*given: Nested) -> Nested:
        x = keras.utils.unpack_x_y_sample_weight(given[-1])[0]
        options = {"training": True} if compat.takes_training(model) else {}
        return (
            model.stateless_call(*given[0], x, **options)[0] if given[1:] else model(x, **options)
        )

    if type(model).call is keras.Model.call:  # Only its own train_step knows how it is called.
        return Graph()
    variables = [Variable(i.key, i.shape, 4, None, None, i.variable) for i in inventory(model)]
    tracer = backend().tracer
    with tracing(labels_ops=True), compat.names_and_seeds_restored():
        step = tracer.simplify(forward, makes_loops=False)
        return tracer.read_step(model, "predict", batch, variables, policy.roles, lambda _: step)[0]


def _reducing_rows(graph: Graph) -> Iterator[str]:
    """Follows the batch's first dimension, and yields the layers that sum over it."""
    rows: dict[Value, set[int]] = {op.outputs[0]: {0} for op in graph.batch}
    for op in graph.ops:
        given = [(place, dim) for place, x in enumerate(op.inputs) for dim in rows.get(x, ())]
        if given and op.rule is None:  # A layout's constraint, or a region, keeps the rows first.
            rows |= {x: {0} for x in op.outputs if x.shape[:1] == op.inputs[given[0][0]].shape[:1]}
        elif given and op.rule is not None:
            factors = {op.rule.inputs[place][dim] for place, dim in given} - {None}
            for x, dims in zip(op.outputs, op.rule.outputs, strict=False):
                rows[x] = {dim for dim, own in enumerate(dims) if own in factors}
            is_lost = factors and not any(rows.get(x) for x in op.outputs)
            if is_lost and op.rule.reducer and op.label and op.label != SCOPE:
                yield op.label
