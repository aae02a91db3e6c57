"""Reproducible inputs. Sizes are even, so they shard, and differ, so mixed-up axes show."""

import numpy as np

SHAPE = (4, 6, 8)


class Weight(np.ndarray):
    """An op's input that has no batch dimension, such as a kernel: it is placed like a weight."""


def normal(shape=SHAPE, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def uniform(low, high, shape=SHAPE, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype("float32")


def integers(low, high, shape=SHAPE, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype("int32")


def booleans(shape=SHAPE, seed=0, true_share=0.5):
    return uniform(0, 1, shape, seed) < true_share


def probabilities(shape=SHAPE, seed=0):
    scores = np.exp(normal(shape, seed))
    return scores / scores.sum(axis=-1, keepdims=True)


def one_hot(shape=SHAPE, seed=0):
    return np.eye(shape[-1], dtype="float32")[integers(0, shape[-1], shape[:-1], seed)]


def weight(*shape, seed=0):
    return np.asarray(0.3 * normal(shape, seed + 100)).view(Weight)


def positive_definite(*shape):
    """Well-conditioned matrices, so that rounding stays far below the tolerance."""
    factor = 0.3 * normal(shape)
    return factor @ factor.swapaxes(-1, -2) + np.eye(shape[-1], dtype="float32")


def cotangent(shape, output_index):
    """Non-uniform, because a gradient of ones hides misplaced rows and cancels in a softmax."""
    return np.cos(0.7 * np.arange(np.prod(shape, dtype=int)) + output_index).reshape(shape)


X = normal()
Y = normal(seed=1)
MATRIX = normal((4, 6))
VECTOR = normal((8,))
POSITIVE = uniform(0.5, 2.0)
FRACTIONS = uniform(0.05, 0.95)
IDS = integers(0, 8, (4, 6))
# Rows of different lengths, so that each shard of the batch has its own mask.
MASK = np.arange(6) < np.array([[6], [2], [5], [3]])
RGB = uniform(0, 1, (4, 6, 8, 3))
# Channels-last batches, by their number of spatial dimensions.
SPATIAL = {1: X, 2: normal((4, 6, 10, 8)), 3: normal((4, 6, 4, 6, 8))}
