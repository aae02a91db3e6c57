"""Runs a model's step with its optimizer's calls put off, and makes those calls later."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Nested, Tensor
from keras_dist.training.stages import Gradients, Update


class _Later:
    """Stands for a weight or a slot that a stateless optimizer is yet to return."""

    def __init__(self, model: keras.Model, place: tuple[int, int, int]) -> None:
        self.model, self.place = model, place

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _too_early(self.model)

    __array__ = __jax_array__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __pow__ = __getitem__ = __neg__ = _refuse
    shape = dtype = property(_refuse)


def _too_early(model: keras.Model) -> ValueError:
    return ValueError(
        f"The train_step of {model.name!r} uses the weights or the optimizer's variables after "
        "calling the optimizer. With microbatches that call comes after the last of them. Do that "
        "work before the call, in a constraint or in a callback, or pass microbatches=1."
    )


class _Call(NamedTuple):
    gradients: Gradients
    """Without its tensors, which belong to one microbatch."""
    variables: list[keras.Variable]
    places: list[list[int]] | None
    """For a stateless call, where its weights and its slots stand among the state's leaves."""


@dataclass
class Deferral:
    """What one trace of the step has asked of its optimizers."""

    model: keras.Model
    calls: list[_Call] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    """The gradients of all calls."""
    targets: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """For each leaf of the state that a call returns: that call, 0 or 1 for slots, and an index."""

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for call in self.calls for variable in call.variables]

    def run(self, gradients: Any, state: Nested, batch: Nested) -> tuple[Nested, dict[int, Tensor]]:
        """Returns the step's logs, and the leaves of the state that it has changed otherwise."""
        leaves, marks = keras.tree.flatten(state), []
        self.calls, self.values = [], []
        places = {id(x): place for place, x in enumerate(leaves)}

        def receive(given: Gradients) -> Nested:
            marks.append(backend().trainer.watch_variables())
            variables, own = compat.optimized_weights(given.optimizer), None
            if given.slots is not None:
                if any(id(x) not in places for x in (*(given.weights or ()), *given.slots)):
                    raise _too_early(self.model)
                own = [
                    [places[id(x)] for x in group or ()] for group in (given.weights, given.slots)
                ]
            elif given.weights is not None:
                variables = given.weights
            bare = given._replace(values=[], weights=None if own else variables, slots=None)
            self.calls.append(_Call(bare, variables, own))
            self.values += given.values
            return own and tuple(
                [_Later(self.model, (len(self.calls) - 1, side, n)) for n in range(len(group))]
                for side, group in enumerate(own)
            )

        results = gradients(receive, *state, batch)
        watched = self.model.weights + [
            v for x in self.calls for v in x.gradients.optimizer.variables
        ]
        if marks and marks[0](watched):
            raise _too_early(self.model)
        logs, *new = results if state else [results]
        after = dict(enumerate(keras.tree.flatten(new)))
        self.targets = {n: x.place for n, x in after.items() if isinstance(x, _Later)}
        return logs, {
            n: x for n, x in after.items() if x is not leaves[n] and n not in self.targets
        }

    def finish(self, update: Update, leaves: list[Tensor], values: list[Tensor]) -> list[Tensor]:
        """Makes the calls with these gradients, and returns the state's leaves after them."""
        remaining, results = iter(values), []
        for given, variables, places in self.calls:
            if places:
                weights, slots = ([leaves[n] for n in group] for group in places)
                given = given._replace(weights=weights, slots=slots)
            results.append(update(given._replace(values=[next(remaining) for _ in variables])))
        made = {n: results[call][side][index] for n, (call, side, index) in self.targets.items()}
        return [made.get(n, x) for n, x in enumerate(leaves)]
