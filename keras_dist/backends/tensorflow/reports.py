"""Telling the user when an op that cannot run on shards all-gathers large tensors."""

from collections import defaultdict
from collections.abc import Iterable

import keras
import tensorflow as tf

from keras_dist.backends.tensorflow.spmd.emitter import Gather
from keras_dist.core.formatting import bullet_list, format_bytes
from keras_dist.runtime.reporting import report

LARGE_BYTES = 2**20
NO_LAYER = "(outside any layer)"

_layer_of_scope: dict[str, str] = {}


def label_ops(layer_path: str) -> None:
    """Maps the current name scope to a layer's path, since TensorFlow adds suffixes to scopes."""
    if not tf.executing_eagerly():
        _layer_of_scope[tf.get_current_name_scope()] = layer_path


def label_of(node: str) -> str | None:
    parts = _scopes_of(node)
    # A node inside an inlined call has the caller's name before its own scopes.
    for stop in range(len(parts), 0, -1):
        for start in range(stop):
            if (scope := "/".join(parts[start:stop])) in _layer_of_scope:
                return _layer_of_scope[scope]
    return None


def _scopes_of(node: str) -> list[str]:
    return [part for part in node.split("/")[:-1] if part not in ("gradient_tape", "gradients")]


def report_gathers(gathers: Iterable[Gather], layer: str = "") -> None:
    """Reports large forced all-gathers. `layer` names an eager op's layer, as its node cannot."""
    totals: defaultdict[tuple[str, str], int] = defaultdict(int)
    for gather in gathers:
        if gather.forced and gather.nbytes >= LARGE_BYTES:
            path = layer or label_of(gather.node) or "/".join(_scopes_of(gather.node)) or NO_LAYER
            totals[path, gather.op_type] += gather.nbytes
    if not totals:
        return
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    lines = [f"{path}: {op_type}, {format_bytes(size)}" for (path, op_type), size in ranked]
    report(
        "These ops cannot run on the shards that they are given, so their inputs are gathered "
        f"first. The numbers are right, but it costs time and memory:{bullet_list(lines)}"
        "To avoid it, do not shard the dimension along which the op works.",
        strict=getattr(keras.distribution.distribution(), "strict", False),
    )
