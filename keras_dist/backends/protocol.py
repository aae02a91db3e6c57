"""What keras-dist needs from a backend. A module can implement any of these protocols."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from keras_dist.backends.analysis import NoAnalysis, Origins, Tracer
from keras_dist.backends.kernels import Kernels
from keras_dist.core.chips import Chip
from keras_dist.core.collectives import Exchange
from keras_dist.core.job import Job
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, Spec
from keras_dist.core.tpus import Topology
from keras_dist.core.types import Device, Function, Shape, Size, Tensor

if TYPE_CHECKING:  # The launcher imports this, and must not start a backend.
    import keras

    from keras_dist.backends.pipelines import Pipelines
    from keras_dist.backends.step_protocol import Autodiff, Trainer
    from keras_dist.compat.patch import Patch


class Shard(NamedTuple):
    """A tensor in a manual region, where each device has its own value."""

    value: Any
    varying: frozenset[str]
    """The mesh axes along which the value can differ."""
    shape: tuple[Size, ...]
    dtype: Any


class Manual(Protocol):
    """Per-device code with explicit collectives. No argument names a mesh axis of size one."""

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
        """Runs `function` per device, like `jax.shard_map`. Equal functions may share a trace."""

    def exchange(self, x: Tensor, mesh: Mesh, collective: Exchange) -> Tensor:
        """Runs a collective, inside a function given to `run` or `map_shards`."""

    def is_in_native_region(self) -> bool:
        """Whether the framework itself is tracing code for one device, as in `jax.shard_map`."""

    def vary_alike(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In a native region, marks all tensors as varying along the union of their axes."""


class Processes(Protocol):
    """The job's processes, and a key-value store that they share."""

    around_gather: Callable[[str], AbstractContextManager[object]]
    """Makes a labelled scope for an all-gather across processes. Set once they have joined."""

    def start(self, job: Job) -> None:
        """Joins the job's processes, unless there is only one or they have already joined."""

    def are_unjoined(self, device: Device) -> bool:
        """Whether the device's runtime spans processes that `start` has not joined."""

    def stop(self) -> None:
        """Disconnects at exit, once every process is ending."""

    def count(self) -> int: ...

    def index(self) -> int: ...

    def owner_of(self, device: Device) -> int: ...

    def put(self, key: str, text: str) -> None: ...

    def get(self, key: str, seconds: float) -> str | None:
        """Returns the value, or None on timeout. The store keeps a wait until the key is set."""

    def delete(self, key: str) -> None: ...

    def fault(self) -> str | None:
        """Returns an error message if a process has died."""


class Devices(Protocol):
    def use_virtual_devices(self, count: int) -> bool:
        """Splits the CPU into `count` devices. Returns False if it is too late for that."""

    def list_devices(self, device_type: str | None) -> list[str]:
        """Returns names such as "gpu:0". By default of the accelerators, or else the CPUs."""

    def resolve(self, device: Device) -> Hashable | None:
        """Returns the canonical form in which meshes hold a device, or None if it is unknown."""

    def name_of(self, device: Device) -> str: ...

    def describe(self, device: Device) -> tuple[str, int | None]:
        """Returns the kind of chip, and the runtime's memory limit in bytes, if known."""

    def memory_in_use(self, device: Device) -> tuple[int, int] | None:
        """Returns the current and peak bytes in use on one of this process's accelerators."""

    def gpu_memory_share(self) -> float:
        """Returns the fraction of a GPU's memory that the runtime takes for tensors."""

    def slice_of(self, device: Device) -> int | None:
        """Returns the device's slice (a group that shares a fast network), if known."""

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

    def known_value(self, x: Tensor) -> Any:
        """Returns a number or a tensor's value, or None if that is known only when it runs."""

    def read(self, x: Tensor) -> Tensor:
        """Converts a tensor or a native variable to a dense tensor."""

    def placement_of(self, x: Tensor) -> Placement | None:
        """Returns the actual layout of a tensor or a variable's storage, if it is on a mesh."""

    def host_array(self, value: Tensor, dtype: str | None) -> np.ndarray:
        """Returns `value` as a NumPy array, with the dtype that Keras would give it."""

    def to_host(self, x: Tensor) -> np.ndarray:
        """Copies a whole tensor to the host, uncached. If it spans processes, all must call."""

    def unpadded_on_host(self, variable: keras.Variable) -> np.ndarray:
        """Returns a padded variable's value without its padding."""

    def samples(self, variable: keras.Variable, mesh: Mesh) -> dict[int, np.ndarray]:
        """Returns the first few elements of each local shard, by device index."""

    def place(self, value: Tensor, placement: Placement) -> Tensor:
        """Puts an array or an untraced tensor on a mesh. A device receives only its shard.

        A result that needed padding can only be passed to `store`, here and in `create`.
        """

    def constrain(self, x: Tensor, mesh: Mesh, spec: OpenSpec) -> Tensor:
        """Lays out a tensor, traced or not, and lets gradients through. Sizes need not divide."""

    def create(self, make: Callable[[], Tensor], placement: Placement) -> Tensor:
        """Returns `make()`, computed so that no device holds more than its shard."""

    def compute(self, function: Function, x: Tensor, placement: Placement) -> Tensor:
        """Returns `function(x)` from one partitioned program. `x` may be a variable's value."""

    def map_on_host(self, function: Function, x: Tensor) -> list[Tensor]:
        """Maps each local shard in NumPy to a list of arrays, the shards of tensors like `x`."""

    def copy_into(
        self, target: keras.Variable, convert: Function, sources: Sequence[keras.Variable]
    ) -> None:
        """Assigns `convert` of the sources' values, whatever their meshes, without the host."""

    def is_on_host(self, stored: Tensor) -> bool:
        """Whether a variable's storage is offloaded."""

    def to_host_memory(self, stored: Tensor) -> Tensor:
        """Offloads what a variable is about to store, if `Traits.can_offload`."""

    def described(self, shape: Shape, dtype: np.dtype, like: Tensor) -> object:
        """Returns a tensor with no values, in the layout of `like`."""

    def stand_in(self, variable: keras.Variable, placement: Placement) -> Tensor:
        """Returns the placeholder that a variable stores in a dry run."""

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
    """Whether tensors inside a step may have shards of unequal size."""
    can_offload: bool
    tensor_class: str
    """The class of traced tensors, as a patch names it."""
    own_ops: tuple[tuple[str, ...], tuple[str, ...]]
    """The framework's own casts, and its functions that stop a gradient, as a patch names them."""
    ops_with_halos: tuple[str, ...]
    """Ops for which a device fetches only the elements that it needs from the others."""


class Backend(NamedTuple):
    devices: Devices
    arrays: Arrays
    manual: Manual
    processes: Processes
    trainer: Trainer
    autodiff: Autodiff
    traits: Traits
    patches: Sequence[Patch]
    """The backend's rows of the patch table. The fields below are optional."""
    tracer: Tracer = NoAnalysis()
    origins: Origins = NoAnalysis()
    kernels: Kernels | None = None
    """Fused kernels. Without them, Keras's own attention must be safe on any device."""
    pipelines: Pipelines | None = None
