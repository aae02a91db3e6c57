"""The entry and exit of a manual region, as operations that a Functional model can save."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.scopes import is_dry_run
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Spec, pad, parse_spec, to_public, used_axes
from keras_dist.core.types import Function, Json, LayoutLike, Nested, Shape, Size, Tensor
from keras_dist.model.records import variable_record
from keras_dist.ops.manual.local_ops import as_tensor, is_symbolic, with_known_shape
from keras_dist.ops.manual.local_tensors import LocalTensor, Region, on_shard, region_of
from keras_dist.runtime.activation import patches
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh

serializable = keras.saving.register_keras_serializable("keras_dist")


def _fitted(spec: Spec, mesh: Mesh, shape: Sequence[Size]) -> Spec:
    mesh.check_axes(used_axes(spec), f"The spec {to_public(spec)}")
    if len(spec) > len(shape):
        raise ValueError(
            f"The spec {to_public(spec)} has {len(spec)} entries, but the tensor has shape "
            f"{tuple(shape)}. Give one entry per dimension."
        )
    return mesh.without_unit_axes(pad(spec, len(shape)))


def _local_shape(shape: Sequence[Size], spec: Spec, mesh: Mesh) -> Shape:
    counts = list(map(mesh.count, _fitted(spec, mesh, shape)))
    for dim, (size, count) in enumerate(zip(shape, counts, strict=True)):
        if size and size % count:
            batch = (
                f" If this is a short last batch, make the number of rows a multiple of {count}: "
                "drop the remainder, as dataset.batch(n, drop_remainder=True) does, or pad it."
            )
            raise ValueError(
                f"The spec {to_public(spec)} cuts dimension {dim} of a tensor of shape "
                f"{tuple(shape)} into {count} shards, which does not divide {size}. A manual "
                f"region needs equal shards.{'' if dim else batch}"
            )
    return tuple(size and size // count for size, count in zip(shape, counts, strict=True))


def mesh_for(saved: dict[str, Json] | None, own: Mesh | None) -> Mesh:
    """Returns `own`, or else the current distribution's mesh, or else a mesh like `saved`."""
    current = getattr(keras.distribution.distribution(), "device_mesh", None)
    if own is not None:
        return own
    if current is not None and (not saved or set(saved["names"]) <= set(current.axis_names)):
        return as_mesh(current).abstract_mesh
    if saved is None:
        raise ValueError("A manual region needs a mesh. Set a distribution, or pass mesh=.")
    devices = backend().devices.list_devices(None)[: math.prod(saved["shape"])]
    return DeviceMesh(saved["shape"], saved["names"], devices).abstract_mesh


def enter(x: Tensor, spec: Spec, mesh: Mesh) -> LocalTensor:
    if on_shard() or region_of(x):
        raise ValueError("This tensor is already inside a manual region, and regions do not nest.")
    patches.ensure()
    region, source = Region.open(mesh), x
    if isinstance(x, keras.Variable) or keras.ops.is_tensor(x):
        x = with_known_shape(as_tensor(x), region)
    else:
        x = backend().arrays.host_array(x, None)
    _local_shape(x.shape, spec, mesh)
    fitted = _fitted(spec, mesh, x.shape)
    if backend().arrays.is_tensor(x):
        x = backend().arrays.constrain(x, mesh, fitted)
    elif not is_dry_run():
        x = backend().arrays.place(x, Placement(mesh, fitted))
    local = LocalTensor(backend().manual.enter(x, mesh, fitted), region)
    if not backend().arrays.is_traced(x) and not compat.open_scope_owners():
        local.as_symbolic = functools.cache(lambda into: EnterHeld(spec, held=source)(into.anchor))
    return local


@serializable
class Enter(compat.Operation):
    is_end_of_region = True

    def __init__(
        self, spec: LayoutLike, mesh: dict[str, Json] | None = None, name: str | None = None
    ):
        super().__init__(name=name)
        patches.ensure()
        self.spec, self.saved_mesh = parse_spec(spec), mesh
        self.given_mesh: Mesh | None = None

    def call(self, x: Tensor) -> Tensor:
        return enter(x, self.spec, mesh_for(self.saved_mesh, self.given_mesh))

    def compute_output_spec(self, x: Tensor) -> Tensor:
        mesh = mesh_for(self.saved_mesh, self.given_mesh)
        if region_of(x):
            return enter(x, self.spec, mesh)
        self.saved_mesh = {"shape": list(mesh.shape), "names": list(mesh.axis_names)}
        region = Region.open(mesh)
        region.anchor = keras.KerasTensor(_local_shape(x.shape, self.spec, mesh), x.dtype)
        return region.mark(region.anchor)

    def get_config(self) -> dict[str, Json]:
        return {"name": self.name, "spec": self.spec, "mesh": self.saved_mesh}


@serializable
class EnterHeld(keras.layers.Layer):
    """Brings a variable or a constant into a region of a Functional model."""

    is_end_of_region = True

    def __init__(self, spec: LayoutLike, held: Any, **kwargs: object):
        super().__init__(autocast=False, **kwargs)
        self.spec, self.supports_masking = parse_spec(spec), True
        if isinstance(held, dict) and "layer" in held:
            held = compat.own_variables(held["layer"])[held["index"]]
        elif isinstance(held, dict):
            held = self.add_weight(initializer="zeros", **held)
        is_variable = isinstance(held, keras.Variable)
        self.held = held if is_variable else keras.ops.convert_to_numpy(held)
        self.built = True

    def call_in_region(self, stock_call: Function, anchor: Tensor) -> Tensor:
        region: Any = region_of(anchor)
        if is_symbolic(anchor):
            return region.mark(stock_call(anchor))
        return enter(self.held, self.spec, region.mesh)

    def call(self, anchor: Tensor) -> Tensor:
        return self.call_in_region(self.compute_output_spec, anchor)

    def compute_output_spec(self, anchor: Tensor) -> Tensor:
        region: Any = region_of(anchor)
        shape = _local_shape(self.held.shape, self.spec, region.mesh)
        held = self.held if self.weights else backend().arrays.host_array(self.held, None)
        return keras.KerasTensor(shape, held.dtype)

    def compute_mask(self, inputs: Nested, previous_mask: Any) -> None:
        return None

    def get_config(self) -> dict[str, Json]:
        held = self.held
        if isinstance(held, keras.Variable):
            record = variable_record(held)
            owner = record and record.layer and record.layer()
            owned = [] if owner in (None, self) else list(map(id, compat.own_variables(owner)))
            if id(held) in owned:
                held = {"layer": owner, "index": owned.index(id(held))}
            else:
                held = {key: getattr(held, key) for key in ("shape", "dtype", "trainable", "name")}
        serialized = keras.saving.serialize_keras_object(held)
        return {"name": self.name, "spec": self.spec, "held": serialized}

    @classmethod
    def from_config(cls, config: dict[str, Json]) -> Self:
        return cls(**{**config, "held": keras.saving.deserialize_keras_object(config["held"])})


def _static_size(size: Any) -> int | None:
    """Returns a size as an int, or None if it is left open or known only at run time."""
    if isinstance(size, str | float | bool):
        raise TypeError(f"The sizes in full_shape must be integers or None, but one is {size!r}.")
    try:
        return None if size is None or operator.index(size) == -1 else operator.index(size)
    except Exception:  # noqa: BLE001
        return None  # Each backend raises its own error for a traced size.


@serializable
class Leave(compat.Operation):
    is_end_of_region = True

    def __init__(self, spec: LayoutLike, full_shape: Any, name: str | None = None):
        super().__init__(name=name)
        if not hasattr(full_shape, "__iter__"):
            raise TypeError(f"full_shape must be a tuple of sizes, but is {full_shape!r}.")
        self.spec = parse_spec(spec)
        self.full_shape = tuple(_static_size(full_shape[i]) for i in range(len(full_shape)))

    def symbolic_call(self, y: Tensor) -> Tensor:
        return self.call(y) if isinstance(y, LocalTensor) else super().symbolic_call(y)

    def _checked(self, y: Tensor) -> tuple[Region, Spec, Shape]:
        region = region_of(y)
        if region is None or on_shard():
            raise ValueError(
                "disable_manual_sharding needs a local tensor: one that derives from "
                "enable_manual_sharding in the same function or model."
            )
        region.is_closed = True
        spec = _fitted(self.spec, region.mesh, y.shape)
        shape = tuple(n and n * region.mesh.count(a) for n, a in zip(y.shape, spec, strict=True))
        pairs = zip(shape, self.full_shape, strict=False)
        differs = any(a != b for a, b in pairs if None not in (a, b))
        if differs or len(shape) != len(self.full_shape):
            raise ValueError(
                f"full_shape is {self.full_shape}, but local tensors of shape {y.shape} under the "
                f"spec {to_public(self.spec)} on the mesh {region.mesh} make up {shape}."
            )
        return region, spec, shape

    def compute_output_spec(self, y: Tensor) -> Tensor:
        sizes = zip(self._checked(y)[2], self.full_shape, strict=True)
        return keras.KerasTensor([given if own is None else own for own, given in sizes], y.dtype)

    def call(self, y: Tensor) -> Tensor:
        region, spec, shape = self._checked(y)
        if differing := sorted(y.shard.varying - set(used_axes(spec))):
            raise ValueError(
                f"The spec {to_public(self.spec)} declares this output replicated over "
                f"{differing}, but it can differ along them. Name those axes in the spec, or "
                "first use collectives.all_reduce or all_gather over them."
            )
        if region.unknown_size is None:
            return backend().manual.leave(y.shard, region.mesh, spec)
        multiples = (divmod(size, region.stand_in_size) for size in shape)
        sizes = [
            size if rest or not times else times * region.unknown_size
            for size, (times, rest) in zip(shape, multiples, strict=True)
        ]
        return keras.ops.zeros(sizes, y.dtype)

    def get_config(self) -> dict[str, Json]:
        return {"name": self.name, "spec": self.spec, "full_shape": self.full_shape}
