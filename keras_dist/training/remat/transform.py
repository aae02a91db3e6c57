"""Checkpoints the chosen blocks while a step is traced, without changing the model."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import keras

from keras_dist import compat
from keras_dist.adapters import plain_paths
from keras_dist.backends import backend
from keras_dist.backends.step_protocol import Keep, Rematerializer
from keras_dist.core.types import Function, Nested, Tensor, unchanged
from keras_dist.model.policy import Policy, active_policy, stored_spec
from keras_dist.model.records import layer_record
from keras_dist.ops.manual.local_tensors import on_shard
from keras_dist.ops.remat.recompute import ESCAPE, recomputed
from keras_dist.runtime.trace import current_trace, tracing
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.training.remat.blocks import Block

_KEPT = {"inputs": "only their inputs", "products": "their matmul outputs"}


@dataclass(frozen=True)
class Remat:
    """An activation-checkpointing policy. Each higher level makes one more block save less."""

    blocks: Sequence[Block]
    level: int
    policy: Policy

    def keeps(self) -> dict[Block, Keep]:
        options, count = backend().autodiff.KEEPS, len(self.blocks)
        levels = ((self.level - index - 1) // count for index in range(count))
        return {b: options[n] for b, n in zip(self.blocks, levels, strict=True) if n >= 0}

    def scope(self) -> AbstractContextManager[None]:
        return tracing(remat=_Trace(self.keeps(), self.policy, backend().autodiff.rematerializer()))

    def __call__(self, step: Function) -> Function:
        def run(*arguments: Nested) -> Nested:
            with self.scope():
                return step(*arguments)

        return run

    def __str__(self) -> str:
        counts = Counter(self.keeps().values())
        kept = " and ".join(f"{count} save {_KEPT[keep]}" for keep, count in counts.items())
        return f"of {len(self.blocks)} blocks, from {self.blocks[0].name!r} on, {kept}"


class _Trace:
    def __init__(
        self, keeps: dict[Block, Keep], policy: Policy, checkpoint: Rematerializer
    ) -> None:
        self.keeps, self._policy, self._checkpoint = keeps, policy, checkpoint
        self.by_layer = {id(block.layers[0]): block for block in keeps if not block.graph}
        self.by_first_node = {id(block.nodes[0]): block for block in keeps if block.graph}
        self.graphs = {id(block.graph) for block in keeps}

    def call(self, block: Block, function: Function, arguments: Nested) -> Nested:
        leaves = keras.tree.flatten(arguments)
        is_local = on_shard() or any(isinstance(x, keras.KerasTensor) for x in leaves)
        if is_local or compat.in_symbolic_scope() or not all(x.built for x in block.layers):
            return function(*arguments[0], **arguments[1])
        pipeline = current_trace().pipeline
        with pipeline.entering(block) if pipeline else nullcontext():
            return self._checkpointed(block, function, arguments)

    def _checkpointed(self, block: Block, function: Function, arguments: Nested) -> Nested:
        if layer_record(block.layers[0]).lets_tensors_escape:
            self._refuse(block, ESCAPE)
            return function(*arguments[0], **arguments[1])
        refuse = functools.partial(self._refuse, block)
        checkpoint = functools.partial(self._checkpoint, keep=self.keeps[block], refuse=refuse)
        layers = [inner for layer in block.layers for inner in compat.layers_in_order(layer)]
        with tracing(remat=None, is_in_block=True):  # A shared layer may be a block elsewhere.
            inner = functools.partial(self._with_sharded_gradients, block, function)
            return recomputed(checkpoint, inner, arguments, layers)

    def _refuse(self, block: Block, cause: str) -> None:
        plain_paths.note(block.layers[0], "no rematerialization", cause)
        message = (
            f"The block {block.name!r} is not rematerialized: {cause}. Change that, or leave it "
            "out with remat=lambda layer: ..."
        )
        plain_paths.warn_once(block.layers[0], "remat", message, self._policy)

    def _with_sharded_gradients(
        self, block: Block, function: Function, /, *args: object, **kwargs: object
    ) -> Nested:
        """Calls a block with its weights' layouts restated, since a compiled loop loses them."""
        scope, policy = compat.stateless_scope(), self._policy
        for weight in (w for layer in block.layers for w in layer.weights) if scope else ():
            spec, value = stored_spec(weight, policy), scope.get_current_value(weight)
            if value is not None and spec and len(spec) > 1:
                scope.state_mapping[id(weight)] = constrain(value, policy.abstract_mesh, spec)
        return function(*args, **kwargs)


def is_block(operation: keras.Operation) -> bool:
    return (trace := current_trace().remat) is not None and id(operation) in trace.by_layer


def call_block(
    original: Function, operation: keras.Operation, /, *args: object, **kw: object
) -> Nested:
    trace = current_trace().remat
    block = trace.by_layer[id(operation)]
    return trace.call(block, functools.partial(original, operation), (args, kw))


def run_graph(
    original: Function,
    graph: keras.Function,
    inputs: Nested,
    operation_fn: Function = unchanged,
    call_fn: Function | None = None,
) -> Nested:
    trace = current_trace().remat
    if trace is None or id(graph) not in trace.graphs or call_fn:
        return original(graph, inputs, operation_fn, call_fn)
    tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))
    pending, outputs = compat.nodes_of(graph), set(map(id, graph.outputs))
    while pending:
        block = trace.by_first_node.get(id(pending[0]))
        if block is None or block.graph is not graph:
            compat.run_nodes([pending.pop(0)], tensors, operation_fn)
            continue
        pending = pending[len(block.nodes) :]
        later = {id(x) for node in pending for x in node.input_tensors} | outputs
        needed = (id(x) for node in block.nodes for x in node.input_tensors)
        taken = list(dict.fromkeys(key for key in needed if key in tensors))
        given = [id(x) for node in block.nodes for x in node.outputs if id(x) in later]
        stretch = functools.partial(_run_stretch, block, taken, given, operation_fn)
        results = trace.call(block, stretch, (tuple(tensors[key] for key in taken), {}))
        tensors.update(zip(given, results, strict=True))
    return compat.outputs_of(graph, tensors)


def _run_stretch(
    block: Block, taken: list[int], given: list[int], operation_fn: Function, *inputs: Tensor
) -> list[Tensor]:
    tensors = dict(zip(taken, inputs, strict=True))
    compat.run_nodes(block.nodes, tensors, operation_fn)
    return [tensors[key] for key in given]


def keras_remat(original: Function, /, f: Function) -> Function:
    """Replaces `keras.remat`, which `keras.RematScope` uses, to keep masks, updates and losses."""
    if active_policy() is None:
        return original(f)
    owner = getattr(f, "__self__", None)
    layers = compat.layers_in_order(owner) if isinstance(owner, keras.Layer) else []
    run = functools.partial(recomputed, backend().autodiff.checkpoint, f)
    return lambda *args, **kwargs: run((args, kwargs), layers)
