"""Manual regions on TensorFlow.

A local tensor is an ordinary one of the shard's shape. The partitioner knows that its contents
differ between devices, and runs every op on it on each device as it stands. For gradients, each
device's copy of a value counts as its own.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_dist.backends.protocol import Shard
from keras_dist.backends.tensorflow import execution, tensors
from keras_dist.backends.tensorflow.spmd import manual_ops
from keras_dist.backends.tensorflow.spmd.ir import Info, shape_tuple
from keras_dist.core.collectives import Exchange, exchange_from
from keras_dist.core.mesh import Mesh, Placement
from keras_dist.core.spec import Axes, Spec, replicated, used_axes
from keras_dist.core.types import Function, Tensor
from keras_dist.runtime.activation import patches

_NOTE = "_keras_dist_varying"


@functools.cache
def _anchor(mesh: Mesh) -> Tensor:
    """Returns a scalar on the mesh. Capturing it sends any `tf.function` to our partitioner."""
    patches.ensure()
    with tf.init_scope():
        return tensors.from_host(np.zeros((), np.float32), Placement(mesh, ()))


def _marked(x: tf.Tensor, mesh: Mesh, *anchors: Any, **order: Any) -> Tensor:
    x = tf.convert_to_tensor(x)
    token = manual_ops.PREFIX + json.dumps({**order, "sizes": mesh.sizes})
    before = Info(x.dtype.as_datatype_enum, shape_tuple(x.shape), varying=_varying(x))
    after = manual_ops.result_info(token, before)
    if tf.executing_eagerly():
        settings = {"token": token, "Tin": [x.dtype], "Tout": [x.dtype]}
        return execution.run_op(manual_ops.CARRIER, [x], settings, mesh)[0]
    (result,) = tf.raw_ops.PyFuncStateless(input=[x, *anchors], token=token, Tout=[x.dtype])
    result.set_shape(after.shape)
    setattr(result.op, _NOTE, after.varying)
    return result


def _varying(x: tf.Tensor) -> frozenset[str]:
    if not tf.is_symbolic_tensor(x):
        shards = tensors.shards_of(x)
        return shards.operand.info.varying if shards else frozenset()
    pending = [x.op]
    while pending:
        op = pending[-1]
        sources = [] if op.type in ("Shape", "Size", "Rank") else [i.op for i in op.inputs]
        unknown = [source for source in sources if not hasattr(source, _NOTE)]
        if not hasattr(op, _NOTE) and unknown:
            pending += unknown
        elif not hasattr(pending.pop(), _NOTE):
            setattr(op, _NOTE, frozenset().union(*(getattr(source, _NOTE) for source in sources)))
    return getattr(x.op, _NOTE)


def _with_gradient(x: tf.Tensor, forward: Callable[[Any], Any], backward: Function) -> Tensor:
    if not (x.dtype.is_floating or x.dtype.is_complex):
        return forward(x)

    results = []

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> Tensor:
        results.append(forward(x))
        return results[0], lambda gradient: backward(tf.convert_to_tensor(gradient), x, results[0])

    result = apply(x)
    if tf.is_symbolic_tensor(result):  # The op that carries the gradient takes `x` too.
        setattr(result.op, _NOTE, _varying(results[0]))
    return result


def _unused_axes(mesh: Mesh, spec: Spec) -> tuple[str, ...]:
    return tuple(n for n, size in mesh.sizes.items() if size > 1 and n not in used_axes(spec))


def _shard(x: tf.Tensor) -> Shard:
    x = tf.convert_to_tensor(x)
    return Shard(x, _varying(x), tuple(x.shape), x.dtype)


def by_replica(x: tf.Tensor, mesh: Mesh, axes: Axes) -> Tensor | None:
    """If `x` leaves a region as a sum over `axes`, returns a stack of that sum's terms."""
    if (spec := _order_of(x).get("leave")) is None:
        return None
    total = x.op.inputs[0]
    while total.op.type in ("Identity", "IdentityN"):
        total = total.op.inputs[total.value_index]
    order = _order_of(total).get("exchange")
    summed = order and exchange_from(order)
    if not summed or summed != Exchange("all_reduce", summed.axes) or set(axes) - set(summed.axes):
        return None
    term = total.op.inputs[0]
    if others := tuple(name for name in summed.axes if name not in axes):
        term = _marked(term, mesh, exchange=dataclasses.asdict(Exchange("all_reduce", others)))
    return _marked(term[None], mesh, leave=(axes, *spec))


def _order_of(x: tf.Tensor) -> dict[str, Any]:
    token = x.op.get_attr("token").decode() if x.op.type == manual_ops.CARRIER else ""
    return manual_ops.order_in(token) if token.startswith(manual_ops.PREFIX) else {}


class TensorFlowManual:
    def is_in_native_region(self) -> bool:
        return False

    def vary_alike(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors)

    def enter(self, x: tf.Tensor, mesh: Mesh, spec: Spec) -> Shard:
        def backward(gradient: tf.Tensor, *_: object) -> Tensor:
            total = self.exchange(gradient, mesh, Exchange("all_reduce", _unused_axes(mesh, spec)))
            return self.leave(_shard(total), mesh, spec)

        def forward(x: tf.Tensor) -> Tensor:
            return _marked(x, mesh, _anchor(mesh), enter=spec)

        return _shard(_with_gradient(tf.convert_to_tensor(x), forward, backward))

    def leave(self, shard: Shard, mesh: Mesh, spec: Spec) -> Tensor:
        def backward(gradient: tf.Tensor, _: object, result: tf.Tensor) -> Tensor:
            copies = mesh.count(_unused_axes(mesh, spec))
            return _marked(tf.ensure_shape(gradient, result.shape), mesh, enter=spec) / copies

        return _with_gradient(shard.value, lambda x: _marked(x, mesh, leave=spec), backward)

    def run(
        self,
        function: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
        mesh: Mesh,
        shards: Sequence[Shard],
        shared: Sequence[Tensor],
    ) -> list[Shard]:
        copies = [
            self.enter(x, mesh, replicated(len(x.shape))).value if x.dtype.is_floating else x
            for x in shared
        ]
        return list(map(_shard, function([shard.value for shard in shards], copies)))

    def map_shards(
        self,
        function: Callable[..., Tensor],
        mesh: Mesh,
        tensors: Sequence[Tensor],
        specs: Sequence[Spec],
        result_spec: Spec,
    ) -> Tensor:
        def run(*given: Tensor) -> Tensor:
            pairs = zip(given, map(mesh.without_unit_axes, specs), strict=True)
            result = function(*(self.enter(x, mesh, spec).value for x, spec in pairs))
            return self.leave(_shard(result), mesh, mesh.without_unit_axes(result_spec))

        return (tf.function(run, autograph=False) if tf.executing_eagerly() else run)(*tensors)

    def exchange(self, x: tf.Tensor, mesh: Mesh, collective: Exchange) -> Tensor:
        def forward(x: tf.Tensor) -> Tensor:
            return _marked(x, mesh, exchange=dataclasses.asdict(collective))

        def backward(gradient: tf.Tensor, x: tf.Tensor, result: tf.Tensor) -> Tensor:
            if collective.reduction == "sum":
                return self.exchange(gradient, mesh, collective.transposed())
            # Devices that tie share the gradient, as the elements of one tensor do.
            wins = tf.cast(tf.equal(x, result), x.dtype)
            total = Exchange("all_reduce", collective.axes)
            return wins * self.exchange(gradient, mesh, total) / self.exchange(wins, mesh, total)

        if collective.kind == "axis_index":
            return forward(tf.constant(0))
        return _with_gradient(tf.convert_to_tensor(x), forward, backward)
