"""Checking, before a step, that every process has the same model."""

import itertools
import math
from typing import Any

from keras_dist.backends import backend, cluster
from keras_dist.model.inventory import inventory
from keras_dist.cluster.startup import checksum
from keras_dist.model.records import layer_record
from keras_dist.sharding.tensor_layout import placement_of
from keras_dist.core.spec import to_public

_SAME_SCRIPT = "Every process must build, compile and call the same model."
_SAME_VALUES = (
    "Give every process the same seed (keras_dist.initialize does, unless set_random_seed is then "
    "called with another in each), and load the same weights in each."
)


def check_same_call(model: Any, method: str, options: dict[str, Any]) -> None:
    subjects = [s for s in inventory(model) if not s.key.startswith("metrics/")]
    described = [f"the call {method}({options})", f"the layers {_kinds(model)}"]
    for subject in subjects:
        variable, placement = subject.variable, placement_of(subject.variable)
        layout = placement and to_public(placement.spec)
        kind = "trainable" if variable.trainable else "frozen"
        described.append(
            f"a {kind} {variable.name!r}: {variable.dtype} {subject.shape} as {layout}"
        )
    patience = cluster.long_timeout()
    if len(set(cluster.exchange(f"{method}()", checksum(described), patience))) > 1:
        everyone = cluster.exchange("a comparison of the models", described)
        index = next(
            i for i, row in enumerate(itertools.zip_longest(*everyone)) if len(set(row)) > 1
        )
        cluster.agree("the model", (described[index:] or ["no more variables"])[0], _SAME_SCRIPT)
    check_new_weights(model)


def check_new_weights(model: Any) -> None:
    """Also for the middle of a call, which may have built the model."""
    record = layer_record(model)
    if record.policy and cluster.spans_processes(record.policy.grid):
        if record.compared != len(model.weights):
            _check_same_values([s for s in inventory(model) if not s.key.startswith("metrics/")])
        record.compared = len(model.weights)


def _kinds(model: Any) -> str:
    """A digest of the settings that shapes do not show, such as activations and the loss."""

    def settings(part: Any) -> list[Any]:
        named = (item for item in vars(part).items() if not item[0].startswith(("_", "name")))
        simple = (
            (name, getattr(value, "__name__", value))
            for name, value in named
            if isinstance(value, int | float | str) or hasattr(value, "__name__")
        )
        return [item for item in simple if not item[0].endswith(("function", "built"))]

    parts = [*model._flatten_layers(), *filter(None, [getattr(model, "optimizer", None)])]
    digest = checksum([(type(part).__name__, settings(part)) for part in parts])
    return f"and their settings, with the digest {digest:08x}"


def _check_same_values(subjects: list[Any]) -> None:
    """Compares the start of each shard that several processes hold."""
    own: dict[str, int] = {}
    for index, subject in enumerate(subjects):
        placement = placement_of(subject.variable)
        if placement and math.prod(subject.shape) and subject.record.role != "slot":
            for device, sample in backend().samples(subject.variable, placement.mesh).items():
                place = [placement.mesh.shard_index(device, axes) for axes in placement.spec]
                own[f"{index} {place}"] = checksum(sample.tobytes())
    first: dict[str, int] = {}
    for process, sums in enumerate(cluster.exchange("a comparison of the weights", own)):
        for shard, value in sums.items():
            if first.setdefault(shard, value) != value:
                raise cluster.DisagreementError(
                    f"The processes disagree on the model: process {process} has other values in "
                    f"{subjects[int(shard.split()[0])].key!r} than one before it. {_SAME_VALUES}"
                )
