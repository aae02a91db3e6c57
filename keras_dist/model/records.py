"""What keras-dist remembers on each variable and layer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from keras_dist.core.derived_specs import DimMap
from keras_dist.core.spec import Spec

if TYPE_CHECKING:
    from keras_dist.model.policy import Policy

Role = Literal["weight", "slot", "state", "foreign"]
"""State is an optimizer's or metric's own. A foreign variable is stored by other code."""

_NOTE = "_keras_dist"


@dataclass(frozen=True)
class Choice:
    """A policy's answer for one variable."""

    spec: Spec
    reason: str
    asked: Spec | None = None
    """What was asked for, if the shape allows only less."""


@dataclass(frozen=True)
class Tie:
    """What makes a variable an optimizer's slot."""

    weight: Any
    name: str
    dims: DimMap


@dataclass(frozen=True)
class Planned:
    policy: Policy
    spec: Spec
    trainer: Callable[[], Any]
    """Gives the model whose train step it was planned for, if there is one."""


@dataclass
class VariableRecord:
    role: Role
    policy: Policy | None = None
    layer: weakref.ref[Any] | None = None
    tie: Tie | None = None
    key: str | None = None
    """Its final key, once it has been seen as part of a model."""
    pinned: Spec | None = None
    """The layout given to its constructor."""
    planned: Planned | None = None
    choice: Choice | None = None
    moved_at: int = 0
    reported: bool = False
    is_checked_adapter: bool = False
    """Whether it is a LoRA factor whose values have been looked at since the last load."""

    def __deepcopy__(self, memo: Any) -> VariableRecord:
        return replace(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A pickle may be opened anywhere, so it holds no word of this process's devices."""
        return type(None), ()


@dataclass
class LayerRecord:
    policy: Policy | None = None
    parent: weakref.ref[Any] | None = None
    first_input: Any = None
    """The symbolic input of the call that is building it."""
    completes_pair: bool | None = None
    """Under tensor parallelism, whether it is the second projection of a pair."""
    state: tuple[list[int], ...] = ()
    """Which variables were trainable, and which not, at its last step."""
    settled_at: int = -1
    is_dry: bool = False
    """Whether it was made in a dry run."""
    holds_scores: bool = False
    """Whether it has been reported for computing long attention itself."""
    compared: int = -1
    """How many weights it had when the processes last compared their values."""
    asked_for_xla: bool = False
    """Whether it was compiled with `jit_compile=True`, and not with "auto"."""
    plan: Any = None
    planner: Policy | None = None
    reported: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while a thread places the model's variables or makes its step."""

    def __deepcopy__(self, memo: Any) -> LayerRecord:
        return LayerRecord(self.policy)

    def __reduce__(self) -> tuple[type[LayerRecord], tuple[()]]:
        return LayerRecord, ()


# Writing to `vars` bypasses Keras's and TensorFlow's tracking of attributes.


def variable_record(variable: Any) -> VariableRecord | None:
    return vars(variable).get(_NOTE)


def attach(variable: Any, record: VariableRecord) -> VariableRecord:
    vars(variable)[_NOTE] = record
    return record


def layer_record(layer: Any) -> LayerRecord:
    return vars(layer).get(_NOTE) or vars(layer).setdefault(_NOTE, LayerRecord())


def policy_of(variable_or_layer: Any) -> Policy | None:
    record = vars(variable_or_layer).get(_NOTE)
    return record and record.policy
