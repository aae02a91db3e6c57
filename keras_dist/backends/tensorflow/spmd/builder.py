"""Writing a `FunctionDef` node by node, which is many times faster than tracing it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList

from keras_dist.backends.tensorflow import devices
from keras_dist.backends.tensorflow.spmd import opdefs
from keras_dist.backends.tensorflow.spmd.ir import Attrs

TRUE = AttrValue(b=True)

_serial_numbers = itertools.count()
_NOT_IN_NAMES = re.compile(r"[^\w./]", re.ASCII)


class Ref(NamedTuple):
    """A tensor of the function being written."""

    name: str
    device: str
    dtype: int

    @property
    def node(self) -> str:
        return self.name.partition(":")[0]


Refs: TypeAlias = dict[int, Ref]
"""A value on each of this process's devices, by their indices in the mesh."""


def process_of(device: str) -> str:
    return device.rpartition("device:")[0] or devices.own_task()


class Builder:
    def __init__(self, library: list[Any]) -> None:
        """Starts a function. `library` collects it and those that it calls, callees first."""
        self.library = library
        self.function = function_pb2.FunctionDef()
        self.name = self.function.signature.name = f"keras_dist_{next(_serial_numbers)}"
        self.label = "op"
        """Part of each new node's name, so that errors and profiles show the layer."""
        self._constants: dict[Hashable, Ref] = {}
        self._task = devices.own_task()
        self._numbers = itertools.count()
        self.depth = 0
        """How many loops and conditionals enclose the function."""

    def is_own(self, device: str) -> bool:
        return not device or device.startswith(self._task)

    def on(self, device: str) -> Writer:
        return Writer(self, device)

    def param(self, dtype: int, device: str) -> Ref:
        args = self.function.signature.input_arg
        return Ref(args.add(name=f"arg{len(args)}", type=dtype).name, device, dtype)

    def node(
        self, op_type: str, inputs: list[Ref], attrs: Attrs, device: str, after: Iterable[str] = ()
    ) -> tuple[str, list[Ref]]:
        """Adds a node, and returns its name and results."""
        name = f"n{next(self._numbers)}/{_NOT_IN_NAMES.sub('_', self.label)}"
        sources = [ref.name for ref in inputs] + [f"^{other}" for other in after]
        self.function.node_def.add(name=name, op=op_type, input=sources, device=device, attr=attrs)
        outputs = opdefs.flat_args(opdefs.op_def(op_type).output_arg, attrs)
        return name, [Ref(f"{name}:{arg}:{index}", device, dtype) for arg, index, dtype in outputs]

    def constant(self, array: np.ndarray, device: str) -> Ref:
        key = (device, array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = tf.make_tensor_proto(array)
            attrs = {"value": AttrValue(tensor=tensor), "dtype": AttrValue(type=tensor.dtype)}
            self._constants[key] = self.node("Const", [], attrs, device)[1][0]
        return self._constants[key]

    def must_run(self, node: str) -> None:
        name = f"effect{len(self.function.control_ret)}"
        self.function.signature.is_stateful = True
        self.function.signature.control_output.append(name)
        self.function.control_ret[name] = node

    def finish(self, results: Iterable[Ref]) -> Any:
        """Completes the function, and returns the attribute that refers to it."""
        for index, ref in enumerate(results):
            self.function.signature.output_arg.add(name=f"result{index}", type=ref.dtype)
            self.function.ret[f"result{index}"] = ref.name
        self.library.append(self.function)
        return AttrValue(func=NameAttrList(name=self.name))

    def called_node(
        self,
        op_type: str,
        inputs: list[Ref],
        attrs: Attrs,
        device: str,
        after: Iterable[str],
        marks: Attrs,
    ) -> tuple[str, list[Ref]]:
        """Adds a node wrapped in its own function. Both that and its call get the attrs `marks`."""
        island = Builder(self.library)
        island.label = self.label
        for name, mark in marks.items():
            island.function.attr[name].CopyFrom(mark)
        params = [island.param(ref.dtype, "") for ref in inputs]
        node, results = island.node(op_type, params, attrs, "")
        kind = "PartitionedCall"
        if op_type.startswith("Collective"):
            kind = "StatefulPartitionedCall"
            island.must_run(node)
        call = opdefs.attr_values(kind, {"Tin": dtypes_of(inputs), "Tout": dtypes_of(results)})
        call |= {"f": island.finish(results), **marks}
        return self.node(kind, inputs, call, device, after)


def dtypes_of(refs: Iterable[Ref]) -> list[int]:
    return [ref.dtype for ref in refs]


class Writer(NamedTuple):
    """Writes small ops on one device, and infers their type attributes."""

    builder: Builder
    device: str

    def op(self, op_type: str, *args: Ref | list[Ref], **attrs: Any) -> Ref:
        return self.results(op_type, *args, **attrs)[0]

    def results(
        self, op_type: str, *args: Ref | list[Ref], after: Iterable[str] = (), **attrs: Any
    ) -> list[Ref]:
        inputs: list[Ref] = []
        for declared, arg in zip(opdefs.op_def(op_type).input_arg, args, strict=True):
            refs = arg if isinstance(arg, list) else [arg]
            inputs += refs
            if declared.type_attr:
                attrs[declared.type_attr] = refs[0].dtype
            if declared.number_attr:
                attrs[declared.number_attr] = len(refs)
        values = opdefs.complete_attrs(op_type, opdefs.attr_values(op_type, attrs))
        return self.builder.node(op_type, inputs, values, self.device, after)[1]

    def const(self, array: np.ndarray) -> Ref:
        return self.builder.constant(array, self.device)

    def like(self, ref: Ref, value: Any) -> Ref:
        """Returns a constant with the dtype of `ref`."""
        return self.const(np.asarray(value, tf.as_dtype(ref.dtype).as_numpy_dtype))

    def ints(self, value: Any) -> Ref:
        array = np.asarray(value, np.int64)
        fits = np.all(np.abs(array) <= np.iinfo(np.int32).max)
        return self.const(array.astype(np.int32) if fits else array)

    def reshape(self, ref: Ref, shape: Sequence[int]) -> Ref:
        return self.op("Reshape", ref, self.ints(shape))

    def concat(self, refs: list[Ref], dim: int) -> Ref:
        return refs[0] if len(refs) == 1 else self.op("ConcatV2", refs, self.ints(dim))

    def split(self, ref: Ref, count: int, dim: int = 0) -> list[Ref]:
        return self.results("Split", self.ints(dim), ref, num_split=count)

    def fetch(self, ref: Ref) -> Ref:
        """Returns `ref` on this device, copying it if it is on another."""
        return ref if ref.device == self.device else self.op("Identity", ref)
