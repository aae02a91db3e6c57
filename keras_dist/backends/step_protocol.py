"""The protocols by which a backend traces, compiles and runs a model's step."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import keras

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.errors import NoRoomError
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, OpenSpec, Spec
from keras_dist.core.types import Device, Function, Nested, StepKind, Tensor, Transform

State: TypeAlias = tuple[list[Tensor], ...]
"""The values of the variables, for a trainer whose steps take them as arguments."""


class StepInputs(NamedTuple):
    """The inputs of one call of a step function."""

    batches: list[Nested]
    """Each step's batch, or at least its shapes."""
    arguments: Callable[[], tuple[Any, ...]]
    """Makes the call's arguments anew each time."""
    state: State = ()


class StepSettings(NamedTuple):
    kind: StepKind
    roles: AxisRoles
    transform: Transform
    memory_limit: int | None
    """The compiler's budget in bytes per device, if less than the chip's memory."""
    follows_plan: bool
    has_rules: bool


class Timing(NamedTuple):
    seconds: float
    exposed_seconds: float
    """The time in which the device only waits for collectives."""


class CompiledStep(NamedTuple):
    """The compiler's figures for one step on one device."""

    executable: object
    peak_bytes: int
    flops: float
    bytes_accessed: float
    collectives: list[CollectiveUse]
    timing: Timing | None = None
    """The step's time according to the compiler's schedule, if it has one."""
    token_collectives: Sequence[CollectiveUse] = ()
    token_seconds: float | None = None
    """These two are for one round of the decoding loop, if the step has one."""


class LoweredStep(Protocol):
    model_flops: float
    notes: list[str]
    """How this program differs from a real run's."""

    @property
    def lowered(self) -> object:
        """The framework's uncompiled program, if it has one."""

    def compile(self, mesh: Mesh, slices: Sequence[int], chip: Hardware) -> CompiledStep:
        """Compiles the step. `slices` has the slice index of each device of the mesh."""


class Runner(Protocol):
    """Runs a step, for the layouts that the variables had when the runner was made."""

    def __call__(self, inputs: StepInputs) -> Nested: ...

    def lower(self, inputs: StepInputs) -> LoweredStep: ...

    def peak_bytes(self, inputs: StepInputs) -> int:
        """Returns one device's peak memory, which is an estimate unless `Traits.knows_peak`."""


class Trainer(Protocol):
    def take_inputs(
        self, model: keras.Model, kind: StepKind, arguments: Sequence[Any]
    ) -> StepInputs:
        """Reads the batches of one execution from the arguments of Keras's step function."""

    def runner(
        self, model: keras.Model, settings: StepSettings, stock: Callable[[], Function]
    ) -> Runner:
        """Returns the step's runner. `stock` makes Keras's own step function."""

    def generator(
        self,
        model: keras.Model,
        roles: AxisRoles,
        memory_limit: int | None,
        stock: Callable[[], Function],
    ) -> Function:
        """Returns the function that runs `generate`'s step. `stock` makes KerasHub's own."""

    def stock_data_parallel(self, devices: Sequence[Device]) -> AbstractContextManager[object]:
        """Returns the scope in which plain Keras trains on one process's devices."""

    def sync(self, model: keras.Model) -> None:
        """Writes the trainer's own copy of the state back to the variables."""

    def contexts_restored(self) -> AbstractContextManager[None]:
        """Returns a scope that restores the framework's own contexts on exit."""

    def moving_variables(
        self, model: keras.Model, kind: StepKind, state: State
    ) -> AbstractContextManager[None]:
        """Returns a scope for resharding variables. On exit, `state` gets the new values."""

    def optimizer_state(
        self, model: keras.Model, arguments: Sequence[Nested]
    ) -> AbstractContextManager[object]:
        """Returns a scope in which a train step can read the optimizer's variables."""

    def metrics_state(self, model: keras.Model, state: Nested) -> AbstractContextManager[object]:
        """Inside a step, lets the metrics be read. `state` lists the step's state, if any."""

    def watch_variables(self) -> Callable[[Sequence[keras.Variable]], bool]:
        """Returns a test of whether a traced step has used some variables since this call."""

    def scheduling(self, model: keras.Model, settings: StepSettings) -> Transform:
        """Returns the innermost transform of a step, which orders its ops for the compiler."""

    def stacks_batches(self, model: keras.Model) -> bool:
        """Whether the batches of one execution come as a single stack."""

    def reads_ahead(self, platform: str) -> bool:
        """Whether Keras fetches the next batch before the current step has run."""

    def memory_shortage(self, error: BaseException) -> NoRoomError | None:
        """Returns a `NoRoomError` if `error` is a compiler's out-of-memory error."""


Keep: TypeAlias = Literal["products", "inputs"]
"""What a checkpointed block saves for the backward pass: matmul outputs, or only inputs."""


class Rematerializer(Protocol):
    """Checkpoints the blocks of one trace of a step. Identical blocks can share code."""

    def __call__(
        self,
        function: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor],
        keep: Keep,
        refuse: Callable[[str], None],
    ) -> list[Tensor]:
        """Runs `function` with checkpointing. If that is impossible, `refuse` gets the reason."""


class Traced(Protocol):
    """One trace of a function. A `pick` chooses some of its results."""

    like: Nested
    """The shapes of its results."""

    def __call__(self, *arguments: Nested) -> Nested: ...

    def only(self, pick: Function, writes: Sequence[keras.Variable] | None = None) -> Function:
        """Returns a function for just those results, by default with no side effect.

        With `writes` it also assigns to those variables, and to any that it reads after a write.
        """

    def dependents(self, argument: int, variables: Sequence[Any]) -> tuple[Nested, set[int]]:
        """Says which results depend on an argument, and the places of the variables that do."""

    def written(self, variables: Sequence[Any]) -> set[int]:
        """Returns the places of the variables that it assigns to."""

    def recipe(self, pick: Function) -> Hashable:
        """Returns a key that is equal for traces which compute those results by the same ops."""


class Autodiff(Protocol):
    """Function transformations that `keras.ops` lacks."""

    @property
    def KEEPS(self) -> Sequence[Keep]: ...

    @property
    def CAN_VECTORIZE(self) -> bool:
        """Whether `vmap` takes a leading dimension larger than one."""

    def gradient(
        self, function: Callable[..., tuple[Tensor, Nested]], tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Nested]:
        """Returns the gradients of the function's first, scalar result, and its second result."""

    def scan(self, body: Function, carry: Nested, stacks: Nested) -> tuple[Nested, Nested]:
        """Loops like `jax.lax.scan`. Iterations never overlap."""

    def repeat(self, count: int, body: Callable[[Tensor, Nested], Nested], carry: Nested) -> Nested:
        """Loops like `jax.lax.fori_loop`. Iterations never overlap.

        A tensor `count` is for rare work, so estimates take it as 0.
        """

    def add_at(self, stack: Tensor, place: Sequence[Tensor], x: Tensor) -> Tensor:
        """Adds `x` to one item of a stack, in place where the compiler can."""

    def wide_matmul(self, left: Tensor, right: Tensor, is_repeated: bool) -> Tensor:
        """Multiplies into at least float32. If `is_repeated`, it adds no model FLOPs."""

    def counted(self, share: float) -> AbstractContextManager[object]:
        """Returns a scope in which only `share` of the FLOPs count as model FLOPs."""

    def together(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the tensors behind a barrier: none is used before all are computed."""

    def keep(self, x: Tensor) -> Tensor:
        """Marks a tensor to be saved whenever its block saves its matmul outputs."""

    def vmap(self, function: Function) -> Function: ...

    def is_elementwise(self, function: Callable[[Tensor], Tensor], like: Tensor) -> bool:
        """Whether each output element depends only on the matching input element."""

    def checkpoint(
        self, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """Returns `function(*tensors)`, which the backward pass recomputes.

        Only eager code calls the Python function twice.
        """

    def evaluate(self, function: Callable[[], Nested]) -> Nested:
        """Runs a small function on one device, with matmuls in full precision."""

    def shares_one_graph(self) -> bool:
        """Whether tensors made under `checkpoint` or `readable` stay valid afterwards."""

    def escaped_from(self, error: Exception) -> str | None:
        """Returns the name of the function that leaked a tracer, if `error` is about one."""

    def rematerializer(self) -> Rematerializer: ...

    @property
    def PRUNES_LOOPS(self) -> bool:
        """Whether a loop's results that nothing uses are never computed."""

    def scope(self) -> object:
        """Returns an object that identifies the function being traced, through differentiation."""

    def primal_of(self, x: Tensor) -> Tensor:
        """Returns the values of a tensor, in a form that outlasts the current differentiation."""

    def order_of(self, x: Tensor) -> int:
        """Returns how many times a tensor may be differentiated, as far as is known by now."""

    def may_differentiate(self, leaves: Sequence[object]) -> bool:
        """Whether a computation on these inputs and weights may be differentiated."""

    def with_gradient(
        self, result: Tensor, operands: Sequence[Tensor], backward: Function, saved: Nested
    ) -> Tensor:
        """Returns `result`, whose gradients for `operands` are `backward(cotangent, saved)`.

        `backward` is called during the backward pass, and not before.
        """

    def superseding(self, earlier: Sequence[Tensor], x: Tensor) -> Tensor:
        """Returns `x`, which may also replace these earlier results, since they equal it."""

    def trace_once(self, function: Function, arguments: Nested) -> Traced: ...

    def from_row(self, first: Tensor, draw: Function, seed: Tensor) -> Tensor:
        """Returns `draw` of a seed, with the numbers that a taller draw has from row `first` on."""

    def by_replica(self, x: Tensor, mesh: Mesh, axes: Axes, spec: Spec) -> Tensor:
        """Returns a stack that sums to `x`. Where it can, it skips a reduction over `axes`."""

    def unreduced(
        self,
        step: Function,
        roles: AxisRoles,
        axes: Axes,
        specs: Callable[[], Sequence[OpenSpec | None]],
    ) -> Function:
        """Gives the `gradients` of the step's results a first dimension, over which they sum.

        Each replica along `axes` holds its own term. The step's last argument is the batch. Once it
        has run, `specs` gives each gradient's layout, or None where it is to stay a single term.
        """

    def parts_of(self, gradient: Tensor) -> Nested:
        """Returns a sparse gradient's values and rows, and any other gradient as it is."""

    def sparse_gradient(self, values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor: ...
