"""The optional part of a backend that runs a traced call's repeated blocks as pipeline stages."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from keras_dist.backends.step_protocol import Keep
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.schedule import Schedule
from keras_dist.core.spec import Spec
from keras_dist.core.types import Tensor


class BlockWeight(NamedTuple):
    value: Tensor
    key: int
    """The same for one variable in every trace."""
    spec: Spec | None
    takes_largest: bool
    """Whether its gradient is no sum but float8's largest value."""


@dataclass
class Blocks:
    """What is learned of a call's blocks while it is traced."""

    names: list[str] = field(default_factory=list)
    weights: dict[int, BlockWeight] = field(default_factory=dict)
    """By the ids of their values."""


class Cut(NamedTuple):
    """How a batch is cut into microbatches."""

    roles: AxisRoles
    rows: int
    microbatches: int
    """The count for each data-parallel replica."""

    @property
    def replicas(self) -> int:
        return self.roles.mesh.count(self.roles.in_stage().lanes[:-1])

    @property
    def size(self) -> int:
        """The rows of a microbatch. Copies of real rows fill up the last ones."""
        return -(-self.rows // (self.replicas * self.microbatches))

    @property
    def padding(self) -> int:
        return self.replicas * self.microbatches * self.size - self.rows


class Staged(NamedTuple):
    """A run of blocks that became a pipeline."""

    names: list[str]
    schedule: Schedule
    mixing: list[str]
    """The blocks whose result for one row depends on other rows."""


class Pipelines(Protocol):
    def marking(self, number: int) -> AbstractContextManager[object]:
        """Marks the rematerialized block that is traced in this scope as `Blocks.names[number]`."""

    def rehearse(self, step: Callable[[], None]) -> None:
        """Traces a step and drops its ops."""

    def read(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], blocks: Blocks
    ) -> tuple[object, list[Tensor] | Exception]:
        """Returns the program of a call on one microbatch, and zeros in place of its results.

        If the call fails, the program has its ops until then, and the error stands for the results.
        """

    def run(
        self,
        function: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor],
        blocks: Blocks,
        microbatch: object,
        cut: Cut,
        keep: Keep,
    ) -> tuple[list[Tensor], list[Staged]]:
        """Calls `function` on a whole batch, with the blocks of the `microbatch`'s program."""
