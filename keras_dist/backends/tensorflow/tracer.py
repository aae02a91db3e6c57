"""Reading a model's step as a program, without running it."""

from typing import Any

import keras
import tensorflow as tf

from keras_dist.backends.tensorflow import execution, tensors
from keras_dist.backends.tensorflow.spmd.ir import Block, Value


def trace_step(model: Any, kind: str, batch: Any) -> tuple[Block, dict[int, Value]]:
    """The batch's tensors are the first parameters. The map gives others by their handle's id."""
    step = getattr(model, f"{kind}_step")
    leaves = keras.tree.flatten(batch)
    arrays = [tf.convert_to_tensor(x) for x in leaves if hasattr(x, "__array__")]

    def call(*traced: Any) -> Any:
        remaining = iter(traced)
        filled = [next(remaining) if hasattr(x, "__array__") else x for x in leaves]
        return step(keras.tree.pack_sequence_as(batch, filled))

    function = tf.function(call).get_concrete_function(*map(tf.TensorSpec.from_tensor, arrays))
    arguments = [*arrays, *function.captured_inputs]
    find = execution.sources_of(function._inference_function)
    source = find(tf.compat.as_str(function._inference_function.name))
    found = map(tensors.shards_of, arguments)
    infos = [
        shards.operand.info if shards else tensors.describe(argument)
        for argument, shards in zip(arguments, found, strict=True)
    ]
    block = execution.reader(find).read(source, infos)
    block.prune()
    return block, dict(zip(map(id, arguments), block.params, strict=True))
