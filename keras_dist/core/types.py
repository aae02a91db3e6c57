"""Type aliases, mostly for values whose class depends on the backend."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

Tensor: TypeAlias = Any
"""A `jax.Array` or a `tf.Tensor`, traced or not."""

Device: TypeAlias = Any
"""A `jax.Device`, or a name such as "gpu:0"."""

Nested: TypeAlias = Any
"""Tuples, lists and dicts of tensors or arrays, such as a batch or a layer's outputs."""

Json: TypeAlias = Any
Size: TypeAlias = Any
"""A dimension's size, which may be None or symbolic while tracing."""
Shape: TypeAlias = tuple[Size, ...]

AxisNames: TypeAlias = str | Sequence[str]
LayoutLike: TypeAlias = Any
"""A `TensorLayout`, a `PartitionSpec`, or a tuple with an entry for each dimension."""

Function: TypeAlias = Callable[..., Any]
Transform: TypeAlias = Callable[[Function], Function]
"""A wrapper of a step function, whose last argument is the batch."""

StepKind: TypeAlias = Literal["train", "test", "predict"]


def unchanged(step: Function) -> Function:
    return step
