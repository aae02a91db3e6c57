"""What keras-dist needs from a backend. A module can stand for any of these parts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from keras_dist.backends.analysis import NoAnalysis, Origins, Tracer
from keras_dist.backends.kernels import Kernels
from keras_dist.core.chips import Chip
from keras_dist.core.job import Job
from keras_dist.core.tpus import Topology
from keras_dist.core.types import Device, Shape, Size, Tensor

if TYPE_CHECKING:  # The launcher imports this, and must not start a backend.
    import keras

    from keras_dist.backends.step_protocol import Autodiff, Trainer
    from keras_dist.compat.patch import Patch

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, Spec


class Shard(NamedTuple):
    """A tensor of which each device has its own."""

    value: Any
    varying: frozenset[str]
    """The mesh axes along which it can differ."""
    shape: tuple[Size, ...]
    dtype: Any


class Manual(Protocol):
    """Work on single shards. No spec or exchange names an axis of size one."""

    def enter(self, x: Tensor, mesh: Mesh, spec: Spec) -> Shard: ...

    def leave(self, shard: Shard, mesh: Mesh, spec: Spec) -> Tensor: ...

    def run(
        self,
        function: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
        mesh: Mesh,
        shards: Sequence[Shard],
        shared: Sequence[Tensor],
    ) -> list[Shard]:
        """Calls `function`, perhaps twice, with one device's shards and the shared tensors."""

    def map_shards(
        self,
        function: Callable[..., Tensor],
        mesh: Mesh,
        tensors: Sequence[Tensor],
        specs: Sequence[Spec],
        result_spec: Spec,
    ) -> Tensor:
        """As `jax.shard_map`, for a whole function. Equal functions may share one trace."""

    def exchange(self, x: Tensor, mesh: Mesh, collective: Exchange) -> Tensor:
        """A collective, inside a function that is being run."""

    def is_in_native_region(self) -> bool:
        """Whether the framework itself is tracing code for one device, as in `jax.shard_map`."""

    def vary_alike(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In such a region, marks each tensor as differing along all axes that any of them does."""


class Processes(Protocol):
    """The job's processes, and a key-value store that they share."""

    around_gather: Callable[[str], AbstractContextManager[object]]
    """Entered with a label for a gather that all must join. Set once they have joined."""

    def start(self, job: Job) -> None:
        """Does nothing in a single plain process, or if they have been started."""

    def are_unjoined(self, device: Device) -> bool:
        """Whether the device's runtime spans processes that `start` has not joined."""

    def stop(self) -> None:
        """Called at exit, once every process is ending."""

    def count(self) -> int: ...

    def index(self) -> int: ...

    def owner_of(self, device: Device) -> int: ...

    def put(self, key: str, text: str) -> None: ...

    def get(self, key: str, seconds: float) -> str | None:
        """None if the key is not there by then. The store keeps each such wait until it is."""

    def delete(self, key: str) -> None: ...

    def fault(self) -> str | None:
        """What is wrong, if a process has died."""


class Devices(Protocol):
    def use_virtual_devices(self, count: int) -> bool:
        """Splits the CPU into `count` devices. False if the runtime has started with others."""

    def list_devices(self, device_type: str | None) -> list[str]:
        """Names such as "gpu:0". With no type: the accelerators, or else the CPUs."""

    def resolve(self, device: Device) -> Hashable | None:
        """The one form in which meshes hold this device. None if there is no such device."""

    def name_of(self, device: Device) -> str:
        """The name of a resolved device."""

    def describe(self, device: Device) -> tuple[str, int | None]:
        """The kind of chip, and the bytes that the runtime may use on it, if it says."""

    def memory_in_use(self, device: Device) -> tuple[int, int] | None:
        """The bytes that tensors take of one of this process's accelerators: now, and at most."""

    def gpu_memory_share(self) -> float:
        """How much of a GPU's memory the runtime takes for tensors."""

    def slice_of(self, device: Device) -> int | None:
        """Devices of one slice share a fast network. None if the runtime does not say."""

    def arrange(self, ici: Shape, dcn: Shape, slices: list[list[Device]]) -> np.ndarray:
        """Lays out the slices' devices so that later axes have the closer neighbours."""

    def compile_only_gpus(self, chip: Chip, per_node: int, nodes: int) -> list[Device]: ...

    def compile_only_tpus(self, topology: Topology, slices: int) -> list[Device]: ...


class Arrays(Protocol):
    def native_mesh(self, mesh: Mesh) -> object: ...

    def native_layout(self, placement: Placement) -> object: ...

    def is_tensor(self, x: Tensor) -> bool:
        """Whether `x` is a dense tensor of this backend, traced or not."""

    def is_traced(self, x: Tensor) -> bool: ...

    def read(self, x: Tensor) -> Tensor:
        """A tensor or one of the backend's own variables, as a dense tensor."""

    def placement_of(self, x: Tensor) -> Placement | None:
        """Where a tensor or a variable's storage really lies. None if it is on no mesh."""

    def host_array(self, value: Tensor, dtype: str | None) -> np.ndarray:
        """`value` in host memory, with the dtype that Keras would give it."""

    def to_host(self, x: Tensor) -> np.ndarray:
        """A tensor whole, with no copy kept. If others hold shards, every process must ask."""

    def unpadded_on_host(self, variable: keras.Variable) -> np.ndarray:
        """The value of a variable that is stored padded."""

    def samples(self, variable: keras.Variable, mesh: Mesh) -> dict[int, np.ndarray]:
        """The first few elements of each of this process's shards, by the device's index."""

    def place(self, value: Tensor, placement: Placement) -> Tensor:
        """Puts an array or an untraced tensor on a mesh. A device receives only its shard.

        If it has to be padded, the result is only good for `store`. So it is with `create`.
        """

    def constrain(self, x: Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
        """Lays out a tensor, traced or not, and lets gradients through. Sizes need not divide."""

    def create(self, make: Callable[[], Tensor], placement: Placement) -> Tensor:
        """The tensor that `make()` returns, with no device ever holding more than its shard."""

    def described(self, shape: Shape, dtype: np.dtype, like: Tensor) -> object:
        """A tensor with no values, in the layout of `like`."""

    def stand_in(self, variable: keras.Variable, placement: Placement) -> Tensor:
        """What a variable stores in a dry run."""

    def store(self, variable: keras.Variable, value: Tensor) -> None:
        """Makes a placed tensor the storage of a Keras variable."""


class Traits(NamedTuple):
    """Where frameworks, or Keras's code for them, behave differently."""

    reads_tf_data: bool
    """Whether the trainer gets its batches from a `tf.data.Dataset`."""
    makes_slots_in_step: bool
    """Whether an optimizer is built during the first step, and not before it."""
    traces_each_shape: bool
    argmax_takes_nan: bool
    argmax_signs_zero_on: tuple[str, ...]
    """The platforms on which Keras's argmax ranks -0 below 0."""
    has_orbax_shards: bool
    """Whether Orbax knows the processes, and reads and writes shard by shard."""
    knows_peak: bool
    """Whether a compiler says how much memory a step needs."""
    branches_per_device: bool
    """Whether the devices of a manual region may take different branches."""
    has_sparse_gradients: bool
    """Whether a lookup gives its table a sparse gradient, which optimizers treat differently."""
    has_uneven_shards: bool
    """Inside a step."""
    ops_with_halos: tuple[str, ...]
    """Those for which a device fetches only the elements that it needs from the others."""


class Backend(NamedTuple):
    devices: Devices
    arrays: Arrays
    manual: Manual
    processes: Processes
    trainer: Trainer
    autodiff: Autodiff
    traits: Traits
    patches: Sequence[Patch]
    """Its rows of the patch table. A backend needs the parts up to here; the rest is optional."""
    tracer: Tracer = NoAnalysis()
    origins: Origins = NoAnalysis()
    kernels: Kernels | None = None
    """With none, Keras's own attention must be safe on any device."""
