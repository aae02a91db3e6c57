"""Values and gradients through `tf.function` and `tf.GradientTape`."""

import numpy as np
import tensorflow as tf

from integration_tests.sweep.arrays import cotangent


def evaluate(function, inputs, trainable, state, route):
    def forward_and_backward(*tensors):
        sources = _inexact(tensors)
        with tf.GradientTape() as tape:
            tape.watch(list(sources.values()))
            outputs = function(*tensors)
        sources.update({len(tensors) + index: w.value for index, w in enumerate(trainable)})
        targets = _inexact(outputs)
        if not (sources and targets):
            return outputs, {}
        seeds = [_cotangent_of(y, index) for index, y in targets.items()]
        gradients = tape.gradient(list(targets.values()), sources, output_gradients=seeds)
        return outputs, {i: tf.convert_to_tensor(g) for i, g in gradients.items() if g is not None}

    def forward_only(*tensors):
        return function(*tensors), {}

    step = forward_and_backward if route.gradients else forward_only
    tensors = [tf.constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
    outputs, gradients = (tf.function(step) if route.compiled else step)(*tensors)
    return outputs, state, gradients


def _inexact(values):
    return {
        index: x
        for index, x in enumerate(values)
        if tf.is_tensor(x) and (x.dtype.is_floating or x.dtype.is_complex)
    }


def _cotangent_of(y, index):
    if y.shape.is_fully_defined():
        return tf.constant(cotangent(y.shape.as_list(), index).astype(y.dtype.as_numpy_dtype))
    steps = tf.cast(tf.range(tf.size(y)), "float32")
    return tf.cast(tf.reshape(tf.cos(0.7 * steps + index), tf.shape(y)), y.dtype)
