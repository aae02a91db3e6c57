"""Reads the `Workload` that `search` needs from one trace of the train step, with no weights."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import keras

from keras_dist import compat
from keras_dist.adapters import heads
from keras_dist.adapters.experts.weights import expert_count
from keras_dist.backends import backend
from keras_dist.backends.ownership import process_index
from keras_dist.core.errors import LayoutWarning
from keras_dist.core.graph import Graph, Variable
from keras_dist.core.types import Device, Nested, StepKind, Transform
from keras_dist.distributions import tensor_parallel
from keras_dist.distributions.fully_sharded import FullyShardedDataParallel
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import VariableInfo
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import item_bytes, variable_bytes
from keras_dist.ops.attention.shards import SCOPE
from keras_dist.planner.demands import Demands, demands_of
from keras_dist.planner.workload import Weight, Workload
from keras_dist.runtime.trace import tracing
from keras_dist.sharding.device_mesh import DeviceMesh
from keras_dist.tools.dry_run import run_dry
from keras_dist.training.remat.blocks import Block, repeated_blocks


class _Read(BaseException):
    """Ends `fit` before its first step, and carries the workload out."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload


class _Probe(FullyShardedDataParallel):
    """A distribution that uses the planning hook to read the step before it is compiled."""

    plans = True

    def wants_plan(self, model: keras.Model, kind: StepKind) -> bool:
        return True

    def plan_step(
        self, model: keras.Model, kind: StepKind, batch: Nested, share: float, transform: Transform
    ) -> None:
        infos = inventory(model)
        variables, tracer = list(map(_variable, infos)), backend().tracer
        with tracing(labels_ops=True):
            graph, _ = tracer.read_step(model, kind, batch, variables, self.roles, transform)
        raise _Read(_workload(model, infos, graph, kind))


def _variable(info: VariableInfo) -> Variable:
    weight = info.weight.key if info.weight else None
    return Variable(info.key, info.shape, item_bytes(info.variable), None, weight, info.variable)


def read_workload(
    build_model: Callable[[], keras.Model],
    batch_for: Callable[[keras.Model], Nested],
    devices: Sequence[Device],
    step: str,
) -> Workload:
    own = (x for x in devices if backend().processes.owner_of(x) == process_index())
    mesh = DeviceMesh((1,), ("one",), [next(own, devices[0])])
    batches = []

    def batch_of(model: keras.Model) -> Nested:
        batches.append(batch_for(model))
        return batches[0]

    def read_generation(model: keras.Model) -> None:
        shapes = (tuple(x.shape) for x in keras.tree.flatten(batches[0][0]))
        rows, length = (*max(shapes, key=lambda shape: len(shape) == 2), 1)[:2]
        job, caches = (
            _workload(model, inventory(model), Graph(), step),
            layer_record(model).cache_bytes,
        )
        raise _Read(replace(job, rows=rows, prompt_length=length, cache_bytes=sum(caches.values())))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LayoutWarning)  # The winner's dry run gives its own.
            probe = _Probe(mesh, batch_dim_name="one", remat=None, fused_loss=True)
            run_dry(build_model, batch_of, probe, False, step, read_generation)
    except _Read as read:
        return read.workload
    raise ValueError(f"The model ran no {step} step of Keras's, so there is none to read.")


def _workload(model: keras.Model, infos: list[VariableInfo], graph: Graph, step: str) -> Workload:
    blocks = repeated_blocks(model)
    paths = {compat.scope_path(x): index for index, each in enumerate(blocks) for x in each.layers}

    @functools.cache
    def block_of(path: str) -> int | None:
        return paths.get(path, block_of(path.rpartition("/")[0])) if path else None

    weights = [info for info in infos if info.record.role != "slot"]
    labels = {op.label for op in graph.ops if op.label and op.label not in (SCOPE, model.name)}
    experts = {info.key for info in weights if expert_count(info)}
    demands = (
        demands_of(graph, {label: block_of(label) for label in labels}, experts)
        if graph.ops
        else Demands()
    )
    state = {info.key: variable_bytes(info.variable) for info in weights}
    for slot in (info for info in infos if info.weight and step == "train"):
        state[slot.weight.key] += variable_bytes(slot.variable)  # type: ignore[union-attr]
    loss_path = layer_record(model).loss_paths.get(step, "")

    def described(info: VariableInfo) -> Weight:
        dims = tensor_parallel.role_of(info).dims if len(info.shape) > 1 else ()
        is_head = info.layer and loss_path.startswith(f"fused with {info.layer.name!r}")
        classes = heads.classes_of(info.layer) if is_head else 0
        is_trained = bool(
            info.variable.trainable and info.record.role == "weight" and step == "train"
        )
        return Weight(
            info.shape,
            state[info.key],
            math.prod(info.shape) * demands.copies.get(info.key, 0),
            variable_bytes(info.variable) * is_trained,
            info.shape[dims[0]] if dims else 0,
            expert_count(info) or 0,
            classes * (classes in info.shape and info.key in demands.copies),
            block_of(info.key),
        )

    shape = max((op.outputs[0].shape for op in graph.batch), key=len)[:2] if graph.batch else ()
    rows, length = (*shape, 1, 1)[:2]
    shapes = (x.shape for op in graph.ops for x in op.outputs)
    has_sequence = any(len(each) == 3 and each[:2] == shape for each in shapes)
    is_recurrent = any(isinstance(layer, keras.layers.RNN) for layer in compat.all_layers(model))
    length = length if has_sequence and not is_recurrent else 1
    period = _period(blocks) if backend().pipelines and demands.passed else 0
    own = list(map(described, weights))
    return Workload(model.name, rows, length, own, len(blocks), demands, step, period=period)


def _period(blocks: list[Block]) -> int:
    """Returns after how many blocks their weights repeat, or 0 if they suit no pipeline."""
    inside = (x for block in blocks for layer in block.layers for x in compat.all_layers(layer))
    if any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in inside):
        return 0  # Microbatches would change the numbers.
    kinds = [[tuple(x.shape) for layer in block.layers for x in layer.weights] for block in blocks]
    return next((n for n in range(1, len(kinds) // 2 + 1) if kinds[n:] == kinds[:-n]), 0)
