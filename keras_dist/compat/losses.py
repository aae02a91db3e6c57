"""The losses and metrics that a model was compiled with."""

import functools
from typing import Any

import keras

from keras_dist.compat.layers import twin_of
from keras_dist.compat.lookup import internal
from keras_dist.core.types import Function, Nested, Tensor

_LossWrapper: Any = internal("losses.losses", "LossFunctionWrapper")
_MetricWrapper = keras.metrics.MeanMetricWrapper


def only_reduces(holder: Any) -> bool:
    """Whether `holder` is a loss or metric that only reduces a function of `y_true`, `y_pred`."""
    kind = type(holder)
    if isinstance(holder, _LossWrapper):
        return (kind.call, kind.__call__) == (_LossWrapper.call, _LossWrapper.__call__)
    return isinstance(holder, _MetricWrapper) and kind.update_state is _MetricWrapper.update_state


def function_of(holder: Any) -> functools.partial[Tensor]:
    function = holder._fn if isinstance(holder, _MetricWrapper) else holder.fn
    return functools.partial(function, **holder._fn_kwargs)


def with_function(holder: object, function: Function) -> Any:
    """Returns a shallow copy of a wrapper loss or metric that reduces `function` instead."""
    name = "_fn" if isinstance(holder, _MetricWrapper) else "fn"
    return twin_of(holder, **{name: function}, _fn_kwargs={})


def given_metrics(model: keras.Model) -> list[object]:
    compiled = getattr(model, "_compile_metrics", None)
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [metric for metric in keras.tree.flatten(given) if metric is not None]


def metrics_by_output(
    model: keras.Model, y: Nested, y_pred: Nested
) -> list[tuple[keras.Metric, Tensor, Tensor]]:
    """Each compiled metric, with the labels and the output that it will be given."""
    compiled = model._compile_metrics
    if compiled is None:
        return []
    if not compiled.built:
        compiled.build(y, y_pred)
    return [
        (metric, labels, output)
        for lists in (compiled._flat_metrics, compiled._flat_weighted_metrics)
        for own, labels, output in zip(lists, *map(compiled._flatten_y, (y, y_pred)), strict=False)
        for metric in (own.metrics if own else ())
    ]


def masked_weights(sample_weight: Tensor, mask: Tensor) -> Tensor | None:
    """Returns the weights whose sum divides a loss with the reduction "mean_with_sample_weight"."""
    own = (x if x is None else keras.ops.cast(x, "float32") for x in (sample_weight, mask))
    return internal("losses.loss", "apply_mask")(*own, "float32", "mean_with_sample_weight")
