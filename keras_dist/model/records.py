"""What keras-dist remembers on each variable and layer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import keras

from keras_dist import compat
from keras_dist.backends.scopes import NOTE
from keras_dist.core.derived_specs import DimMap
from keras_dist.core.spec import Spec

Role = Literal["weight", "slot", "state", "foreign"]
"""State is an optimizer's or metric's own. A foreign variable is stored by other code."""


@dataclass(frozen=True)
class LayoutDecision:
    """The layout that a distribution gives one variable."""

    spec: Spec
    reason: str
    asked: Spec | None = None
    """What was asked for, if the shape allows only less."""


@dataclass(frozen=True)
class SlotLink:
    """Links an optimizer's slot to its weight."""

    weight: keras.Variable
    name: str
    dims: DimMap


@dataclass(frozen=True)
class Planned:
    policy: compat.Distribution
    spec: Spec
    trainer: Callable[[], keras.Model | None]
    """Gives the model whose train step it was planned for, if there is one."""


@dataclass
class VariableRecord:
    role: Role
    policy: compat.Distribution | None = None
    layer: weakref.ref[keras.Layer] | None = None
    link: SlotLink | None = None
    key: str | None = None
    """Its final key, once it has been seen as part of a model."""
    pinned: Spec | None = None
    """The layout given to its constructor."""
    planned: Planned | None = None
    decision: LayoutDecision | None = None
    moved_at: int = 0
    reported: bool = False
    is_checked_adapter: bool = False
    """Whether it is a LoRA factor whose values have been looked at since the last load."""

    def __deepcopy__(self, memo: object) -> VariableRecord:
        return replace(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A pickle may be opened anywhere, so it holds no word of this process's devices."""
        return type(None), ()


@dataclass
class LayerRecord:
    policy: compat.Distribution | None = None
    parent: weakref.ref[keras.Layer] | None = None
    first_input: keras.KerasTensor | None = None
    """The symbolic input of the call that is building it."""
    completes_pair: bool | None = None
    """Under tensor parallelism, whether it is the second projection of a pair."""
    state: tuple[list[int], ...] = ()
    """Which variables were trainable, and which not, at its last step."""
    finalized_at: int = -1
    is_dry: bool = False
    """Whether it was made in a dry run."""
    attention: str = ""
    """How its latest trace computed attention, and why."""
    plain_paths: dict[str, str] = field(default_factory=dict)
    """What it computes as Keras does, although we have a leaner way, and why."""
    lets_tensors_escape: bool = False
    """Whether it must not get a trace of its own."""
    warned_of: set[str] = field(default_factory=set)
    """The topics on which the user has been warned about it."""
    context_reviews: set[str] = field(default_factory=set)
    """What has been looked into, for a model under a context axis."""
    was_config_checked: bool = False
    remat_choice: str = ""
    """What its train step rematerializes, and why."""
    loss_paths: dict[str, str] = field(default_factory=dict)
    """For each kind of step, whether its latest trace fused the loss, and why."""
    loss_bytes: int = 0
    """What the loss took in its latest train step, by estimate. 0 if no path takes less."""
    compared: int = -1
    """How many weights it had when the processes last compared their values."""
    plan: Any = None
    planner: compat.Distribution | None = None
    reported: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while a thread places the model's variables or makes its step."""

    def __deepcopy__(self, memo: object) -> LayerRecord:
        return LayerRecord(self.policy)

    def __reduce__(self) -> tuple[type[LayerRecord], tuple[()]]:
        return LayerRecord, ()


# Writing to `vars` bypasses Keras's and TensorFlow's tracking of attributes.


def variable_record(variable: keras.Variable) -> VariableRecord | None:
    return vars(variable).get(NOTE)


def attach(variable: keras.Variable, record: VariableRecord) -> VariableRecord:
    vars(variable)[NOTE] = record
    return record


def layer_record(layer: keras.Layer) -> LayerRecord:
    return vars(layer).get(NOTE) or vars(layer).setdefault(NOTE, LayerRecord())
