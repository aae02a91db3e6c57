"""What TensorFlow needs to sum gradients over microbatches in a loop."""

import functools
import json
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.tensorflow import manual
from keras_dist.backends.tensorflow.spmd.ir import TERMS_ATTR
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, OpenSpec
from keras_dist.core.types import Function, Nested, Tensor


def unreduced(
    step: Function, roles: AxisRoles, axes: Axes, specs: Callable[[], Sequence[OpenSpec | None]]
) -> Function:
    def own(gradient: Nested, spec: OpenSpec | None) -> Nested:
        if not tf.is_tensor(gradient):
            return gradient
        return gradient[None] if spec is None else by_replica(gradient, roles.mesh, axes, spec)

    def run(*arguments: Nested) -> Nested:
        results = step(*arguments)
        return results._replace(gradients=list(map(own, results.gradients, specs())))

    return run


def by_replica(x: Tensor, mesh: Mesh, axes: Axes, spec: OpenSpec) -> Tensor:
    if not axes:
        return x[None]
    if tf.is_symbolic_tensor(x) and (parts := _from_operands(x, mesh, axes, spec)) is not None:
        return parts
    parts = tf.pad(tf.expand_dims(x, 0), [(0, mesh.count(axes) - 1), *[(0, 0)] * x.shape.rank])
    if tf.is_symbolic_tensor(parts):  # Our partitioner then leaves each replica its own term.
        note = tf.compat.v1.AttrValue(s=json.dumps((axes, *spec)).encode())
        parts.op._set_attr(TERMS_ATTR, note)
    return parts


def _from_operands(x: Tensor, mesh: Mesh, axes: Axes, spec: OpenSpec) -> Tensor | None:
    """Repeats a linear op on its operands' terms, where the partitioner would finish the sum."""
    kind, operands = x.op.type, list(x.op.inputs)
    of = functools.partial(by_replica, mesh=mesh, axes=axes, spec=spec)
    alike = [y for y in operands if y.shape == x.shape and y.dtype.is_floating]
    if not x.shape.is_fully_defined() or not x.shape.rank:
        return None
    if kind in ("Identity", "IdentityN", "EnsureShape"):
        source = operands[x.value_index]
        return of(source) if source.shape == x.shape else None
    if kind == "Cast" and alike:
        return tf.cast(of(alike[0]), x.dtype)
    if kind in ("AddN", "AddV2") and len(alike) == len(operands):
        return tf.add_n(list(map(of, alike)))
    if kind == "Mul" and len(alike) == 1 and (factors := [y for y in operands if y.shape == ()]):
        return of(alike[0]) * factors[0]
    return manual.by_replica(x, mesh, axes)


def parts_of(gradient: Tensor) -> Nested:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if not gradient.values.shape.is_fully_defined():
        return tf.convert_to_tensor(gradient)
    return gradient.values, tf.reshape(gradient.indices, gradient.values.shape[:1])


def sparse_gradient(values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    return tf.IndexedSlices(values, rows, tf.constant(list(shape)))


def watch_variables() -> Callable[[Sequence[keras.Variable]], bool]:
    if tf.executing_eagerly():
        return lambda _: False
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())

    def were_used(variables: Sequence[keras.Variable]) -> bool:
        handles = {id(compat.stored_value(variable).handle) for variable in variables}
        inner = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
        return any(id(x) in inner for op in graph.get_operations()[start:] for x in op.inputs)

    return were_used
