"""Runs an op, a layer or a collective on the local tensors of a manual region."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import replicated
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.ops.manual.local_tensors import LocalTensor, OnShard, Region, on_shard, region_of
from keras_dist.runtime.trace import UnknownSizeError, tracing


def is_symbolic(x: Tensor) -> bool:
    return isinstance(x, keras.KerasTensor) and not isinstance(x, LocalTensor)


def as_tensor(x: Tensor) -> Tensor:
    return backend().arrays.read(x.value if isinstance(x, keras.Variable) else x)


def apply(
    operation: compat.Operation, symbolic: Function, concrete: Function, arguments: Nested
) -> Tensor:
    """Calls `symbolic` if a Functional model is being built, and else `concrete` on each device."""
    leaves = keras.tree.flatten(arguments)
    regions = [region for region in map(region_of, leaves) if region]
    if len({region.mesh for region in regions}) > 1:
        raise ValueError(f"{operation.name!r} got local tensors of regions on different meshes.")
    if any(map(is_symbolic, leaves)):
        return _record(symbolic, arguments, regions)
    if state := on_shard():
        args, kwargs = _replaced(arguments, state.tensors)
        return concrete(*args, **kwargs)
    outputs = _execute(operation, concrete, arguments, regions)
    if all(x.as_symbolic for x in leaves if isinstance(x, LocalTensor)):
        again = functools.cache(lambda region: _record(symbolic, arguments, [region]))
        for index, x in enumerate(keras.tree.flatten(outputs)):
            if isinstance(x, LocalTensor):
                x.as_symbolic = lambda region, i=index: keras.tree.flatten(again(region))[i]
    return outputs


def _replaced(structure: Nested, by_id: dict[int, Tensor]) -> Tensor:
    leaves = [by_id.get(id(x), x) for x in keras.tree.flatten(structure)]
    return keras.tree.pack_sequence_as(structure, leaves)


def _record(symbolic: Function, arguments: Nested, regions: list[Region]) -> Tensor:
    """Adds a node to the Functional model that is being built."""
    region = next((region for region in regions if region.anchor is not None), None)
    made = [x for x in keras.tree.flatten(arguments) if isinstance(x, LocalTensor)]
    if region is None or not all(x.as_symbolic for x in made):
        raise ValueError(
            "A local tensor that holds values met a symbolic one from outside its region. Pass "
            "the symbolic tensor through keras_dist.enable_manual_sharding too."
        )
    args, kwargs = _replaced(arguments, {id(x): x.as_symbolic(region) for x in made})  # type: ignore[misc]
    with tracing(shard=OnShard(region.mesh, only_shapes=True)):
        outputs = symbolic(*args, **kwargs)
    for x in filter(is_symbolic, keras.tree.flatten(outputs)):
        region.mark(x)
    return outputs


def _execute(
    operation: compat.Operation, concrete: Function, arguments: Nested, regions: list[Region]
) -> Tensor:
    region, leaves = regions[0], keras.tree.flatten(arguments)
    is_layer = isinstance(operation, keras.layers.Layer)
    if is_layer and not all(layer.built for layer in compat.all_layers(operation)):
        _build(concrete, arguments, region)
    own = [x for x in leaves if isinstance(x, LocalTensor)]
    varying = frozenset().union(*(x.shard.varying for x in own))
    masks = {id(x): mask for x in own if (mask := compat.get_keras_mask(x)) is not None}
    own += masks.values()
    bodies = {} if is_layer else _bodies(operation)
    if bodies or any(map(inspect.isroutine, leaves)):  # A loop's body may use any local tensor.
        own += [x for each in regions for x in each.members.values()]
    own = list({id(x): x for x in own}.values())
    given = [x for x in leaves if backend().arrays.is_tensor(x) or isinstance(x, keras.Variable)]
    variables = operation.variables if is_layer else []
    shared = [with_known_shape(as_tensor(x), region) for x in given]
    shared += [backend().arrays.read(compat.uncast_value(variable)) for variable in variables]
    call = _Call(concrete, arguments, variables)

    def on_device(shards: list[Tensor], copies: list[Tensor]) -> list[Tensor]:
        tensors = dict(zip(map(id, own + given), shards + copies, strict=False))
        for key, mask in masks.items():
            compat.set_keras_mask(tensors[key], tensors[id(mask)])
        # JAX would reuse its first trace of a loop's body, with the tensors of that trace in it.
        vars(operation).update({name: _anew(body) for name, body in bodies.items()})
        fresh = {id(body): _anew(body) for body in filter(inspect.isroutine, leaves)}
        with tracing(shard=OnShard(region.mesh, varying, tensors)):
            return call.run(tensors | fresh, copies[len(given) :])

    try:
        shards = backend().manual.run(on_device, region.mesh, [x.shard for x in own], shared)
    finally:
        vars(operation).update(bodies)
    return call.finish([LocalTensor(shard, region) for shard in shards], operation, region.mesh)


def _bodies(operation: compat.Operation) -> dict[str, Any]:
    """Returns the functions that a control-flow op holds, such as a loop's body."""
    held = vars(operation).items()
    return {name: x for name, x in held if name != "call" and inspect.isroutine(x)}


def _anew(function: Function) -> Function:
    return lambda *args: function(*args)


def _build(concrete: Function, arguments: Nested, region: Region) -> None:
    """Builds a layer by a shape-only call, since variables cannot be created on a shard."""
    own = [x for x in keras.tree.flatten(arguments) if isinstance(x, LocalTensor)]

    def call(*tensors: Tensor) -> None:
        args, kwargs = _replaced(arguments, dict(zip(map(id, own), tensors, strict=True)))
        concrete(*args, **kwargs)

    with tracing(shard=OnShard(region.mesh, only_shapes=True)):
        compat.compute_output_spec(call, *(keras.KerasTensor(x.shape, x.dtype) for x in own))


class _Call:
    """Flattens a call's outputs, masks, updates and losses to tensors, and applies them later."""

    def __init__(
        self, function: Function, arguments: Nested, variables: list[keras.Variable]
    ) -> None:
        self._function, self._arguments, self._variables = function, arguments, variables

    def run(self, tensors: dict[int, Tensor], values: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = _replaced(self._arguments, tensors)
        with compat.inner_stateless_scope(self._variables, values) as scope:
            self._outputs = _replaced(self._function(*args, **kwargs), tensors)
        self._results = list(filter(keras.ops.is_tensor, keras.tree.flatten(self._outputs)))
        self._masked = [x for x in self._results if compat.get_keras_mask(x) is not None]
        self._updated = list(scope.updated.values())
        effects = [*map(scope.get_current_value, self._updated), *scope.losses]
        return [*self._results, *map(compat.get_keras_mask, self._masked), *map(_agreed, effects)]

    def finish(self, flat: list[LocalTensor], operation: compat.Operation, mesh: Mesh) -> Tensor:
        remaining = iter(flat)
        by_id = {id(x): next(remaining) for x in self._results}
        for x in self._masked:
            compat.set_keras_mask(by_id[id(x)], next(remaining))
        effects = (
            backend().manual.leave(_first(x, mesh), mesh, replicated(x.ndim)) for x in remaining
        )
        for variable in self._updated:
            variable.assign(next(effects))
        for loss in effects:
            operation.add_loss(loss)
        return _replaced(self._outputs, by_id)


def _agreed(x: Tensor) -> Tensor:
    """Averages a float state update or loss over the devices, which must share one value."""
    state = on_shard()
    if state is None or not keras.backend.is_float_dtype(x.dtype):
        return x
    axes = tuple(name for name in state.mesh.axis_names if name in state.varying)
    return exchange_on_shard(x, Exchange("all_reduce", axes, "mean"))


def _first(x: LocalTensor, mesh: Mesh) -> Tensor:
    """Returns `x` as a replicated shard. Counters are equal, but the backend may not know it."""
    if not x.shard.varying:
        return x.shard
    collective = Exchange("all_reduce", tuple(sorted(x.shard.varying)), "min")
    manual = backend().manual
    return manual.run(
        lambda own, _: [manual.exchange(own[0], mesh, collective)], mesh, [x.shard], []
    )[0]


def exchange_on_shard(x: Tensor, collective: Exchange) -> Tensor:
    state: Any = on_shard()
    mesh, ops = state.mesh, keras.ops
    collective = collective.checked(mesh, () if x is None else tuple(x.shape))
    count = mesh.count(collective.axes)
    if state.only_shapes or count == 1:
        return _of_equal_shards(x, collective, count)
    (axes,) = mesh.without_unit_axes((collective.axes,))
    reduction = "sum" if collective.reduction == "mean" else collective.reduction
    real = dataclasses.replace(collective, axes=axes, reduction=reduction)
    result = backend().manual.exchange(x, mesh, real)
    return ops.divide(result, count) if collective.reduction == "mean" else result


def _of_equal_shards(x: Tensor, collective: Exchange, count: int) -> Tensor:
    """Emulates a collective: exact for a group of one device, and of the right shape for any."""
    ops = keras.ops
    if collective.kind == "axis_index":
        return ops.zeros((), "int32")
    if (dim := collective.split_dim) is not None:
        x = x[(slice(None),) * dim + (slice(ops.shape(x)[dim] // count),)]
    if collective.concat_dim is not None:
        x = ops.concatenate([x] * count, collective.concat_dim)
    if collective.kind == "permute" and not collective.pairs:
        return ops.zeros_like(x)
    return ops.divide(x, 1) if collective.reduction == "mean" else x


def with_known_shape(x: Tensor, region: Region) -> Tensor:
    unknown = [dim for dim, size in enumerate(x.shape) if not isinstance(size, int)]
    if not unknown:
        return x
    if not compat.in_symbolic_scope():
        raise UnknownSizeError(
            f"A manual region needs every size of its inputs, but is traced with the shape "
            f"{tuple(x.shape)}. Give the function's input signature a fixed batch size."
        )
    if region.unknown_size is None:
        region.unknown_size = keras.ops.shape(x)[unknown[0]]
    sizes = [size if isinstance(size, int) else region.stand_in_size for size in x.shape]
    return keras.ops.zeros(sizes, keras.backend.standardize_dtype(x.dtype))
