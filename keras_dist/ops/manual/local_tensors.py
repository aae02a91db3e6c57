"""Local tensors, and the regions that they belong to."""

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
        """In a Functional model, a symbolic input on which ops without inputs can hang."""
        self.unknown_size: Any = None
        """While shapes are inferred, the size for which the region uses `stand_in_size`."""

    @property
    def stand_in_size(self) -> int:
        """It can be split twice over every axis, and is unlikely to be a real size."""
        return 23 * len(self.mesh.devices) ** 2


_latest: contextvars.ContextVar[Callable[[], Region | None]] = contextvars.ContextVar(
    "region", default=lambda: None
)


def open_region(mesh: Mesh) -> Region:
    """Several inputs share a region."""
    region = current_region()
    if region is None or region.is_closed or region.mesh != mesh:
        region = Region(mesh)
        _latest.set(weakref.ref(region))
    return region


def current_region() -> Region | None:
    region = _latest.get()()
    return region if region and region.distribution is keras.distribution.distribution() else None


def region_with_tensors_left() -> Region | None:
    """After one output has left a region, others may still be at work."""
    region = current_region()
    if region is None or not region.is_closed:
        return region
    del region
    gc.collect()
    region = current_region()
    return region if region and (region.members or region.anchor is not None) else None


class LocalTensor(keras.KerasTensor):
    """One device's part of a tensor. Keras takes it for symbolic, and so hands its ops to us."""

    __array_ufunc__ = None
    __jax_array__ = None  # So that `array * local` comes to `__rmul__`.

    def __init__(self, shard: Shard, region: Region) -> None:
        super().__init__(shard.shape, keras.backend.standardize_dtype(shard.dtype), name="local")
        self.shard = shard
        self.as_symbolic: Callable[[Region], Any] | None = None
        """Repeats, in a Functional model's region, what made this from weights and constants."""
        mark(self, region)
        region.members[id(self)] = self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"This tensor of shape {self.shape} is local to a manual region: each device has its "
            f"own, and only keras.ops, layers and keras_dist.collectives take it. {LEAK_REMEDY}"
        )

    __array__ = __tf_tensor__ = __int__ = __float__ = numpy = _refuse

    def __repr__(self) -> str:
        return f"<local tensor of a manual region: shape={self.shape}, dtype={self.dtype}>"


def mark(tensor: Tensor, region: Region) -> Tensor:
    tensor.__dict__[_MARK] = region
    return tensor


def region_of(x: Tensor) -> Region | None:
    """Of a local tensor, or of a Functional model's symbolic one."""
    return vars(x).get(_MARK) if isinstance(x, keras.KerasTensor) else None


@dataclass
class OnShard:
    """An op or layer is running on the backend's own tensors, which are one device's."""

    mesh: Mesh
    varying: frozenset[str] = frozenset()
    """The axes along which its inputs can differ."""
    tensors: dict[int, Any] = field(default_factory=dict)
    """For each local tensor in reach, by its id."""
    only_shapes: bool = False


def on_shard() -> OnShard | None:
    return current_trace().shard


def is_local() -> bool:
    """Whether tensors are one device's shards here: in our manual region, or the framework's."""
    return bool(on_shard()) or backend().manual.is_in_native_region()
