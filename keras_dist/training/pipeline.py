"""Runs a step's repeated blocks as pipeline stages, and all else on the whole batch under FSDP.

The step is traced twice. The first trace takes one microbatch, and keeps only the program of each
call that has blocks. The second takes the whole batch, and the backend puts those blocks into it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_dist import compat
from keras_dist.adapters import plain_paths
from keras_dist.backends import backend
from keras_dist.backends.pipelines import Blocks, BlockWeight, Cut, Staged
from keras_dist.backends.step_protocol import Keep
from keras_dist.core.errors import NoPipelineError
from keras_dist.core.formatting import bullet_list
from keras_dist.core.schedule import schedule_for
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy, stored_spec
from keras_dist.model.records import layer_record
from keras_dist.ops.remat.recompute import ESCAPE, recomputed
from keras_dist.runtime.trace import current_trace, tracing
from keras_dist.training.microbatches.stage import rows_of
from keras_dist.training.remat.blocks import Block, repeated_blocks, selected_blocks

_REMEDY = "give the axis to batch_dim_name instead of pipeline_axis"


def blocks_of(model: keras.Layer, policy: Policy) -> list[Block]:
    """Returns the blocks that may become stages. A function as `remat` can name them."""
    selected = selected_blocks(model, policy.remat) if callable(policy.remat) else []
    return selected or repeated_blocks(model)


def checked_blocks_of(model: keras.Model, policy: Policy) -> list[Block]:
    if model.run_eagerly or backend().tracer.runs_op_by_op(model):
        raise NoPipelineError(
            f"A pipeline needs a compiled step, and {model.name!r} has none: "
            f"{compat.why_not_jitted(model)} Or else {_REMEDY}."
        )
    if not (found := blocks_of(model, policy)):
        raise _no_run(model, [x.name for x in compat.sublayers(model) if x.weights])
    return found


def _no_run(model: keras.Model, names: list[str]) -> NoPipelineError:
    return NoPipelineError(
        f"The model {model.name!r} has no run of blocks to split into pipeline stages. That takes "
        f"layers of the same kind and shapes, each of which feeds the next. A layer with one "
        "matrix is a block only if it is selected. It has:"
        f"{bullet_list(names or [model.name])}Select its blocks with remat=lambda layer: ..., or "
        f"{_REMEDY}."
    )


@dataclass
class _Trace:
    policy: Policy
    cut: Cut
    keep: Keep
    owners: set[int]
    """The ids of the layers that have blocks inside."""
    programs: list[object] = field(default_factory=list)
    """What the first trace found for each call of such a layer."""
    blocks: Blocks | None = None
    """Those of the call that is being traced."""
    called: list[str] = field(default_factory=list)
    staged: list[Staged] = field(default_factory=list)

    def call(self, function: Callable[..., list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        pipelines: Any = backend().pipelines
        self.blocks = blocks = Blocks()
        try:
            if current_trace().is_in_stage or not self.programs:
                program, results = pipelines.read(function, tensors, blocks)
                self.programs.append(program)
                if isinstance(results, Exception):
                    raise results
                if not current_trace().is_in_stage:
                    raise NoPipelineError(
                        f"The step calls fewer blocks for fewer rows. Change that, or {_REMEDY}."
                    )
                return results
            given = blocks, self.programs.pop(0), self.cut, self.keep
            results, staged = pipelines.run(function, tensors, *given)
        finally:
            self.blocks = None
        self.called += blocks.names
        self.staged += staged
        return results

    @contextlib.contextmanager
    def entering(self, block: Block) -> Iterator[None]:
        _check_holds_its_tensors(block.layers[0])
        pipelines: Any = backend().pipelines
        blocks, scope = self.blocks or Blocks(), compat.stateless_scope()
        for weight in (x for layer in block.layers for x in layer.weights) if scope else ():
            if (value := scope.get_current_value(weight)) is not None:
                blocks.weights[id(value)] = BlockWeight(
                    value,
                    id(weight),
                    stored_spec(weight, self.policy),
                    weight.overwrite_with_gradient,
                )
        blocks.names.append(block.name)
        with pipelines.marking(len(blocks.names) - 1):
            yield


def _check_holds_its_tensors(layer: keras.Layer) -> None:
    if layer_record(layer).lets_tensors_escape:
        raise NoPipelineError(
            f"The layer {layer.name!r} cannot run in a pipeline: {ESCAPE}. Return that tensor or "
            f"store it on the layer, or {_REMEDY}."
        )


@dataclass(frozen=True)
class Pipeline:
    model: keras.Model
    policy: Policy
    blocks: Sequence[Block]
    keep: Keep

    def __call__(self, step: Function) -> Function:
        return functools.partial(self._run, step)

    def _run(self, step: Function, state: Nested, batch: Nested) -> Nested:
        pipelines: Any = backend().pipelines
        cut = Cut(self.policy.roles, rows_of(batch), self.policy.microbatches)
        cut = cut._replace(microbatches=min(cut.microbatches, -(-cut.rows // cut.replicas)))
        firsts = {id(block.layers[0]) for block in self.blocks}
        owners = {
            id(layer)
            for layer in compat.all_layers(self.model)
            if any(id(x) in firsts and x is not layer for x in compat.all_layers(layer))
        }
        trace = _Trace(self.policy, cut, self.keep, owners)

        def on_microbatch() -> None:
            step(
                state, keras.tree.map_structure(lambda x: x[: cut.size], batch, none_is_leaf=False)
            )

        failure = None
        with tracing(pipeline=trace):
            try:
                with tracing(is_in_stage=True, receive_gradients=lambda x: (x.weights, x.slots)):
                    pipelines.rehearse(on_microbatch)
            except NoPipelineError:
                raise
            except Exception as error:  # noqa: BLE001  After the blocks, code may need all rows.
                failure = error
            try:
                results = step(state, batch)
            except NoPipelineError as error:
                if failure is None:
                    raise
                raise NoPipelineError(
                    f"{error} Up to its last block, {self.model.name!r} must work on a microbatch "
                    f"of {cut.size} rows, where it failed: {failure}"
                ) from failure
        self._review(trace)
        return results

    def _review(self, trace: _Trace) -> None:
        model, policy, staged = self.model, self.policy, trace.staged
        if not staged:
            raise _no_run(model, trace.called or [block.name for block in self.blocks])
        record, stages = layer_record(model), staged[0].schedule.stages
        if trace.cut.rows >= record.pipelined_rows:
            inside = {name for run in staged for name in run.names}
            lines = [f"from {run.names[0]!r} on, {run.schedule}" for run in staged]
            lines += [
                f"{name!r} is in no run, and stays under FSDP"
                for name in trace.called
                if name not in inside
            ]
            record.pipelines, record.pipelined_rows = list(dict.fromkeys(lines)), trace.cut.rows
        warn = functools.partial(plain_paths.warn_once, model, policy=policy)
        longest = max(staged, key=lambda run: len(run.names))
        if policy.microbatches < stages:
            bubble = schedule_for(stages, policy.microbatches, len(longest.names)).bubble
            message = (
                f"With microbatches={policy.microbatches}, fewer than its {stages} stages, the "
                f"pipeline of {model.name!r} is idle for {bubble:.0%} of its time (the bubble). "
                f"Pass microbatches={4 * stages} or more."
            )
            warn("bubble", message)
        if len(longest.names) < stages:
            message = (
                f"The pipeline of {model.name!r} has {stages} stages for {len(longest.names)} "
                f"blocks, from {longest.names[0]!r} on, so some are idle. Make its axis smaller."
            )
            warn("idle stages", message)
        if mixing := [name for run in staged for name in run.mixing]:
            message = (
                f"These blocks of {model.name!r} mix the rows of a batch. In a pipeline they see "
                f"one microbatch at a time, so the numbers are not the whole batch's:"
                f"{bullet_list(mixing)}Use layers that treat each row alone, such as "
                f"LayerNormalization, or {_REMEDY}."
            )
            warn("microbatches", message)


def describe(model: keras.Layer, policy: Policy) -> list[str]:
    """Returns the lines of a summary. Before the first step, it counts on blocks of one kind."""
    if not policy.roles.stages:
        return []
    lines, stages = layer_record(model).pipelines, policy.abstract_mesh.count(policy.roles.stages)
    if not lines:
        count = len(blocks_of(model, policy))
        expected = count > 1 and schedule_for(stages, policy.microbatches, count)
        lines = [f"expected to be {expected}" if expected else "the model has no run of blocks"]
    return [f"Pipeline: {line}." for line in lines]


def has_stages(layer: keras.Operation) -> bool:
    trace = current_trace().pipeline
    return trace is not None and trace.blocks is None and id(layer) in trace.owners


def call_with_stages(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    """Gives the outermost layer around the blocks its own trace, which the backend rewrites."""
    if compat.in_symbolic_scope() or any(
        isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((args, kwargs))
    ):
        return original(layer, *args, **kwargs)
    _check_holds_its_tensors(layer)
    notes: dict[int, Any] = {}

    def with_hidden_states(*args: object, **kwargs: object) -> Nested:
        outputs = original(layer, *args, **kwargs)
        for place, x in enumerate(keras.tree.flatten(outputs)):
            if backend().arrays.is_traced(x) and (logits := compat.origin_of(x)) is not None:
                notes[place] = logits
        return outputs, [logits.head.hidden for logits in notes.values()]

    trace, layers = current_trace().pipeline, compat.layers_in_order(layer)
    outputs, states = recomputed(trace.call, with_hidden_states, (args, kwargs), layers)
    # The fused loss needs the logits' notes, and those the hidden states of this outer trace.
    leaves, heads = keras.tree.flatten(outputs), dict[int, Any]()
    for (place, logits), hidden in zip(notes.items(), states, strict=True):
        head = heads.setdefault(id(logits.head), logits.head.with_hidden(hidden))
        compat.set_origin(leaves[place], logits._replace(head=head))
    return outputs
