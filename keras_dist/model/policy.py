"""What the hooks ask of a distribution. Policies decide; hooks apply."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_dist import compat
from keras_dist.model.records import Choice, VariableRecord
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec


@dataclass(eq=False)
class Subject:
    """A variable as a policy sees it."""

    variable: Any
    record: VariableRecord
    key: str
    aliases: tuple[str, ...] = ()
    """Other names by which rules reach it."""
    weight: Subject | None = None
    """The weight that a slot belongs to."""
    choice: Choice | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def layer(self) -> Any:
        return self.record.layer and self.record.layer()


class Policy(compat.Distribution):
    grid: Mesh
    strict: bool

    def choose(self, subject: Subject, sibling: Callable[[Any], Subject]) -> Choice:
        """Where a variable is stored. `sibling` gives another variable, with its choice made."""
        raise NotImplementedError

    def batch_spec(self, rank: int) -> Spec:
        raise NotImplementedError

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """The axes that split attention's batch, and those that split its heads."""
        raise NotImplementedError

    def gradient_spec(self, weight: Any) -> Spec | None:
        """The layout in which the optimizer gets a gradient. None leaves it as it comes."""
        raise NotImplementedError

    def lay_out_outputs(self, layer: Any, path: str, inputs: Any, outputs: Any) -> Any:
        raise NotImplementedError

    def wants_plan(self, model: Any, kind: str) -> bool:
        """Whether a new train, test or predict function must start with `plan_step`."""
        return False

    def outgrows_plan(self, model: Any, kind: str, batch: Any) -> bool:
        """Whether this batch is so much larger than the planned one that it needs `plan_step`."""
        return False

    def plan_step(self, model: Any, kind: str, batch: Any, share: float = 1) -> None:
        """Chooses layouts within that share of the memory limit, and moves the variables."""

    def planned_step(self, model: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        """JAX's train step, with whatever the policy adds to single ops."""
        return step

    def compiler_memory_limit(self) -> int | None:
        """Bytes per device that a compiler should keep to, if fewer than the chip has."""
        return None

    def review(self, model: Any, subjects: Sequence[Subject]) -> None:
        """Reports, before a model's first step, what could not be done as asked."""
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> Policy:
        return self


def active_policy() -> Policy | None:
    current = keras.distribution.distribution()
    return current if isinstance(current, Policy) else None


@contextlib.contextmanager
def using(distribution: Any) -> Iterator[None]:
    previous = keras.distribution.distribution()
    keras.distribution.set_distribution(distribution)
    try:
        yield
    finally:
        keras.distribution.set_distribution(previous)
