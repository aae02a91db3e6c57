"""The optional part of a backend that fused kernels make up, and what they are asked to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Function, Tensor


class Trial(Protocol):
    """Equal trials have equal outcomes. `str` names the kernel and the case."""

    def fault(self) -> str | None:
        """Runs it, and says what went wrong."""


Trusts: TypeAlias = Callable[[Trial], bool]
"""Whether the kernel has passed the trial, in every process."""


@dataclass(frozen=True)
class AttentionOptions:
    is_causal: bool
    soft_cap: float | None
    use_kernels: bool = field(default=True, kw_only=True)


class Pattern(Protocol):
    """A mask or bias as a function of small tensors, its leaves, or of any tile of them."""

    def __call__(self, argument: None, leaves: Sequence[Tensor], /) -> Tensor:
        """The result broadcasts to (batch, heads, rows, columns)."""

    @property
    def leaf_numbers(self) -> frozenset[int]:
        """Those that it reads."""


class Term(NamedTuple):
    """Something that is added to the scores: a bias, or a mask made of 0 and a large negative."""

    pattern: Pattern
    factor: float = 1
    follows_cap: bool = False

    def of(self, leaves: Sequence[Tensor]) -> Tensor:
        return self.pattern(None, leaves).astype("float32") * self.factor


@dataclass(frozen=True)
class Scores:
    """The weights are softmax(where(sees, cap(scale * query . key + terms), fill)) * kept."""

    scale: float = 1
    terms: tuple[Term, ...] = ()
    soft_cap: float | None = None
    sees: Pattern | None = None
    fill: float = 0
    """Low enough to give no weight, except in a blind row: one that sees no key."""
    kept: Pattern | None = None
    """The weights that dropout keeps."""
    zeroes_blind_rows: bool = False
    has_sink: bool = False


class Problem(NamedTuple):
    scores: Scores
    leaves: Sequence[Tensor]
    shape: tuple[int, ...]
    """Of the scores on all devices: (batch, heads, rows, columns)."""
    dtype: str
    widths: tuple[int, int]
    """Of the keys and of the values."""
    is_grouped: bool
    """Whether several heads share their keys."""
    has_whole_rows: bool
    """False if each device gets only some of the queries."""
    head_axes: Axes
    """Those of the mesh that split the heads."""


class FusedAttention(Protocol):
    """Runs on one device. Equal ones share a trace."""

    @property
    def description(self) -> str:
        """The kernel, and why it is that one."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor, leaves: Sequence[Tensor]
    ) -> Tensor:
        """Tensors are (batch, tokens, heads, width). A sink is (batch, heads, rows), or None."""


class Kernels(Protocol):
    def exist_for(self, mesh: Mesh) -> bool:
        """Whether its devices have any, and they may be used at this point of a trace."""

    def choose(self, problem: Problem, mesh: Mesh, trusts: Trusts) -> FusedAttention | str:
        """A string says why no kernel applies."""

    def constant(self, pattern: Pattern, leaves: Sequence[Tensor]) -> float | None:
        """The value of a scalar, if it is known while tracing."""

    def plain(
        self,
        operands: Sequence[Tensor],
        bias: Tensor,
        mask: Tensor,
        scale: float,
        options: AttentionOptions,
    ) -> Tensor:
        """Attends by ordinary ops. Keras's own function might call a kernel on whole tensors."""

    def grouped_matmul(self, mesh: Mesh, dtype: str, trusts: Trusts) -> Function | None:
        """Returns the kernel that multiplies each expert's rows by its matrix, if there is one."""

    def trials_for(self, mesh: Mesh) -> tuple[list[Trial], list[str]]:
        """Returns a trial for each way of calling a kernel, and notes on missing libraries."""
