"""Rescales Keras's losses in a microbatch, so that their mean by rows is the whole batch's loss.

A loss is a sum over a divisor, such as the number of unmasked tokens. Microbatches differ in that
divisor, so each loss is multiplied by its share of the whole batch's, over its share of the rows.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace, tracing

MOST_LOSSES = 256


class Microbatch(NamedTuple):
    first: Tensor
    """Its first row's place in the batch."""
    rows: int
    share: float
    """Of the batch's rows."""
    totals: Tensor
    """The whole batch's divisor for each call of a loss, by the call's number."""
    sums_unreduced: bool
    """Whether a loss with no reduction is differentiated as it is, which sums it."""
    ignored: set[int]
    """The ids of the losses that metrics call."""
    scope: object
    divisors: dict[int, Tensor]
    """Collects this microbatch's own, for the losses whose divisor depends on the data."""
    numbers: Iterator[int]
    weighed: list[bool] | None
    """Notes that the loss has been multiplied by `share`. None if that is left to the gradients."""
    number: int | None = None
    """That of the call of a loss that is under way."""


def start(model: keras.Model, first: Tensor, rows: int, share: float, totals: Tensor) -> Microbatch:
    held = {id(x) for metric in compat.metrics_of(model) for x in vars(metric).values()}
    ignored = held - set(map(id, keras.tree.flatten(model.loss)))
    is_stock = not compat.overridden(model, "train_step", "compute_loss")
    scope, numbers = backend().autodiff.scope(), itertools.count()
    is_float8 = any(variable.overwrite_with_gradient for variable in model.trainable_variables)
    may_weigh = is_float8 and not compat.overridden(model, "train_step")
    weighed = list[bool]() if may_weigh else None
    return Microbatch(first, rows, share, totals, is_stock, ignored, scope, {}, numbers, weighed)


def weigh(original: Function, optimizer: keras.Optimizer, /, loss: Tensor) -> Tensor:
    """Float8 layers round their gradients and record their sizes, as those of the whole batch."""
    part, scaled = current_trace().microbatch, original(optimizer, loss)
    if part.weighed is None:
        return scaled
    part.weighed.append(True)
    return scaled * part.share


def number_loss(original: Function, loss: keras.Loss, /, *args: object, **kwargs: object) -> Tensor:
    """A loss inside a layer, a metric or a traced loop counts as one that the user reduces."""
    part = current_trace().microbatch
    in_layer = any(isinstance(x, keras.Layer) for x in compat.open_scope_owners())
    is_ours = (
        id(loss) not in part.ignored and not in_layer and backend().autodiff.scope() is part.scope
    )
    with tracing(microbatch=part._replace(number=next(part.numbers) if is_ours else None)):
        return original(loss, *args, **kwargs)


def leave_metrics_alone(original: Function, /, *args: object, **kwargs: object) -> Nested:
    with tracing(microbatch=None):
        return original(*args, **kwargs)


def rescale(
    original: Function,
    /,
    values: Tensor,
    sample_weight: Tensor = None,
    mask: Tensor = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: str | None = None,
) -> Tensor:
    part, loss = current_trace().microbatch, original(values, sample_weight, mask, reduction, dtype)
    if part.number is None or not len(getattr(values, "shape", ())):
        return loss
    if reduction in (None, "none"):  # Its metric is a mean, so only the gradient may change.
        extra = (loss - ops.stop_gradient(loss)) * (1 / part.share - 1)
        return loss + extra if part.sums_unreduced else loss
    weights = None if mask is None else ops.cast(mask, "float32")
    if reduction == "mean_with_sample_weight":
        weights = compat.masked_weights(sample_weight, mask)
    is_shared = weights is not None and tuple(weights.shape)[:1] in ((), (1,)) and part.rows > 1
    if reduction == "sum" or is_shared:
        return loss / part.share
    if weights is None:
        return loss
    if part.number >= MOST_LOSSES:
        raise ValueError(f"A step in microbatches may call at most {MOST_LOSSES} losses.")
    part.divisors[part.number] = divisor = ops.stop_gradient(ops.sum(weights))
    factor = ops.divide_no_nan(divisor, part.totals[part.number]) / part.share
    return loss * ops.cast(factor, loss.dtype)
