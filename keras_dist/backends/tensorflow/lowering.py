"""A dry run's estimates. They come from the partitioned step, as no compiler sees all of it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_dist.backends.step_protocol import CompiledStep
from keras_dist.backends.tensorflow import execution
from keras_dist.backends.tensorflow.spmd.ir import OPAQUE
from keras_dist.backends.tensorflow.spmd.transfers import Sent, local_shape
from keras_dist.backends.tensorflow.tensors import shards_of
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Tensor


class Partitioned:
    lowered = None

    def __init__(self, step: tuple[Any, list[Tensor]], model_flops: float) -> None:
        """`step` is a concrete function and its arguments."""
        self._step, self.model_flops = step, model_flops
        self.notes = [
            "On TensorFlow the peak is an estimate, from the order of the partitioned step's ops."
        ]

    def compile(self, mesh: Mesh, slices: Sequence[int], chip: Hardware) -> CompiledStep:
        function, arguments = self._step
        call = execution.Call(arguments, mesh)
        program = execution.partition_function(function._inference_function, call)
        infos = [shards.operand.info for shards in map(shards_of, arguments) if shards]
        state = sum(
            math.prod(local_shape(mesh, info.content.shape or (), info.home))
            * tf.as_dtype(info.content.dtype).size
            for info in infos
            if info.content and info.home is not None and info.content.dtype not in OPAQUE
        )
        each = (x._replace(runs=x.runs_in_a_round) for x in program.sent if x.runs_in_a_round)
        uses, per_token = _uses(program.sent, mesh, slices), _uses(each, mesh, slices)
        peak, flops = state + program.temporary_bytes, self.model_flops / len(mesh.devices)
        return CompiledStep(program.definition, peak, flops, 0, uses, None, per_token)


def _uses(transfers: Iterable[Sent], mesh: Mesh, slices: Sequence[int]) -> list[CollectiveUse]:
    counts: Counter[tuple[str, tuple[str, ...], bool]] = Counter()
    sizes = counts.copy()
    for sent in transfers:
        axes = tuple(name for name in mesh.axis_names if name in sent.axes)
        members = (mesh.holder(0, axes, index) for index in range(mesh.count(axes)))
        kind = "collective-permute" if sent.kind == "permute" else sent.kind.replace("_", "-")
        key = kind, axes, len({slices[device] for device in members}) > 1
        counts[key] += sent.runs
        sizes[key] += sent.runs * sent.nbytes
    return [CollectiveUse(*key, counts[key], nbytes) for key, nbytes in sizes.most_common()]
