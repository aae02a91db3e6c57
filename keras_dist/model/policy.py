"""What the rest of the package asks of a distribution. Policies decide; patches apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import keras

from keras_dist import compat
from keras_dist.backends.scopes import NOTE
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec
from keras_dist.core.types import Nested, StepKind, Transform
from keras_dist.model.records import LayoutDecision, VariableRecord, variable_record

RematChoice: TypeAlias = Literal["auto", "full"] | Callable[[keras.Layer], bool] | None
FusedLossChoice: TypeAlias = Literal["auto"] | bool


@dataclass(eq=False)
class VariableInfo:
    """A variable as a policy sees it."""

    variable: keras.Variable
    record: VariableRecord
    key: str
    aliases: tuple[str, ...] = ()
    """Other names by which rules reach it."""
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
    plans = False
    """Whether it chooses layouts from the steps."""

    @property
    def abstract_mesh(self) -> Mesh:
        return self.roles.mesh

    def choose(
        self, info: VariableInfo, sibling: Callable[[keras.Variable], VariableInfo]
    ) -> LayoutDecision:
        """Where a variable is stored. `sibling` gives another variable, with its decision made."""
        raise NotImplementedError

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """The axes that split attention's batch, and those that split its heads."""
        return self.roles.attention_axes(examples, heads)

    def expert_axes(self, experts: int, stored: Axes, activations: int, weights: int) -> Axes:
        """The axes along which each device computes other experts.

        `stored` split them in storage. The sizes are the elements of the input and the experts.
        """
        return stored

    def head_roles(self) -> AxisRoles:
        """The roles by which the fused loss shards an output projection."""
        return self.roles

    def gradient_spec(self, weight: keras.Variable) -> Spec | None:
        """The layout in which the optimizer gets a gradient. None leaves it as it comes."""
        raise NotImplementedError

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
        """Chooses layouts within that share of the memory limit, and moves the variables.

        `transform` is what the step is wrapped in, inside the plan.
        """

    def plan_transform(
        self, model: keras.Model, kind: StepKind, inner: Transform
    ) -> Transform | None:
        """What holds the single ops of a step to their planned layouts, if it has a plan."""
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
    record = variable_record(variable)
    is_settled = record and record.policy is policy and not policy.plans
    return record.decision.spec if record and record.decision and is_settled else None
