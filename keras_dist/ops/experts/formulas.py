"""The feed-forward computations of experts, independent of how their tokens are grouped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_dist.core.types import Function, Tensor


class Groups(NamedTuple):
    """Ops on rows that are grouped by expert. Their weights have the experts as dimension 0."""

    project: Callable[[Tensor, Tensor], Tensor]
    """Multiplies each row by its expert's matrix."""
    spread: Callable[[Tensor], Tensor]
    """Gives each row its expert's vector or number."""


Formula: TypeAlias = Callable[..., Tensor]
"""An expert's function of `Groups`, rows and weights. Equal formulas share a trace."""


@dataclass(frozen=True)
class Plain:
    activation: Function

    def __call__(self, groups: Groups, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return groups.project(self.activation(groups.project(x, up)), down)


@dataclass(frozen=True)
class Gated:
    """A gated unit such as SwiGLU. Weights: gate, up (joined or not), down, an optional scale."""

    activation: Function
    is_joined: bool = False
    activates_in_float32: bool = False

    def __call__(self, groups: Groups, x: Tensor, *weights: Tensor) -> Tensor:
        if self.is_joined:
            (gate, up), rest = ops.split(groups.project(x, weights[0]), 2, -1), weights[1:]
        else:
            (gate, up), rest = [groups.project(x, kernel) for kernel in weights[:2]], weights[2:]
        gate = ops.cast(gate, "float32") if self.activates_in_float32 else gate
        y = groups.project(ops.cast(self.activation(gate), up.dtype) * up, rest[0])
        return y * groups.spread(rest[1])[..., None] if len(rest) > 1 else y


@dataclass(frozen=True)
class Clipped:
    """GPT-OSS's gated unit, whose two halves are interleaved, and which has biases."""

    limit: float
    alpha: float

    def __call__(self, groups: Groups, x: Tensor, *weights: Tensor) -> Tensor:
        first, first_bias, second, second_bias = weights
        both = groups.project(x, first) + groups.spread(first_bias)
        gate = ops.clip(both[..., ::2], -1e9, self.limit)
        up = ops.clip(both[..., 1::2], -self.limit, self.limit)
        hidden = (up + 1) * (gate * ops.sigmoid(gate * self.alpha))
        return groups.project(hidden, second) + groups.spread(second_bias)


def approximate_gelu(x: Tensor) -> Tensor:
    return keras.activations.gelu(x, approximate=True)
