"""Inferring the shapes and constant values of an op's results from those of its inputs.

Rules need real sizes and axes, but traced graphs compute many of them with ops.
"""

import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from keras_dist.backends.tensorflow.spmd import ir, opdefs
from keras_dist.backends.tensorflow.spmd.ir import OPAQUE, UNKNOWN, VARIANT, Attrs, Info

MAX_CONST_SIZE = 64

_SHAPE_QUERIES = {"Shape": tuple, "ShapeN": tuple, "VariableShape": tuple, "Size": math.prod}
_MAX_REMEMBERED = 50_000


def constant(value: Any, dtype: int) -> Info:
    array = np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype)
    return Info(dtype, array.shape, array)


def is_foldable(info: Info) -> bool:
    small = info.is_static and math.prod(info.shape or ()) <= MAX_CONST_SIZE  # type: ignore[arg-type]
    return small and info.dtype not in OPAQUE and not tf.as_dtype(info.dtype).is_quantized


def _question(_: object, op_type: str, attrs: Attrs, inputs: Sequence[Info], xla: bool) -> Hashable:
    return op_type, opdefs.frozen(attrs), tuple(info.key for info in inputs), xla


class Inference:
    """Infers results with TensorFlow's own shape functions and kernels, and caches them."""

    def __init__(self) -> None:
        self._scratch: tf.Graph | None = None
        self._stand_ins: dict[Hashable, Any] = {}

    @cachetools.cached(cachetools.LRUCache(_MAX_REMEMBERED), _question, threading.Lock())
    def results(
        self, op_type: str, attrs: Attrs, inputs: Sequence[Info], *, xla: bool
    ) -> list[Info]:
        definition = opdefs.op_def(op_type)
        dtypes = [dtype for _, _, dtype in opdefs.flat_args(definition.output_arg, attrs)]
        if op_type in ("ReadVariableOp", "VariableShape"):
            inputs = [inputs[0].content or UNKNOWN]
        if op_type == "ReadVariableOp" and dtypes[0] != VARIANT:
            return [Info(dtypes[0], inputs[0].shape)]
        if op_type == "Rank" and inputs[0].shape is not None:
            return [constant(len(inputs[0].shape), dtypes[0])]
        if op_type in _SHAPE_QUERIES and all(info.is_static for info in inputs):
            answer: Any = _SHAPE_QUERIES[op_type]
            return [constant(answer(info.shape), dtypes[0]) for info in inputs]

        shapes = self._shapes(op_type, attrs, inputs) or [None] * len(dtypes)
        results = [
            Info(dtype, shape, content=UNKNOWN if dtype == VARIANT else None)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        # XLA draws other random numbers than the kernels that would fold them.
        pure = not definition.is_stateful and not (xla and op_type.startswith("Stateless"))
        small = all(is_foldable(r) or (not r.is_static and r.dtype not in OPAQUE) for r in results)
        if pure and small and inputs and results and all(i.const is not None for i in inputs):
            return _evaluate(op_type, attrs, inputs, dtypes) or results
        return results

    def _shapes(self, op_type: str, attrs: Attrs, inputs: Sequence[Info]) -> list[Any] | None:
        if opdefs.takes_functions(op_type):
            return None
        self._scratch = self._scratch or tf.Graph()
        with self._scratch.as_default():
            try:
                stand_ins = [self._stand_in(info) for info in inputs]
                op = self._scratch.create_op(op_type, stand_ins, attrs=dict(attrs))
            except (ValueError, TypeError):
                return None  # If the op is ever reached, its kernel reports the mistake.
        return [ir.shape_tuple(output.shape) for output in op.outputs]

    def _stand_in(self, info: Info) -> Any:
        key = info.key
        if key not in self._stand_ins:
            self._stand_ins[key] = (
                tf.raw_ops.Placeholder(dtype=info.dtype, shape=info.shape)
                if info.const is None
                else tf.constant(info.const)
            )
        return self._stand_ins[key]


def _evaluate(
    op_type: str, attrs: Attrs, inputs: Sequence[Info], dtypes: list[int]
) -> list[Info] | None:
    if opdefs.takes_functions(op_type):
        return None
    settings = tuple(x for name, value in attrs.items() for x in (name, _python_value(value)))
    with context.eager_mode(), tf.device("/device:CPU:0"):
        try:
            tensors = [tf.constant(info.const) for info in inputs]
            ctx = context.context()
            outputs = execute.quick_execute(op_type, len(dtypes), tensors, settings, ctx)
        except (tf.errors.OpError, TypeError, ValueError):
            return None
    results = [constant(out.numpy(), dtype) for out, dtype in zip(outputs, dtypes, strict=True)]
    return [info if is_foldable(info) else info.without_const() for info in results]


def _python_value(attr: Any) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        fields = attr.list.ListFields()
        return list(fields[0][1]) if fields else []
    return ir.shape_tuple(attr.shape) if kind == "shape" else getattr(attr, kind)
