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
"""A variable's kind. "state" is an optimizer's or metric's own; other code stores "foreign"."""


@dataclass(frozen=True)
class LayoutDecision:
    """The layout that a distribution gives one variable."""

    spec: Spec
    reason: str
    asked: Spec | None = None
    """The requested layout, if the variable's shape allows only part of it."""


@dataclass(frozen=True)
class SlotLink:
    weight: keras.Variable
    name: str
    dims: DimMap


@dataclass(frozen=True)
class Planned:
    policy: compat.Distribution
    spec: Spec
    trainer: Callable[[], keras.Model | None]
    """Returns the model whose train step the layout was planned for, or None."""


@dataclass
class VariableRecord:
    role: Role
    policy: compat.Distribution | None = None
    layer: weakref.ref[keras.Layer] | None = None
    link: SlotLink | None = None
    key: str | None = None
    """The key that rules match, set once the variable has been seen as part of a model."""
    pinned: Spec | None = None
    """The layout that was passed to the variable's constructor."""
    planned: Planned | None = None
    decision: LayoutDecision | None = None
    moved_at: int = 0
    reported: bool = False
    is_checked_adapter: bool = False
    """Whether this LoRA factor has been checked for zeros since the last load."""

    def __deepcopy__(self, memo: object) -> VariableRecord:
        return replace(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Pickles as None, since the pickle may be loaded on other devices."""
        return type(None), ()


@dataclass
class LayerRecord:
    policy: compat.Distribution | None = None
    parent: weakref.ref[keras.Layer] | None = None
    first_input: keras.KerasTensor | None = None
    """The symbolic input of the call that is building the layer."""
    completes_pair: bool | None = None
    """Under tensor parallelism, whether it is the second projection of a pair."""
    state: tuple[list[int], ...] = ()
    """The ids of the trainable and of the non-trainable variables at the model's last step."""
    finalized_at: int = -1
    is_dry: bool = False
    """Whether it was made in a dry run."""
    attention: str = ""
    """How its latest trace computed attention, and why."""
    plain_paths: dict[str, str] = field(default_factory=dict)
    """Each optimization that the layer could not use: what ran instead, and why."""
    lets_tensors_escape: bool = False
    """Whether tensors leak out of the layer's call, so that it cannot be traced separately."""
    warned_of: set[str] = field(default_factory=set)
    context_reviews: set[str] = field(default_factory=set)
    """The context-parallelism checks that have already run on this model."""
    was_config_checked: bool = False
    remat_choice: str = ""
    """What its train step rematerializes, and why."""
    pipelines: list[str] = field(default_factory=list)
    """How the step that was traced for the largest batch runs its blocks as stages."""
    pipelined_rows: int = 0
    loss_paths: dict[str, str] = field(default_factory=dict)
    """For each kind of step, whether its latest trace fused the loss, and why."""
    cache_bytes: dict[tuple[int, str], int] = field(default_factory=dict)
    """A device's bytes of each cache, in the latest `generate` that was traced."""
    offloaded_bytes: int = 0
    """The blocks' inputs that the train step keeps on the host, for one device."""
    loss_bytes: int = 0
    """The loss's estimated memory in the latest train step, or 0 if it cannot be reduced."""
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


def ensure_record(variable: keras.Variable, role: Role) -> VariableRecord:
    return variable_record(variable) or attach(variable, VariableRecord(role))


def layer_record(layer: keras.Layer) -> LayerRecord:
    return vars(layer).get(NOTE) or vars(layer).setdefault(NOTE, LayerRecord())
