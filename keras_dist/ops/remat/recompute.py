"""Runs Keras code under a checkpoint, and carries its side effects out of the inner trace.

The side effects are masks, state updates, added losses and tensors stored on objects.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.remat.leftovers import Place, places_in
from keras_dist.runtime.trace import current_trace, tracing

Checkpoint: TypeAlias = Callable[[Callable[..., list[Tensor]], list[Tensor]], list[Tensor]]

ESCAPE = "it leaves a tensor in a global, a closure or another place that keras-dist cannot reach"


class _Run(NamedTuple):
    join: Callable[[Sequence[Tensor]], Nested]
    places: list[Place]
    loss_owners: list[keras.Layer]


def recomputed(
    checkpoint: Checkpoint,
    function: Function,
    arguments: Nested,
    layers: Sequence[keras.Layer] = (),
) -> Nested:
    """Calls `function` on `(args, kwargs)`, checkpointed. It runs `layers`, outermost first."""
    if backend().autodiff.shares_one_graph():
        return _in_place(checkpoint, function, arguments)
    inputs, with_inputs = _split(arguments)
    masks, scopes = list(map(compat.get_keras_mask, inputs)), compat.captured_scopes()
    held, outer = places_in([*layers, arguments]), current_trace().side_results
    earlier, trace = compat.losses_so_far(), current_trace()
    updated: list[keras.Variable] = []
    before: list[Tensor] = []
    runs: list[_Run] = []

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        for x, mask in zip(tensors, masks, strict=True):
            compat.set_keras_mask(x, mask)
        # The function may write to a container that it is given, so a copy would not do.
        are_same = all(x is own for x, own in zip(tensors, inputs, strict=True))
        args, kwargs = arguments if are_same else with_inputs(tensors)
        # Eager code is rerun in the backward pass, with the first run's seeds and no updates.
        with (
            scopes() if runs else contextlib.nullcontext(),
            compat.inner_stateless_scope(updated, before, earlier) as scope,
            tracing(**{**trace._asdict(), "side_results": None if outer is None else []}),
        ):
            outputs, aside = function(*args, **kwargs), current_trace().side_results or []
        if not runs:
            updated.extend(scope.updated.values())
        left = places_in([*layers, arguments, *keras.tree.flatten(outputs)])
        places = [x for key, x in left.items() if key not in held or held[key].value is not x.value]
        losses = scope.losses[len(earlier) :]
        owners = [
            compat.take_from_owner(loss, [*layers, *callers])
            for loss, callers in zip(losses, scope.callers, strict=True)
        ]
        results, join = _split(
            (
                outputs,
                list(map(compat.get_keras_mask, _split(outputs)[0])),
                list(map(scope.get_current_value, updated)),
                losses,
                [x for place in places for x in place.tensors],
                aside,
            )
        )
        runs.append(_Run(join, places, owners))
        return results

    if layers and (traces := current_trace().inner_traces) is not None:
        on_tensors.__name__ = f"keras_dist_trace_{len(traces)}"  # JAX's error for a leak names it.
        traces[on_tensors.__name__] = layers[0]
    results = checkpoint(on_tensors, inputs)
    outputs, output_masks, values, losses, left, aside = runs[0].join(results)
    if outer is not None:
        outer += aside
    for x, mask in zip(_split(outputs)[0], output_masks, strict=True):
        compat.set_keras_mask(x, mask)
    before += [backend().arrays.read(compat.uncast_value(variable)) for variable in updated]
    for variable, value in zip(updated, values, strict=True):
        variable.assign(value)
    for owner, loss in zip(runs[0].loss_owners, losses, strict=True):
        keras.Layer.add_loss(owner, loss)  # A Functional model's own method refuses them.
    given = iter(left)
    for place in runs[0].places:
        place.refill(given)
    return outputs


def _in_place(checkpoint: Checkpoint, function: Function, arguments: Nested) -> Nested:
    def on_tensors(*_: Tensor) -> list[Tensor]:
        outputs.append(function(*arguments[0], **arguments[1]))
        return _split(outputs)[0]

    outputs: list[Nested] = []
    results = checkpoint(on_tensors, _split(arguments)[0])
    own, join = _split(outputs[0])
    if all(x is result for x, result in zip(own, results, strict=True)):
        return outputs[0]
    return join(list(map(compat.with_notes_of, own, results)))


def _split(structure: Nested) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nested]]:
    """Returns a structure's tensors, and a function that rebuilds it around other tensors."""
    leaves, is_tensor = keras.tree.flatten(structure), backend().arrays.is_tensor
    skeleton = keras.tree.pack_sequence_as(structure, leaves)  # The original may change meanwhile.

    def join(tensors: Sequence[Tensor]) -> Nested:
        given = iter(tensors)
        return keras.tree.pack_sequence_as(
            skeleton, [next(given) if is_tensor(x) else x for x in leaves]
        )

    return list(filter(is_tensor, leaves)), join
