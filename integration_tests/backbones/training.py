"""Two SGD steps on a backbone, and the comparison of two such runs."""

import dataclasses

import keras
import numpy as np
from keras import ops

from integration_tests.backbones.inputs import BATCH_SIZE

_STEPS = 2
_LEARNING_RATE = 0.02
_TARGETS = np.linspace(-1.0, 0.0, BATCH_SIZE, dtype="float32")[:, None]

_LOSS_TOLERANCE = 1e-5
_UPDATE_TOLERANCE = 1e-3
# Some true gradients are zero (a key's bias, a bias before batch normalization). What such a
# weight receives is rounding error, which scales with the other weights' updates.
_CANCELLATION_TOLERANCE = 1e-5
_ROUNDING = _STEPS * np.finfo("float32").eps


class Scorer(keras.Model):
    """Gives each example one number that depends on every element of every float output."""

    def __init__(self, backbone):
        super().__init__(name="scorer")
        self.backbone = backbone
        self.built = True

    def call(self, inputs, training=False):
        outputs = keras.tree.flatten(self.backbone(inputs, training=training))
        scores = [
            _score(output) for output in outputs if keras.backend.is_float_dtype(output.dtype)
        ]
        return sum(scores) / len(scores)


def _score(output):
    # A plain mean would be constant after a normalization, and blind to swapped elements.
    shape = [size or 1 for size in output.shape[1:]]
    pattern = np.random.default_rng(0).uniform(-1.0, 1.0, shape).astype("float32")
    errors = ops.square(ops.tanh(output) - pattern)
    return ops.expand_dims(ops.mean(errors, axis=tuple(range(1, len(output.shape)))), -1)


@dataclasses.dataclass(frozen=True)
class Run:
    """The loss of each step, and the weights before the first and after the last."""

    losses: list[float]
    initial_weights: list[np.ndarray]
    final_weights: list[np.ndarray]


def jittered_weights(backbone) -> list[np.ndarray]:
    """The backbone's weights plus noise: a zero hides a bias added twice, or blocks a gradient."""
    rng = np.random.default_rng(0)
    weights = backbone.get_weights()
    return [
        (weight + rng.normal(0.0, 0.02, weight.shape)).astype(weight.dtype)
        if variable.trainable
        else weight
        for variable, weight in zip(backbone.weights, weights, strict=True)
    ]


def train(backbone, inputs, initial_weights) -> Run:
    """Trains the backbone in place, starting from `initial_weights`."""
    backbone.set_weights(initial_weights)
    model = Scorer(backbone)
    model.compile(keras.optimizers.SGD(_LEARNING_RATE), "mse")
    losses = [float(model.train_on_batch(inputs, _TARGETS)) for _ in range(_STEPS)]
    return Run(losses, initial_weights, backbone.get_weights())


def find_mismatches(variables, expected: Run, actual: Run) -> list[str]:
    """Describes where `actual` differs from `expected`: the loss, then the worst weight first.

    Raises:
        ValueError: if `expected` diverged, or moved too little to tell right from wrong.
    """
    if not all(np.isfinite(values).all() for values in [expected.losses, *expected.final_weights]):
        raise ValueError(f"The run on one device is not finite. Its losses: {expected.losses}.")
    updates = [
        _largest_difference(final, initial)
        for final, initial in zip(expected.final_weights, expected.initial_weights, strict=True)
    ]
    largest_update = max(
        update for variable, update in zip(variables, updates, strict=True) if variable.trainable
    )
    if largest_update * _UPDATE_TOLERANCE < _ROUNDING:
        raise ValueError(f"No weight moved by more than {largest_update:.1e} on one device.")

    wrong_weights = []
    for variable, update, truth, weight in zip(
        variables, updates, expected.final_weights, actual.final_weights, strict=True
    ):
        error = _largest_difference(weight, truth)
        tolerance = (
            _UPDATE_TOLERANCE * update
            + _CANCELLATION_TOLERANCE * largest_update
            + _ROUNDING * _largest_difference(truth, 0.0)
        )
        if not error <= tolerance:  # Written so that NaN fails.
            message = f"{variable.path} is off by {error:.1e} in an update of {update:.1e}"
            wrong_weights.append((error / tolerance, message))

    mismatches = [message for _, message in sorted(wrong_weights, reverse=True)]
    if not np.allclose(actual.losses, expected.losses, rtol=_LOSS_TOLERANCE, atol=0.0):
        mismatches.insert(0, f"the losses are {actual.losses}, not {expected.losses}")
    return mismatches


def _largest_difference(first, second):
    return float(np.max(np.abs(np.asarray(first, "float64") - second), initial=0.0))
