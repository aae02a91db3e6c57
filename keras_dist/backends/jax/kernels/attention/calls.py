"""One call of a fused attention kernel, in terms that all libraries share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax

from keras_dist.backends.jax.kernels.attention.masks import Band, Form
from keras_dist.core.types import Device, Function, Tensor


@dataclass(frozen=True)
class Call:
    """All that a kernel is compiled for, except the numbers of examples, heads and tokens."""

    device: Device
    dtype: str
    width: int
    value_width: int
    scale: float
    soft_cap: float | None
    form: Form
    band: Band
    """Under the forms "ranges" and "dense" it is the full one."""
    bias_dtype: str | None = None
    has_dropout: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether the kernel reads a tensor of tokens x tokens."""
        return self.form == "dense" or self.bias_dtype is not None or self.has_dropout


class Operands(NamedTuple):
    """The first three are (batch, tokens, their own heads, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    """None, or (batch, heads, rows, columns), of which the first two may be 1. So is the mask."""
    mask: Tensor
    structure: Tensor
    """What `masks.structure` gives for the call's form, for every example."""


class Kernel(Protocol):
    """The two passes are separate, so that several kernels can share what the first one saves.

    That is the output and `lse`, each row's log of its sum of exponentials: (batch, heads, rows).
    All results are finite, and the gradients of keys that no query sees are zero.
    """

    @property
    def name(self) -> str: ...

    def refusal(self, call: Call) -> str | None:
        """What the kernel lacks for this call, as a clause such as "takes no bias"."""

    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of the query, the key, the value and the bias."""


def backward_from(
    forward: Function, primals: tuple[Tensor, ...], output: Tensor, lse: Tensor, upstream: Tensor
) -> tuple[Tensor, ...]:
    """Runs a library's own gradient rule on a given output and `lse`, in place of those it saves.

    Nothing then uses its forward pass, which JAX removes.
    """
    own, pull_back = jax.vjp(forward, *primals)
    saved, rule = jax.tree.flatten(pull_back)
    is_lse = [getattr(x, "shape", None) == lse.shape and x.dtype == lse.dtype for x in saved]
    if sum(is_lse) != 1 or not any(x is own for x in saved):
        raise NotImplementedError("The kernel saves other tensors than its output and statistics.")
    given = (
        lse if flag else output if x is own else x for x, flag in zip(saved, is_lse, strict=True)
    )
    return jax.tree.unflatten(rule, given)(upstream)
