"""The optional part of a backend: reading a step's traced program.

The default methods suit an eager backend. It shards and trains, but has no planner, fused loss or
rematerialization, and cannot read a layer's own attention.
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
        """Names a traced tensor, so that `read_step` lists it among the graph's outputs."""
        return x

    def apply_plan(
        self,
        step: Function,
        mesh: Mesh,
        plan_for: Callable[[object, Nested], Mapping[Site, Constraints]],
    ) -> Function:
        """Adds to `step` the sharding constraints from `plan_for(outline, batch)`."""
        return step

    def simplify(self, step: Function, makes_loops: bool) -> Function:
        """Removes dead code from the step, and may roll runs of identical blocks into loops."""
        return step

    def labelled(self, label: str) -> AbstractContextManager[object]:
        """Labels the ops traced in this scope, such as a layer's, for use in messages."""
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
        """Returns the op that made `x`, if it is in this trace. May add dead code to the trace."""
        return None

    def constant_of(self, x: Tensor) -> float | None:
        """Returns a scalar's value, if it is known while tracing."""
        return None

    def require_sizes(self, is_long: bool) -> None:
        """Raises `UnknownSizeError` to retrace with static shapes, if inputs may be long."""
        return None


class NoAnalysis(Tracer, Origins):
    pass
