"""Making Keras code safe to run twice: its settings, masks, state updates and losses."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.scoped import Scoped
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import active_policy

Checkpoint: TypeAlias = Callable[[Callable[..., list[Tensor]], list[Tensor]], list[Tensor]]

side_results: Scoped[list[Tensor] | None] = Scoped(None)
"""Where layers put what a step's metrics will read. Each block hands its own on as results."""


def recomputed(
    checkpoint: Checkpoint,
    function: Function,
    arguments: Nested,
    layers: Sequence[keras.Layer] = (),
) -> Nested:
    """`function(*args, **kwargs)`. `layers` are those on which it may leave tensors behind."""
    inputs, _ = _split(arguments)
    masks, scopes = list(map(compat.get_keras_mask, inputs)), compat.captured_scopes()
    held = {place: id(x) for place, x in _attributes(layers).items()}
    outer = side_results.get()
    updated: list[keras.Variable] = []
    before: list[Tensor] = []
    runs: list[tuple[Function, list[tuple[int, str]]]] = []

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        for x, mask in zip(tensors, masks, strict=True):
            compat.set_keras_mask(x, mask)
        args, kwargs = _split(arguments)[1](tensors)
        # The second time, seeds must be what they were the first, and change no more.
        with (
            scopes() if runs else contextlib.nullcontext(),
            compat.inner_stateless_scope(updated, before) as scope,
            side_results.set(None if outer is None else []),
        ):
            outputs, aside = function(*args, **kwargs), side_results.get() or []
        left = _attributes(layers)
        if not runs:
            updated.extend(scope.updated.values())
        places = runs[0][1] if runs else [p for p, x in left.items() if held.get(p) != id(x)]
        results, join = _split(
            (
                outputs,
                list(map(compat.get_keras_mask, _split(outputs)[0])),
                list(map(scope.get_current_value, updated)),
                scope.losses,
                [left[place] for place in places],
                aside,
            )
        )
        runs.append((join, places))
        return results

    results = checkpoint(on_tensors, inputs)
    join, places = runs[0]
    outputs, output_masks, values, losses, left, aside = join(results)
    if outer is not None:
        outer += aside
    for x, mask in zip(_split(outputs)[0], output_masks, strict=True):
        compat.set_keras_mask(x, mask)
    before += [backend().arrays.read(compat.uncast_value(variable)) for variable in updated]
    for variable, value in zip(updated, values, strict=True):
        variable.assign(value)
    for loss in losses:  # A Functional model's own method refuses them.
        keras.Layer.add_loss((compat.open_scope_owners() or layers)[-1], loss)
    for (index, name), value in zip(places, left, strict=True):
        vars(layers[index])[name] = value
    return outputs


def _split(structure: Nested) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Nested]]:
    """Its tensors, and a function that puts others in their place. Settings stay as they are."""
    leaves, is_tensor = keras.tree.flatten(structure), backend().arrays.is_tensor

    def join(tensors: Sequence[Tensor]) -> Nested:
        given = iter(tensors)
        return keras.tree.pack_sequence_as(
            structure, [next(given) if is_tensor(x) else x for x in leaves]
        )

    return list(filter(is_tensor, leaves)), join


def _attributes(layers: Sequence[keras.Layer]) -> dict[tuple[int, str], Tensor]:
    return {
        (index, name): value
        for index, layer in enumerate(layers)
        for name, value in vars(layer).items()
        if backend().arrays.is_traced(value)
    }


def keras_remat(original: Function, function: Function) -> Function:
    """Stands for `keras.remat`, which `keras.RematScope` uses."""
    if active_policy() is None:
        return original(function)
    return lambda *args, **kwargs: recomputed(
        backend().autodiff.checkpoint, function, (args, kwargs)
    )
