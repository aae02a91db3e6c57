"""Which models, losses and metrics can take the fused path. A check gives the obstacle, if any."""

from collections.abc import Iterable, Sequence

import keras

from keras_dist import compat
from keras_dist.adapters import overrides, registry
from keras_dist.adapters.experts.load import ExpertLoad
from keras_dist.adapters.heads import MANY_CLASSES, classes_of
from keras_dist.backends import backend
from keras_dist.core.types import Function
from keras_dist.model.policy import Policy

NO_HEAD = (
    "the output does not come straight from a Dense, EinsumDense or ReversibleEmbedding with "
    f"{MANY_CLASSES} or more classes"
)
_CROSSENTROPY = keras.losses.sparse_categorical_crossentropy
_TOKENWISE = (
    _CROSSENTROPY,
    keras.metrics.sparse_categorical_accuracy,
    keras.metrics.sparse_top_k_categorical_accuracy,
)
READERS = (
    "train_step",
    "test_step",
    "compute_loss",
    "compute_metrics",
    "compute_loss_and_updates",
)


def model_obstacle(model: keras.Model, policy: Policy) -> str | None:
    if not policy.fused_loss:
        return "fused_loss=False"
    if all(classes_of(layer) < MANY_CLASSES for layer in compat.all_layers(model)):
        return NO_HEAD
    if model.run_eagerly or backend().tracer.runs_op_by_op(model):
        return "the step is not compiled"
    return None


def loss_obstacle(loss: object) -> str | None:
    if _is_one_of(loss, (_CROSSENTROPY,)):
        return None
    return "the loss is not Keras's sparse categorical cross-entropy over the last axis"


def reads_outputs(metric: object) -> bool:
    """Whether a metric reads the logits in another way than through Keras's cross-entropy."""
    kind, entry = registry.find(metric)
    if entry == registry.CALLS_CROSSENTROPY:
        return overrides.obstacle(metric, kind, "update_state") is not None
    return not isinstance(metric, ExpertLoad)


def is_tokenwise(metric: object) -> bool:
    return _is_one_of(metric, _TOKENWISE)


def metrics_obstacle(metrics: Iterable[object]) -> str | None:
    for metric in metrics:
        if not _is_one_of(metric, _TOKENWISE) and reads_outputs(metric):
            name = getattr(metric, "name", getattr(metric, "__name__", metric))
            return f"the metric {name!r} reads the logits"
    return None


def _is_one_of(given: object, functions: Sequence[Function]) -> bool:
    """For a loss or metric in any form that `compile` takes."""
    if isinstance(given, str):
        name = "sparse_categorical_accuracy" if given in ("acc", "accuracy") else given
        return any(function.__name__ == name for function in functions)
    if not compat.only_reduces(given):
        return given in functions
    own = compat.function_of(given)
    return own.func in functions and own.keywords.get("axis", -1) == -1


def expected_obstacle(model: keras.Model, policy: Policy) -> str | None:
    """As far as can be told with no batch."""
    if obstacle := model_obstacle(model, policy):
        return obstacle
    if name := compat.overridden(model, *READERS):
        return f"it is not known before a step what the model's own {name} does with the logits"
    graph = compat.graph_of(model)
    if graph and not any(map(_follows_head, graph.outputs)):
        return NO_HEAD
    if len(losses := keras.tree.flatten(model.loss)) == 1:
        return loss_obstacle(losses[0]) or metrics_obstacle(compat.given_metrics(model))
    return None


def _follows_head(tensor: keras.KerasTensor) -> bool:
    operation, inputs = compat.producer_of(tensor) or (None, [])
    if getattr(operation, "weights", ()):
        return any(classes_of(layer) >= MANY_CLASSES for layer in compat.all_layers(operation))
    return any(map(_follows_head, inputs))
