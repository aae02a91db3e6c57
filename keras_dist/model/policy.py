"""`Policy`, the interface through which the package asks a distribution for layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import keras

from keras_dist import compat
from keras_dist.backends.scopes import NOTE
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, without
from keras_dist.core.types import Nested, StepKind, Transform
from keras_dist.model.records import LayoutDecision, VariableRecord, variable_record

RematChoice: TypeAlias = Literal["auto", "full"] | Callable[[keras.Layer], bool] | None
OffloadChoice: TypeAlias = Literal["optimizer", "all"] | None
FusedLossChoice: TypeAlias = Literal["auto"] | bool


@dataclass(eq=False)
class VariableInfo:
    """A variable, with what a policy needs to decide its layout."""

    variable: keras.Variable
    record: VariableRecord
    key: str
    aliases: tuple[str, ...] = ()
    """Other names that a rule may match instead of the key."""
    weight: VariableInfo | None = None
    """The weight that a slot belongs to."""
    decision: LayoutDecision | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def layer(self) -> keras.Layer:
        return self.record.layer and self.record.layer()


class Policy(compat.Distribution):
    roles: AxisRoles
    strict: bool
    # These have defaults because a pickle from commit 9286016 lacks them.
    remat: RematChoice = "auto"
    memory_limit: int | None = None
    fused_loss: FusedLossChoice = "auto"
    microbatches: int = 1
    offload: OffloadChoice = None
    plans = False
    """Whether it picks layouts by planning the traced step, as `AutoParallel` does."""

    @property
    def abstract_mesh(self) -> Mesh:
        return self.roles.mesh

    def choose(
        self, info: VariableInfo, sibling: Callable[[keras.Variable], VariableInfo]
    ) -> LayoutDecision:
        """Returns a variable's layout. `sibling` returns another variable's decided info."""
        raise NotImplementedError

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """The axes that split attention's batch, and those that split its heads."""
        return self.roles.attention_axes(examples, heads)

    def expert_axes(self, experts: int, stored: Axes, activations: int, weights: int) -> Axes:
        """Returns the mesh axes over which the experts are sharded during the computation.

        `stored` are the axes that shard them in storage. `activations` and `weights` count the
        elements of the input and of the experts.
        """
        return stored

    def head_roles(self) -> AxisRoles:
        """The roles by which the fused loss shards an output projection."""
        return self.roles

    def gradient_spec(self, weight: keras.Variable) -> Spec | None:
        """Returns the layout of a weight's gradient, or None to leave it unconstrained."""
        return None

    def lay_out_outputs(
        self, layer: keras.Layer, path: str, inputs: Nested, outputs: Nested
    ) -> Nested:
        raise NotImplementedError

    def wants_plan(self, model: keras.Model, kind: StepKind) -> bool:
        """Whether a new train, test or predict function must start with `plan_step`."""
        return False

    def outgrows_plan(self, model: keras.Model, kind: StepKind, batch: Nested) -> bool:
        """Whether this batch is so much larger than the planned one that it needs `plan_step`."""
        return False

    def plan_step(
        self, model: keras.Model, kind: StepKind, batch: Nested, share: float, transform: Transform
    ) -> None:
        """Plans layouts that fit `share` of the memory limit, and reshards the variables.

        `transform` wraps the step before it is traced for planning.
        """

    def plan_transform(
        self, model: keras.Model, kind: StepKind, inner: Transform
    ) -> Transform | None:
        """Returns the transform that constrains a step's ops to their planned layouts, if any."""
        return None

    def compiler_memory_limit(self) -> int | None:
        """Bytes per device that a compiler should keep to, if fewer than the chip has."""
        return self.memory_limit

    def review(self, model: keras.Model, infos: Sequence[VariableInfo]) -> None:
        """Reports, before a model's first step, what could not be done as asked."""
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Policy:
        return self


def active_policy() -> Policy | None:
    current = keras.distribution.distribution()
    return current if isinstance(current, Policy) else None


def policy_of(variable_or_layer: keras.Variable | keras.Layer) -> Policy | None:
    record = vars(variable_or_layer).get(NOTE)
    return record and record.policy


def stored_spec(variable: keras.Variable, policy: Policy) -> Spec | None:
    """Returns the layout that the policy gives the variable, unless a plan may still change it."""
    return None if policy.plans else decided_spec(variable, policy)


def decided_spec(variable: keras.Variable, policy: Policy) -> Spec | None:
    record = variable_record(variable)
    if not (record and record.decision and record.policy is policy):
        return None
    return tuple(without(axes, policy.roles.lanes) for axes in record.decision.spec)
