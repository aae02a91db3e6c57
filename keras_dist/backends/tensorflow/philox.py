"""Single elements of `tf.random.stateless_uniform`, so that dropout can be drawn tile by tile."""

from dataclasses import dataclass

import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.rules.random import PHILOX_OR_AUTO
from keras_dist.core.types import Tensor

# Philox 4x32, by Salmon, Moraes, Dror and Shaw (2011).
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}


def draws(op: tf.Operation) -> bool:
    """Whether `Uniform` reproduces this random op's numbers."""
    is_philox = tf.get_static_value(op.inputs[3]) in PHILOX_OR_AUTO and op.inputs[2].shape == (2,)
    return is_philox and op.outputs[0].dtype in _MANTISSA_BITS


@dataclass(frozen=True)
class Uniform:
    """Philox's uniform numbers at given indices. Each count yields four, from words' low bits."""

    shape: tuple[int, ...]
    dtype: tf.DType

    def __call__(self, key: Tensor, low: Tensor, high: Tensor, *index: Tensor) -> Tensor:
        place = tf.constant(0, tf.int64)
        for size, own in zip(self.shape, index, strict=True):
            place = place * size + tf.cast(own, tf.int64)
        start, step = tf.cast(low, tf.uint64), tf.cast(place // 4, tf.uint64)
        carry = tf.cast(start + step < start, tf.uint64)
        words = [*_halves(start + step), *_halves(tf.cast(high, tf.uint64) + carry)]
        keys = _halves(tf.cast(key, tf.uint64))
        for _ in range(_ROUNDS):
            first, second = (
                _halves(tf.cast(word, tf.uint64) * tf.constant(factor, tf.uint64))
                for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
            )
            mixed = _xor(second[1], words[1], keys[0]), _xor(first[1], words[3], keys[1])
            words = [mixed[0], second[0], mixed[1], first[0]]
            keys = [x + tf.constant(n, tf.uint32) for x, n in zip(keys, _KEY_STEPS, strict=True)]
        lane, words = place % 4, [tf.bitcast(word, tf.int32) for word in words]
        word = tf.where(lane < 2, *(tf.where(lane % 2 < 1, *words[i : i + 2]) for i in (0, 2)))
        steps = 2 ** _MANTISSA_BITS[self.dtype]
        return tf.cast(tf.cast(word % steps, tf.float32) / steps, self.dtype)


def _halves(x: Tensor) -> list[Tensor]:
    shifted = tf.bitwise.right_shift(x, tf.constant(32, tf.uint64))
    return [tf.cast(x, tf.uint32), tf.cast(shifted, tf.uint32)]


def _xor(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return tf.bitwise.bitwise_xor(tf.bitwise.bitwise_xor(first, second), third)
