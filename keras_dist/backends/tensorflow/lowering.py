"""A dry run's estimates. They come from the partitioned step, as no compiler sees all of it."""

import math
from collections import Counter
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_dist.backends.step_protocol import CompiledStep, StepSettings
from keras_dist.backends.tensorflow import execution, tracer
from keras_dist.backends.tensorflow.spmd.ir import OPAQUE
from keras_dist.backends.tensorflow.spmd.transfers import local_shape
from keras_dist.backends.tensorflow.tensors import shards_of
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Nested


class Partitioned:
    lowered = None

    def __init__(self, model: keras.Model, settings: StepSettings, batch: Nested) -> None:
        self._step = tracer.concrete_step(model, settings.kind, batch, settings.transform)
        self.model_flops = tracer.train_flops(model, batch)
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
        counts: Counter[tuple[str, tuple[str, ...], bool]] = Counter()
        sizes = counts.copy()
        for sent in program.sent:
            axes = tuple(name for name in mesh.axis_names if name in sent.axes)
            members = (mesh.holder(0, axes, index) for index in range(mesh.count(axes)))
            kind = "collective-permute" if sent.kind == "permute" else sent.kind.replace("_", "-")
            key = kind, axes, len({slices[device] for device in members}) > 1
            counts[key] += sent.runs
            sizes[key] += sent.runs * sent.nbytes
        uses = [CollectiveUse(*key, counts[key], nbytes) for key, nbytes in sizes.most_common()]
        flops = self.model_flops / len(mesh.devices)
        return CompiledStep(program.definition, state + program.temporary_bytes, flops, 0, uses)
