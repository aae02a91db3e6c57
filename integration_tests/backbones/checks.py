"""The check of one backbone: is it sharded, and does it train as on one device?"""

import dataclasses

import keras
import numpy as np

from integration_tests.backbones import catalog, footprint, training
from integration_tests.backbones.inputs import inputs_for

MIN_SHARDED_MATRIX_SHARE = 0.98

_SEED = 0
_EXAMPLES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Result:
    """What `check` found. The backbone passes if `problems` is empty.

    Attributes:
        device_share: the share of all weight bytes that the fullest device holds.
        sharded_matrix_share: the share of matrix (rank >= 2) bytes that no device holds whole.
        step_matches: whether two SGD steps gave one device's losses and weights.
        problems: one sentence for each requirement that is not met.
    """

    device_share: float
    sharded_matrix_share: float
    step_matches: bool
    problems: list[str]


def check(name: str, remat: bool = False) -> Result:
    """Trains a backbone on one device and on a 2x2 mesh, and compares the two.

    The process needs four devices, and no global distribution.

    Example:
        assert check("LlamaBackbone").problems == []
    """
    import keras_dist as kd  # Not at the top: `check_reference` runs on Keras alone.

    reference = _build_reference(name)
    inputs = inputs_for(name, reference)
    weights = training.jittered_weights(reference)
    expected = training.train(reference, inputs, weights)

    mesh = kd.DeviceMesh((2, 2), ("fsdp", "tensor"), kd.list_devices()[:4])
    distribution = kd.FullyShardedDataParallel(
        mesh,
        batch_dim_name="fsdp",
        tensor_axis="tensor",
        remat=_blocks_of(reference) if remat else "auto",
    )
    with distribution.scope():
        backbone = _build_seeded(name)
        actual = training.train(backbone, inputs, weights)

    # Measured last, so that a step which gathers a weight for good is caught too.
    spread = footprint.measure(backbone.weights)
    mismatches = training.find_mismatches(reference.weights, expected, actual)
    problems = []
    if spread.sharded_matrix_share < MIN_SHARDED_MATRIX_SHARE:
        problems.append(f"Not sharded: {_abridge(spread.whole_matrices)}.")
    if mismatches:
        problems.append(f"The step differs: {_abridge(mismatches)}.")
    return Result(spread.device_share, spread.sharded_matrix_share, not mismatches, problems)


def _blocks_of(backbone):
    """A tiny model may have only one of what a real one repeats."""
    from keras_dist.training.remat.blocks import repeated_blocks

    if repeated_blocks(backbone):
        return "full"
    return lambda layer: len(layer.weights) > 1 and not isinstance(layer, keras.Model)


def check_reference(name: str) -> None:
    """Raises unless the backbone builds and gives finite outputs with no distribution."""
    backbone = _build_reference(name)
    scores = training.Scorer(backbone).predict_on_batch(inputs_for(name, backbone))
    if not np.isfinite(scores).all():
        raise ValueError(f"The outputs of {name} are not finite on one device.")


def _build_reference(name):
    if keras.distribution.distribution() is not None:
        raise RuntimeError("The reference must run on one device. Unset the distribution first.")
    return _build_seeded(name)


def _build_seeded(name):
    keras.utils.set_random_seed(_SEED)  # Dropout layers draw their seeds as they are made.
    return catalog.build(name)


def _abridge(items):
    hidden = len(items) - _EXAMPLES_SHOWN
    return "; ".join(items[:_EXAMPLES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
