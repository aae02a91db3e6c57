"""Checking, before a step, that every process has the same model."""

import itertools
import math

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import spans_processes
from keras_dist.backends.scopes import is_stand_in
from keras_dist.cluster import meetings
from keras_dist.cluster.meetings import checksum
from keras_dist.core.errors import DisagreementError
from keras_dist.core.spec import to_public
from keras_dist.core.types import Nested
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import VariableInfo
from keras_dist.model.records import layer_record
from keras_dist.sharding.tensor_layout import placement_of

_SAME_SCRIPT = "Every process must build, compile and call the same model."
_SAME_VALUES = (
    "Give every process the same seed (keras_dist.initialize does, unless set_random_seed is then "
    "called with another in each), and load the same weights in each."
)


def check_same_call(model: keras.Model, method: str, options: dict[str, object]) -> None:
    described = [f"the call {method}({options})", f"the layers {_kinds(model)}"]
    for info in _compared_variables(model):
        variable, placement = info.variable, placement_of(info.variable)
        layout = placement and to_public(placement.spec)
        kind = "trainable" if variable.trainable else "frozen"
        described.append(f"a {kind} {variable.name!r}: {variable.dtype} {info.shape} as {layout}")
    patience = meetings.long_timeout()
    if len(set(meetings.exchange(f"{method}()", checksum(described), patience))) > 1:
        everyone = meetings.exchange("a comparison of the models", described)
        rows = itertools.zip_longest(*everyone)
        index = next(i for i, row in enumerate(rows) if len(set(row)) > 1)
        meetings.agree("the model", (described[index:] or ["no more variables"])[0], _SAME_SCRIPT)
    check_new_weights(model)


def check_new_weights(model: keras.Model) -> None:
    """Checks that the processes' weights agree, if their number changed since the last check."""
    record = layer_record(model)
    if record.policy and spans_processes(record.policy.abstract_mesh):
        if record.compared != len(model.weights):
            _check_same_values(_compared_variables(model))
        record.compared = len(model.weights)


def _compared_variables(model: keras.Model) -> list[VariableInfo]:
    return [info for info in inventory(model) if not info.key.startswith("metrics/")]


def _kinds(model: keras.Model) -> str:
    """Returns a digest of the settings that shapes do not show, such as activations."""

    def settings(part: Nested) -> list[object]:
        named = (item for item in vars(part).items() if not item[0].startswith(("_", "name")))
        simple = (
            (name, getattr(value, "__name__", value))
            for name, value in named
            if isinstance(value, int | float | str) or hasattr(value, "__name__")
        )
        return [item for item in simple if not item[0].endswith(("function", "built"))]

    parts = [*compat.all_layers(model), *filter(None, [getattr(model, "optimizer", None)])]
    digest = checksum([(type(part).__name__, settings(part)) for part in parts])
    return f"and their settings, with the digest {digest:08x}"


def _check_same_values(infos: list[VariableInfo]) -> None:
    """Compares the start of each shard that several processes hold."""
    own: dict[str, int] = {}
    for index, info in enumerate(infos):
        placement = placement_of(info.variable)
        has_values = math.prod(info.shape) and not is_stand_in(info.variable)
        if placement and has_values and info.record.role != "slot":
            for device, sample in backend().arrays.samples(info.variable, placement.mesh).items():
                place = [placement.mesh.shard_index(device, axes) for axes in placement.spec]
                own[f"{index} {place}"] = checksum(sample.tobytes())
    first: dict[str, int] = {}
    for process, sums in enumerate(meetings.exchange("a comparison of the weights", own)):
        for shard, value in sums.items():
            if first.setdefault(shard, value) != value:
                raise DisagreementError(
                    f"The processes disagree on the model: process {process} has other values in "
                    f"{infos[int(shard.split()[0])].key!r} than one before it. {_SAME_VALUES}"
                )


def before_first_step(model: keras.Model) -> None:
    """Compares the weights of a model that Keras has only now built."""
    if meetings.state.joint_calls:
        check_new_weights(model)
