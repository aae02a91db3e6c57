"""One call of a fused attention kernel, in terms that all libraries share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax

from keras_dist.backends.jax.kernels.attention.masks import Band, Form
from keras_dist.core.types import Device, Function, Tensor


@dataclass(frozen=True)
class Call:
    """What a kernel is compiled for, apart from the numbers of examples, heads and tokens."""

    device: Device
    dtype: str
    width: int
    value_width: int
    scale: float
    soft_cap: float | None
    form: Form
    band: Band
    """The static part of the mask. It is unbounded for the forms "ranges" and "dense"."""
    bias_dtype: str | None = None
    has_dropout: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether the kernel reads a tensor of tokens x tokens."""
        return self.form == "dense" or self.bias_dtype is not None or self.has_dropout


class Operands(NamedTuple):
    """A kernel's inputs. Query, key and value are (batch, tokens, heads, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    """Optional, like `mask`: (batch, heads, rows, columns), where batch and heads may be 1."""
    mask: Tensor
    structure: Tensor
    """The result of `masks.structure` for the call's form, for every example."""


class Kernel(Protocol):
    """One library's attention. Its passes are separate, so that kernels can share saved tensors.

    Those are the output and `lse`, each row's log-sum-exp, of shape (batch, heads, rows). All
    results are finite, and the gradients of keys that no query sees are zero.
    """

    @property
    def name(self) -> str: ...

    def refusal(self, call: Call) -> str | None:
        """Returns why the kernel cannot run this call, such as "takes no bias", or None."""

    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns the gradients of the query, key, value and bias."""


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
