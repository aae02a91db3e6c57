"""Records, for the summary, which layers fall back to Keras's own code, and why."""

import keras

from keras_dist import compat
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.runtime.reporting import report


def note(layer: keras.Layer, what: str, why: str | None) -> None:
    """Records that the layer falls back to `what`, or clears that record if `why` is None."""
    if why is None:
        layer_record(layer).plain_paths.pop(what, None)
    else:
        layer_record(layer).plain_paths[what] = why


def warn_once(layer: keras.Layer, topic: str, message: str, policy: Policy) -> None:
    if topic not in (said := layer_record(layer).warned_of):
        report(message, strict=policy.strict)
        said.add(topic)


def plain_paths_in(model: keras.Layer) -> dict[str, str]:
    """Returns the notes of a model's layers, by their paths."""
    return {
        name: "; ".join(f"{what}, because {why}" for what, why in paths.items())
        for name, layer in compat.layers_by_path(model).items()
        if (paths := layer_record(layer).plain_paths)
    }
