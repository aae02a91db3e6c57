"""The optional part of a backend: fused kernels for attention and grouped matmuls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Function, Tensor


class Trial(Protocol):
    """A kernel's self-test, named by its `str`. Equal trials have equal outcomes."""

    def fault(self) -> str | None:
        """Runs the trial, and returns what went wrong, if anything."""


Trusts: TypeAlias = Callable[[Trial], bool]
"""Tells whether a trial has passed in every process."""


@dataclass(frozen=True)
class AttentionOptions:
    is_causal: bool
    soft_cap: float | None
    use_kernels: bool = field(default=True, kw_only=True)


class Pattern(Protocol):
    """A mask or bias, as a function of small tensors (its leaves) or of tiles of them."""

    def __call__(self, argument: None, leaves: Sequence[Tensor], /) -> Tensor:
        """Computes the pattern, which broadcasts to (batch, heads, rows, columns)."""

    @property
    def leaf_numbers(self) -> frozenset[int]:
        """The indices of the leaves that the pattern reads."""


class Term(NamedTuple):
    """An addend of the attention scores: a bias, or a mask of 0 and a large negative."""

    pattern: Pattern
    factor: float = 1
    follows_cap: bool = False

    def of(self, leaves: Sequence[Tensor]) -> Tensor:
        return self.pattern(None, leaves).astype("float32") * self.factor


@dataclass(frozen=True)
class Scores:
    """Attention weights: softmax(where(sees, cap(scale * query . key + terms), fill)) * kept."""

    scale: float = 1
    terms: tuple[Term, ...] = ()
    soft_cap: float | None = None
    sees: Pattern | None = None
    fill: float = 0
    """A masked key's score. It gives no weight, except in a blind (fully masked) row."""
    kept: Pattern | None = None
    """The weights that dropout keeps."""
    zeroes_blind_rows: bool = False
    has_sink: bool = False


class Problem(NamedTuple):
    scores: Scores
    leaves: Sequence[Tensor]
    shape: tuple[int, ...]
    """The global shape of the scores: (batch, heads, rows, columns)."""
    dtype: str
    widths: tuple[int, int]
    """The head widths of the keys and of the values."""
    is_grouped: bool
    """Whether several heads share their keys."""
    has_whole_rows: bool
    """Whether each device has all the queries."""
    head_axes: Axes
    """The mesh axes that shard the heads."""


class FusedAttention(Protocol):
    """One device's attention, computed by a kernel. Equal instances share a trace."""

    @property
    def description(self) -> str:
        """Which kernel was chosen, and why."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor, leaves: Sequence[Tensor]
    ) -> Tensor:
        """Attends over (batch, tokens, heads, width). `sink` is (batch, heads, rows) or None."""


class Kernels(Protocol):
    def exist_for(self, mesh: Mesh) -> bool:
        """Whether the mesh's devices have kernels that are usable at this point of the trace."""

    def choose(self, problem: Problem, mesh: Mesh, trusts: Trusts) -> FusedAttention | str:
        """Returns the fused attention for `problem`, or the reason why no kernel applies."""

    def constant(self, pattern: Pattern, leaves: Sequence[Tensor]) -> float | None:
        """Returns a scalar pattern's value, if it is known while tracing."""

    def plain(
        self,
        operands: Sequence[Tensor],
        bias: Tensor,
        mask: Tensor,
        scale: float,
        options: AttentionOptions,
    ) -> Tensor:
        """Computes attention with ordinary ops. Keras's might run a kernel unsharded."""

    def grouped_matmul(self, mesh: Mesh, dtype: str, trusts: Trusts) -> Function | None:
        """Returns the kernel that multiplies each expert's rows by its matrix, if there is one."""

    def trials_for(self, mesh: Mesh) -> tuple[list[Trial], list[str]]:
        """Returns a trial for each kernel configuration, and notes on missing libraries."""
