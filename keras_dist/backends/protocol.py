"""What keras-dist needs from a backend."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_dist.core.collectives import Exchange
from keras_dist.cluster.job_settings import Job
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import OpenSpec, Spec


class Shard(NamedTuple):
    """A tensor of which each device has its own."""

    value: Any
    varying: frozenset[str]
    """The mesh axes along which it can differ."""
    shape: tuple[Any, ...]
    dtype: Any


class Manual(Protocol):
    """Work on single shards. No spec or exchange names an axis of size one."""

    def enter(self, x: Any, mesh: Mesh, spec: Spec) -> Shard: ...

    def leave(self, shard: Shard, mesh: Mesh, spec: Spec) -> Any: ...

    def run(
        self,
        function: Callable[[list[Any], list[Any]], list[Any]],
        mesh: Mesh,
        shards: Sequence[Shard],
        shared: Sequence[Any],
    ) -> list[Shard]:
        """Calls `function`, perhaps twice, with one device's shards and the shared tensors."""

    def exchange(self, x: Any, mesh: Mesh, how: Exchange) -> Any:
        """A collective, inside a function that is being run."""


class Processes(Protocol):
    """The job's processes, and a key-value store that they share."""

    def start(self, job: Job) -> None:
        """Does nothing in a single plain process, or if they have been started."""

    def are_unjoined(self, device: Any) -> bool:
        """Whether the device's runtime spans processes that `start` has not joined."""

    def stop(self) -> None:
        """Called at exit, once every process is ending."""

    def count(self) -> int: ...

    def index(self) -> int: ...

    def owner_of(self, device: Any) -> int: ...

    def put(self, key: str, text: str) -> None: ...

    def get(self, key: str, seconds: float) -> str | None:
        """None if the key is not there by then. The store keeps each such wait until it is."""

    def delete(self, key: str) -> None: ...

    def fault(self) -> str | None:
        """What is wrong, if a process has died."""


class Backend(Protocol):
    @property
    def processes(self) -> Processes: ...

    @property
    def manual(self) -> Manual: ...

    def use_virtual_devices(self, count: int) -> bool:
        """Splits the CPU into `count` devices. False if the runtime has started with others."""

    def list_devices(self, device_type: str | None) -> list[str]:
        """Names such as "gpu:0". With no type: the accelerators, or else the CPUs."""

    def resolve_device(self, device: Any) -> Hashable | None:
        """The one form in which meshes hold this device. None if there is no such device."""

    def device_name(self, device: Any) -> str:
        """Of a resolved device."""

    def describe_device(self, device: Any) -> tuple[str, int | None]:
        """The kind of chip, and the bytes that the runtime may use on it, if it says."""

    def gpu_memory_share(self) -> float:
        """How much of a GPU's memory the runtime takes for tensors."""

    def slice_of(self, device: Any) -> int | None:
        """Devices of one slice share a fast network. None if the runtime does not say."""

    def order_for_network(self, shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
        """Arranges one slice's devices so that later axes have the closer neighbours."""

    def native_mesh(self, mesh: Mesh) -> Any: ...

    def native_layout(self, placement: Placement) -> Any: ...

    def is_tensor(self, x: Any) -> bool:
        """Whether `x` is a dense tensor of this backend, traced or not."""

    def is_traced(self, x: Any) -> bool: ...

    def read(self, x: Any) -> Any:
        """A tensor or one of the backend's own variables, as a dense tensor."""

    def placement_of(self, x: Any) -> Placement | None:
        """Where a tensor or a variable's storage really lies. None if it is on no mesh."""

    def host_array(self, value: Any, dtype: str | None) -> np.ndarray:
        """`value` in host memory, with the dtype that Keras would give it."""

    def to_host(self, x: Any) -> np.ndarray:
        """A tensor whole, with no copy kept. If others hold shards, every process must ask."""

    def samples(self, variable: Any, mesh: Mesh) -> dict[int, np.ndarray]:
        """The first few elements of each of this process's shards, by the device's index."""

    def place(self, value: Any, placement: Placement) -> Any:
        """Puts an array or an untraced tensor on a mesh. A device receives only its shard."""

    def constrain(self, x: Any, mesh: Mesh, spec: OpenSpec) -> Any:
        """Lays out a tensor, traced or not, and lets gradients through. Sizes need not divide."""

    def create(self, make: Callable[[], Any], placement: Placement) -> Any:
        """The tensor that `make()` returns, with no device ever holding more than its shard."""

    def stand_in(self, variable: Any, placement: Placement) -> Any:
        """What a variable stores in a dry run."""

    def store(self, variable: Any, value: Any) -> None:
        """Makes a placed tensor the storage of a Keras variable."""

    def stored_value(self, variable: Any) -> Any:
        """A Keras variable's tensor, whatever autocast or stateless scope is open."""

    def train_flops(self, model: Any, batch: Any) -> float:
        """Of the products and convolutions in one train step, on all devices together."""

    def label_ops(self, layer_path: str) -> None:
        """Notes which layer is being traced, so that messages about its ops can name it."""
