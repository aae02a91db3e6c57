"""What a backend does with a model's step: it traces it, compiles it and runs it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import keras

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.errors import NoRoomError
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Device, Function, Nested, StepKind, Tensor, Transform

State: TypeAlias = tuple[list[Tensor], ...]
"""The values of the variables, for a trainer whose steps take them as arguments."""


class StepInputs(NamedTuple):
    """What one call of a step function takes."""

    batches: list[Nested]
    """Each step's batch, or at least its shapes."""
    arguments: Callable[[], tuple[Any, ...]]
    """Makes the call's arguments, as often as is needed."""
    state: State = ()


class StepSettings(NamedTuple):
    kind: StepKind
    roles: AxisRoles
    transform: Transform
    memory_limit: int | None
    """Bytes per device that a compiler should keep to, if fewer than the chip has."""
    follows_plan: bool
    has_rules: bool


class Timing(NamedTuple):
    seconds: float
    exposed_seconds: float
    """The part in which the device only waits for collectives."""


class CompiledStep(NamedTuple):
    """The compiler's figures for one step on one device."""

    executable: object
    peak_bytes: int
    flops: float
    bytes_accessed: float
    collectives: list[CollectiveUse]
    timing: Timing | None = None
    """By the compiler's schedule, if it has one."""


class LoweredStep(Protocol):
    model_flops: float
    notes: list[str]
    """Where its program differs from a real run's."""

    @property
    def lowered(self) -> object:
        """The framework's program before it is compiled, if it has such a thing."""

    def compile(self, mesh: Mesh, slices: Sequence[int], chip: Hardware) -> CompiledStep:
        """`slices` has the slice of each of the mesh's devices."""


class Runner(Protocol):
    """A step for the layouts that the variables had when it was made."""

    def __call__(self, inputs: StepInputs) -> Nested: ...

    def lower(self, inputs: StepInputs) -> LoweredStep: ...

    def peak_bytes(self, inputs: StepInputs) -> int:
        """On one device: by the compiler, if `Traits.knows_peak`, and otherwise an estimate."""


class Trainer(Protocol):
    def take_inputs(
        self, model: keras.Model, kind: StepKind, arguments: Sequence[Any]
    ) -> StepInputs:
        """Reads the batches of one execution from the arguments of Keras's step function."""

    def runner(
        self, model: keras.Model, settings: StepSettings, stock: Callable[[], Function]
    ) -> Runner:
        """`stock` makes Keras's own step function."""

    def compiling_for(
        self, model: keras.Model, roles: AxisRoles, memory_limit: int | None
    ) -> AbstractContextManager[object]:
        """Functions that other code compiles meanwhile get the options of a predict step."""

    def stock_data_parallel(self, devices: Sequence[Device]) -> AbstractContextManager[object]:
        """The scope in which Keras trains on one process's devices without keras-dist."""

    def sync(self, model: keras.Model) -> None:
        """Writes back whatever the trainer holds apart from the variables."""

    def contexts_restored(self) -> AbstractContextManager[None]:
        """As `compat.scopes_restored`, for the framework's own contexts."""

    def moving_variables(
        self, model: keras.Model, kind: StepKind, state: State
    ) -> AbstractContextManager[None]:
        """Meanwhile the variables may move. Afterwards `state` has their new values."""

    def optimizer_state(
        self, model: keras.Model, arguments: Sequence[Nested]
    ) -> AbstractContextManager[object]:
        """Inside a train step with these arguments, lets the optimizer's variables be read."""

    def stacks_batches(self, model: keras.Model) -> bool:
        """Whether the batches of one execution come as a single stack."""

    def reads_ahead(self, platform: str) -> bool:
        """Whether Keras takes a batch before the last one's step has run."""

    def memory_shortage(self, error: BaseException) -> NoRoomError | None:
        """The figures, if the error is a compiler's refusal of a program that is too large."""


Keep: TypeAlias = Literal["products", "inputs"]
"""What a rematerialized block keeps for the backward pass, from more memory to less."""


class Rematerializer(Protocol):
    """Lasts for one trace of a step, so that like blocks can share their code."""

    def __call__(
        self,
        function: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor],
        keep: Keep,
        refuse: Callable[[str], None],
    ) -> list[Tensor]:
        """As `checkpoint`. If it turns out that all must be kept, `refuse` is told why."""


class Autodiff(Protocol):
    """Function transformations that `keras.ops` lacks."""

    @property
    def KEEPS(self) -> Sequence[Keep]: ...

    @property
    def CAN_VECTORIZE(self) -> bool:
        """If not, `vmap` takes only a leading dimension of size one."""

    def gradient(
        self, function: Callable[..., tuple[Tensor, Nested]], tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Nested]:
        """The gradients of the function's first result, a scalar, and its second result."""

    def scan(self, body: Function, carry: Nested, stacks: Nested) -> tuple[Nested, Nested]:
        """As `jax.lax.scan`. One iteration ends before the next begins."""

    def repeat(self, count: int, body: Callable[[Tensor, Nested], Nested], carry: Nested) -> Nested:
        """As `jax.lax.fori_loop`. One iteration ends before the next begins.

        A `count` that is a tensor is for rare work, so estimates take it for 0.
        """

    def add_at(self, stack: Tensor, place: Sequence[Tensor], x: Tensor) -> Tensor:
        """Adds `x` to one item of a stack, in place where the compiler can."""

    def wide_matmul(self, left: Tensor, right: Tensor, is_repeated: bool) -> Tensor:
        """With a result in at least float32. A repeated one is none of the model's FLOPs."""

    def counted(self, share: float) -> AbstractContextManager[object]:
        """Only that share of the FLOPs that are traced meanwhile counts as the model's."""

    def together(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same tensors, none of which a compiler may use before all have been computed."""

    def keep(self, x: Tensor) -> Tensor:
        """Marks a tensor that a block keeps if it keeps its products."""

    def vmap(self, function: Function) -> Function: ...

    def is_elementwise(self, function: Callable[[Tensor], Tensor], like: Tensor) -> bool:
        """Whether each element of its result depends on that of its argument, and nothing else."""

    def checkpoint(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """`function(*tensors)`, which the backward pass computes again.

        Only in eager code is the function called twice.
        """

    def evaluate(self, function: Callable[[], Nested]) -> Nested:
        """Runs a small function on one device, with matmuls in full precision."""

    def shares_one_graph(self) -> bool:
        """Whether, here, tensors made under `checkpoint` or `readable` stay valid afterwards."""

    def escaped_from(self, error: Exception) -> str | None:
        """If the error is about a tensor that has outlived its trace, that function's name."""

    def rematerializer(self) -> Rematerializer: ...
