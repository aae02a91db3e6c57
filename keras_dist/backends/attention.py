"""What a backend's fused attention kernels are asked to compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from keras_dist.backends.trials import Trusts
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes
from keras_dist.core.types import Tensor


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


class AttentionKernels(Protocol):
    def exist_for(self, mesh: Mesh) -> bool:
        """Whether its devices have any, and they may be used at this point of a trace."""

    def choose(self, problem: Problem, mesh: Mesh, trusts: Trusts) -> FusedAttention | str:
        """A string says why no kernel applies."""

    def constant(self, pattern: Pattern, leaves: Sequence[Tensor]) -> float | None:
        """The value of a scalar, if it is known while tracing."""

    def in_manual_region(self) -> bool:
        """Ours, or one of the framework's own."""

    def without_mesh(
        self,
        operands: Sequence[Tensor],
        changes: tuple[Tensor, Tensor, float],
        options: AttentionOptions,
        is_long: bool,
    ) -> Tensor:
        """By ordinary ops, which the partitioner lays out. `changes` are bias, mask and scale."""
