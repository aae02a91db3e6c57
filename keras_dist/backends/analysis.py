"""The optional part of a backend: reading the program that a step has traced.

The methods' bodies are those of a backend that runs op by op. It shards and trains, but has no
planner, no fused loss, no rematerialization of ours, and no reading of a layer's own attention.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from keras_dist.backends.origins import Origin
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.graph import Constraints, Graph, Site, Variable
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Function, Nested, StepKind, Tensor, Transform, unchanged

if TYPE_CHECKING:  # The launcher imports this, and must not start a backend.
    import keras

_NO_TRACE = "This backend runs op by op, so it has no traced step to read."


class Tracer(Protocol):
    def runs_op_by_op(self, model: keras.Model) -> bool:
        return True

    def trace_step(
        self, model: keras.Model, kind: StepKind, batch: Nested, transform: Transform = unchanged
    ) -> object:
        """Returns the backend's own program of the step, without running it."""
        raise ValueError(_NO_TRACE)

    def train_flops(self, model: keras.Model, batch: Nested) -> float:
        """Counts the FLOPs of a train step's matmuls and convolutions, on all devices together."""
        raise ValueError(_NO_TRACE)

    def read_step(
        self,
        model: keras.Model,
        kind: StepKind,
        batch: Nested,
        variables: Sequence[Variable],
        roles: AxisRoles,
        transform: Transform,
    ) -> tuple[Graph, object]:
        """Returns the step's graph, and an outline that a trace must match to share its plan."""
        raise ValueError(_NO_TRACE)

    def mark_output(self, x: Tensor, key: str) -> Tensor:
        """Gives a traced tensor the name under which `read_step` lists it."""
        return x

    def apply_plan(
        self,
        step: Function,
        mesh: Mesh,
        plan_for: Callable[[object, Nested], Mapping[Site, Constraints]],
    ) -> Function:
        """Holds single ops to the constraints that `plan_for` gives for an outline and a batch."""
        return step

    def simplify(self, step: Function, makes_loops: bool) -> Function:
        """Removes dead code from the step, and may roll runs of identical blocks into loops."""
        return step

    def labelled(self, label: str) -> AbstractContextManager[object]:
        """Notes what is being traced, such as a layer, so that messages about ops can name it."""
        return contextlib.nullcontext()


class Origins(Protocol):
    def can_read(self) -> bool:
        """Whether `readable` works at this point."""
        return False

    def readable(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """Calls `function(*tensors)` so that even tensors under differentiation have origins."""
        return function(*tensors)

    def origin_of(self, x: Tensor) -> Origin | None:
        """Returns the op that made `x`, if that is in this trace. Asking may add dead code."""
        return None

    def constant_of(self, x: Tensor) -> float | None:
        """Returns a scalar's value, if it is known while tracing."""
        return None

    def require_sizes(self, is_long: bool) -> None:
        """Raises `UnknownSizeError` if a step that may have long sequences can be traced anew."""
        return None


class NoAnalysis(Tracer, Origins):
    pass
