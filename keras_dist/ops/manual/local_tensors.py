"""Manual regions and their local tensors, which each stand for one device's shard."""

from __future__ import annotations

import contextvars
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import keras

from keras_dist.backends import backend
from keras_dist.backends.protocol import Shard
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Tensor
from keras_dist.runtime.trace import current_trace

_MARK = "_keras_dist_region"
LEAK_REMEDY = "Pass it through keras_dist.disable_manual_sharding(y, spec, full_shape) first."


class Region:
    ever_opened = False

    def __init__(self, mesh: Mesh) -> None:
        Region.ever_opened = True
        self.mesh = mesh
        self.distribution = keras.distribution.distribution()
        self.is_closed = False
        self.members: weakref.WeakValueDictionary[int, LocalTensor] = weakref.WeakValueDictionary()
        self.anchor: Any = None
        """In a Functional model, a symbolic tensor to which ops without inputs attach."""
        self.unknown_size: Any = None
        """During shape inference, the dynamic size that `stand_in_size` replaces."""

    @property
    def stand_in_size(self) -> int:
        """A placeholder size that can be split twice over every axis and is unlikely to occur."""
        return 23 * len(self.mesh.devices) ** 2

    @staticmethod
    def open(mesh: Mesh) -> Region:
        """Returns the open region on `mesh`, which several inputs can share, or a new one."""
        region = Region.current()
        if region is None or region.is_closed or region.mesh != mesh:
            region = Region(mesh)
            _latest.set(weakref.ref(region))
        return region

    @staticmethod
    def current() -> Region | None:
        region, distribution = _latest.get()(), keras.distribution.distribution()
        return region if region and region.distribution is distribution else None

    @staticmethod
    def in_use() -> Region | None:
        """Returns the current region if it is open, or closed with some tensors still alive."""
        region = Region.current()
        if region is None or not region.is_closed:
            return region
        del region
        gc.collect()
        region = Region.current()
        return region if region and (region.members or region.anchor is not None) else None

    def mark(self, tensor: Tensor) -> Tensor:
        tensor.__dict__[_MARK] = self
        return tensor


_latest: contextvars.ContextVar[Callable[[], Region | None]] = contextvars.ContextVar(
    "region", default=lambda: None
)


class LocalTensor(keras.KerasTensor):
    """One device's shard of a tensor. Keras treats it as symbolic, so we can intercept its ops."""

    __array_ufunc__ = None
    __jax_array__ = None  # So that `array * local` comes to `__rmul__`.

    def __init__(self, shard: Shard, region: Region) -> None:
        super().__init__(shard.shape, keras.backend.standardize_dtype(shard.dtype), name="local")
        self.shard = shard
        self.as_symbolic: Callable[[Region], Any] | None = None
        """Rebuilds this tensor in a Functional model, if only weights and constants made it."""
        region.mark(self)
        region.members[id(self)] = self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"This tensor of shape {self.shape} is local to a manual region: each device has its "
            f"own, and only keras.ops, layers and keras_dist.collectives take it. {LEAK_REMEDY}"
        )

    __array__ = __tf_tensor__ = __int__ = __float__ = numpy = _refuse

    def __repr__(self) -> str:
        return f"<local tensor of a manual region: shape={self.shape}, dtype={self.dtype}>"


def region_of(x: Tensor) -> Region | None:
    """Returns the manual region of a local or symbolic tensor, or None if it is in none."""
    return vars(x).get(_MARK) if isinstance(x, keras.KerasTensor) else None


@dataclass
class OnShard:
    """The context of an op or layer that is running on one device's backend tensors."""

    mesh: Mesh
    varying: frozenset[str] = frozenset()
    """The mesh axes along which the inputs can differ between devices."""
    tensors: dict[int, Any] = field(default_factory=dict)
    """The backend tensor for each local tensor in scope, by the local tensor's id."""
    only_shapes: bool = False


def on_shard() -> OnShard | None:
    return current_trace().shard


def is_local() -> bool:
    """Whether the running code sees per-device shards, in our manual region or a `shard_map`."""
    return bool(on_shard()) or backend().manual.is_in_native_region()
