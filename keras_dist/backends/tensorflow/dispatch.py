"""Routing ops and functions on our DTensors to our partitioner instead of DTensor's.

DTensor's own crashes or is silently wrong on ordinary ops. Taking over where eager ops and
function calls enter the runtime covers `fit`, eager calls and users' own `tf.function`s alike.
A call that involves none of our tensors goes on untouched.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python.eager import context, core, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from keras_dist.backends.scopes import active_roles
from keras_dist.backends.tensorflow import execution, tensors, variables
from keras_dist.backends.tensorflow.spmd import opdefs
from keras_dist.backends.tensorflow.spmd.containers import ACCESSES
from keras_dist.backends.tensorflow.spmd.ir import RESOURCE
from keras_dist.backends.tensorflow.spmd.rules.rule import RULES
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime import signals

_PARTITIONED = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot"}
_PARTITIONED |= {"EnsureShape", "Shape", "ShapeN", "Size", "Rank", "Relayout", "RelayoutLike"}


def _any_ours(values: Sequence[Tensor]) -> bool:
    for value in values:
        if isinstance(value, resource_variable_ops.BaseResourceVariable):
            value = value.handle
        if type(value) is ops.EagerTensor:
            if tensors.shards_of(value) is not None:
                return True
        elif type(value) in (list, tuple) and _any_ours(value):
            return True
    return False


def _is_foreign(value: Tensor) -> bool:
    """Whether it is another mesh's DTensor or a leaked symbolic tensor, both left to TensorFlow."""
    if type(value) is not ops.EagerTensor:
        return True
    return tensors.shards_of(value) is None and "CUSTOM" in value.device


def fast_path(original: Function, *args: object) -> Any:
    if _any_ours(args):
        # The generated op then converts its arguments in Python, and calls `execute`.
        raise core._FallbackException
    if "Dataset" in str(args[1]) or "Iterator" in str(args[1]):
        # TensorFlow reads these ops' shapes through Python, and crashes on a Ctrl-C there.
        with signals.held():
            return original(*args)
    return original(*args)


def execute(
    original: Function,
    op_name: Any,
    num_outputs: int,
    inputs: Nested,
    attrs: Any,
    ctx: Any,
    name: Any = None,
) -> Any:
    op_type = op_name.decode() if isinstance(op_name, bytes) else op_name
    is_ours = inputs and _any_ours(inputs) and not any(map(_is_foreign, inputs))
    if not is_ours or opdefs.op_def(op_type) is None:
        return original(op_name, num_outputs, inputs, attrs, ctx, name)
    uses_variable = any(value._datatype_enum() == RESOURCE for value in inputs)
    has_rule = op_type in RULES or op_type in _PARTITIONED or op_type in ACCESSES
    needs_mesh = uses_variable or any(map(tensors.is_local, inputs))
    if has_rule or (needs_mesh and not opdefs.takes_functions(op_type)):
        settings = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
        return execution.run_op(op_type, inputs, settings)
    execution.report_eager_gathers(op_type, inputs)
    plain = [execution.to_plain(value) for value in inputs]
    return original(op_name, num_outputs, plain, attrs, ctx, name)


def call_flat(original: Function, self: Any, *args: object) -> Any:
    if not context.executing_eagerly() or not _any_ours(args):
        return original(self, *args)
    with record.stop_recording():
        return execution.run_function(self, args) or None


def call_traced(original: Function, self: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
    """Calls a trace with the current weights, which may have been resharded since it was made."""
    return original(self, tensor_inputs, variables.current_captures(self.graph, captured_inputs))


def uninterrupted(original: Function) -> Function:
    def wrapper(*args: object, **kwargs: object) -> Any:
        with signals.held() if active_roles() else contextlib.nullcontext():
            return original(*args, **kwargs)

    return wrapper


def numpy(original: Function, self: Any) -> Any:
    shards = tensors.shards_of(self)
    return original(self) if shards is None else execution.to_host(self, shards)


def device_scope(original: Function, self: Any, name: Any) -> Any:
    """Ignores a request for DTensor's device, as when a gradient op is placed beside its input."""
    if isinstance(name, str) and "CUSTOM" in name:
        runtime = dtensor_api._dtensor_device()
        if name == runtime.name and runtime._current_default_mesh is None:
            return contextlib.nullcontext()
    return original(self, name)
