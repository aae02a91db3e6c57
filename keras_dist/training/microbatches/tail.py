"""Finds a step's tail: what its own code does with its gradients, other than hand them over."""

from typing import NamedTuple

import keras

from keras_dist import compat
from keras_dist.adapters import plain_paths
from keras_dist.training.microbatches.derivatives import Derivative
from keras_dist.training.microbatches.runs import BATCH, TAG, RunTrace
from keras_dist.training.microbatches.stage import Stage, zeros_like


class Effects(NamedTuple):
    """Some of what a step does."""

    updates: bool
    """Whether the optimizers' gradients are among that."""
    logs: set[int]
    places: set[int]
    """Those of changed variables, in `Stage.variables`."""


def tail_of(stage: Stage, trace: RunTrace) -> Effects | None:
    """Returns what must run once, on the whole batch's gradients. None if nothing must, or can."""
    if not compat.overridden(stage.model, "train_step"):
        return None
    _refuse_own_updates(stage, trace)
    used = _depending_on(TAG, stage, trace)
    if cause := _obstacle(trace, used):
        _warn(stage, cause)
    if cause or not any(used):
        return None
    # With zeros for the gradients, whatever still depends on the batch does so by itself.
    zeros = list(map(_zeros_for, trace.derivatives.found))
    probe = RunTrace(stage, trace.run, zeros, is_tail=True)
    larger = RunTrace(stage, stage.twice(trace.run), zeros, is_tail=True)
    by_batch = _depending_on(BATCH, stage, probe)
    if len(larger.derivatives.found) != len(zeros):
        _warn(stage, "differentiates parts of its batch one by one")
        return None
    if by_batch.updates or len({x.call.recipe(lambda y: y.finished) for x in (probe, larger)}) > 1:
        _warn(stage, "changes its gradients by something of the batch, such as its loss or size")
        return None
    # The last pass has the totals of all differentiations but its own.
    last_pass = RunTrace(stage, trace.run, zeros[:-1]) if zeros[:-1] else trace
    late = _depending_on(TAG, stage, last_pass)
    if late.logs & by_batch.logs or late.places & by_batch.places:
        _warn(stage, "has a log or a variable that depends on both gradients and the batch")
    return Effects(True, used.logs - by_batch.logs, used.places - by_batch.places)


def _obstacle(trace: RunTrace, used: Effects) -> str | None:
    """Says why totals cannot stand in for gradients that the step may work on."""
    derivatives, values = trace.derivatives, trace.deferral.values
    changed = [n for n, x in enumerate(values) if not derivatives.is_unchanged(x)]
    if not trace.run.is_traced:
        return "runs eagerly" if changed else None
    if derivatives.are_nested or (derivatives.are_recorded and any(used)):
        return "takes gradients inside a function or a tape that is itself differentiated"
    by_batch = trace.call.dependents(BATCH, [])[0].gradients
    by_tag = trace.call.dependents(TAG, [])[0].gradients
    if any(_any(by_batch[n]) and not _any(by_tag[n]) for n in changed):
        return (
            "takes gradients inside an inner function that is compiled, mapped or looped, or not "
            "by its weights"
        )
    return None


def _depending_on(argument: int, stage: Stage, trace: RunTrace) -> Effects:
    if not trace.run.is_traced:
        return Effects(False, set(), set())
    results, written = trace.call.dependents(argument, stage.variables)
    places = written | {place for place, depends in results.changed.items() if depends}
    for metric in stage.metrics:  # Its total and its count must cover the same calls.
        places |= metric if metric & places else set()
    logs = {n for n, depends in enumerate(keras.tree.flatten(results.logs)) if depends}
    # A step may move its weights, as sharpness-aware minimization does, but it puts them back.
    places -= set(range(len(stage.model.trainable_variables)))
    return Effects(_any([results.gradients, results.finished]), logs, places)


def _any(flags: object) -> bool:
    return any(keras.tree.flatten(flags))


def _zeros_for(derivative: Derivative) -> Derivative:
    zeros = keras.tree.map_structure(zeros_like, derivative.gradients, none_is_leaf=False)
    return derivative._replace(gradients=zeros)


def _refuse_own_updates(stage: Stage, trace: RunTrace) -> None:
    weights, optimized = stage.model.trainable_variables, set(map(id, trace.deferral.variables))
    moved = trace.call.written(weights) | set(trace.call.like.changed)
    own = [x.path for n, x in enumerate(weights) if n in moved and id(x) not in optimized]
    if own:
        raise ValueError(
            f"The train_step of {stage.model.name!r} changes {own[0]!r} without a Keras optimizer, "
            f"which would happen once in each of its {stage.policy.microbatches} microbatches. "
            "Give the gradients to a Keras optimizer, or pass microbatches=1."
        )


def _warn(stage: Stage, cause: str) -> None:
    message = (
        f"The train_step of {stage.model.name!r} {cause}. With microbatches="
        f"{stage.policy.microbatches}, that code sees one microbatch's gradients at a time. If it "
        "clips or measures their sum, its numbers are not the whole batch's. Leave such work to "
        "the optimizer, as with global_clipnorm, or pass microbatches=1."
    )
    plain_paths.warn_once(stage.model, "microbatches' gradients", message, stage.policy)
