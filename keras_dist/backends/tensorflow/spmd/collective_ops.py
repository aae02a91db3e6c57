"""Writing collectives as ops of TensorFlow's collective runtime, which uses NCCL on GPUs.

Each device runs its collectives one after the other, in the order in which they were written. That
is the same order on every device, as NCCL requires.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_dist.backends.tensorflow.spmd import groups, opdefs
from keras_dist.backends.tensorflow.spmd.builder import TRUE, Builder, Ref, Refs, Writer
from keras_dist.backends.tensorflow.spmd.transport import Transfer, Waits, groups_of
from keras_dist.core.mesh import Mesh

_MERGES = {"AddN": "Add", "Mul": "Mul", "Maximum": "Max", "Minimum": "Min"}
_MERGES |= {"LogicalOr": "Max", "LogicalAnd": "Min"}
_REDUCTIONS = {"AddN": "Sum", "Mul": "Prod", "Maximum": "Max", "Minimum": "Min"}
_REDUCTIONS |= {"LogicalOr": "Any", "LogicalAnd": "All"}
_SENDABLE = (tf.float32, tf.float64, tf.float16, tf.int64)
_SAME_BITS = {tf.bfloat16: tf.float16, tf.uint64: tf.int64, tf.complex64: tf.int64}
_LARGEST_ALL_TO_ALL = 11
"""The largest group without NCCL. Keys join two ranks' digits, so (1, 10) and (11, 0) collide."""


class _Seat(NamedTuple):
    """A device's place in one collective."""

    device: int
    members: Sequence[int]
    instance: int


class Collectives:
    def __init__(self, builder: Builder, mesh: Mesh, devices: Sequence[str]) -> None:
        self._builder, self._mesh, self._devices = builder, mesh, devices
        self._spans_processes = not all(map(builder.is_own, devices))
        self._uses_nccl = groups.can_use_nccl(devices)
        self.latest: dict[int, Sequence[str]] = {}
        """For each device, what its next collective waits for."""
        self.has_written = False

    def __call__(self, transfer: Transfer, refs: Refs, after: Waits) -> Refs:
        self.has_written = True
        results: Refs = {}
        exchange, instance = transfer.exchange, groups.next_instance(self._spans_processes)
        for members in groups_of(self._mesh, exchange.axes, list(refs)):
            if exchange.kind == "permute":
                results |= self._permute(transfer, refs, members, instance)
                continue
            for device in filter(refs.__contains__, members):
                self.latest[device] = [*self.latest.get(device, ()), *after.get(device, ())]
                seat = _Seat(device, members, instance)
                results[device] = self._on_device(transfer, refs[device], seat)
        return {device: results[device] for device in refs}

    def _on_device(self, transfer: Transfer, x: Ref, seat: _Seat) -> Ref:
        exchange, count = transfer.exchange, len(seat.members)
        on, (run, ranks) = self._builder.on(self._devices[seat.device]), self._joined(seat)
        shape: Any = transfer.shape
        can_merge = exchange.concat_dim is None and not tf.as_dtype(x.dtype).is_complex
        merge = {"merge_op": _MERGES[transfer.reducer], "final_op": "Id"}
        if can_merge and exchange.split_dim is None:
            return _in_numbers(on, x, lambda x: run("CollectiveReduceV2", x, **merge))
        if (dim := exchange.split_dim) is None:
            stack = self._gathered(on, on.reshape(x, (1, *shape)), seat)
        else:
            shape = (*shape[:dim], shape[dim] // count, *shape[dim + 1 :])
            x = _to_front(on, x, math.prod(shape[:dim]), count)
            if can_merge and self._uses_nccl:
                x = _reordered(on, x, np.argsort(ranks))
                total = _in_numbers(on, x, lambda x: run("CollectiveReduceScatterV2", x, **merge))
                return on.reshape(total, shape)
            stack = self._all_to_all(on, x, seat)
        if (dim := exchange.concat_dim) is None:  # CPUs have no reduce-scatter.
            stack = on.reshape(stack, (count, *shape))
            return on.op(_REDUCTIONS[transfer.reducer], stack, on.ints(0))
        joined = _to_front(on, stack, count, math.prod(shape[:dim]))
        return on.reshape(joined, (*shape[:dim], count * shape[dim], *shape[dim + 1 :]))

    def _joined(self, seat: _Seat) -> tuple[Callable[..., Ref], Sequence[int]]:
        """Returns a function that writes a collective for the seat's group, and their ranks."""
        group = groups.group_of(tuple(self._devices[device] for device in seat.members))
        keys = len(seat.members), group.key, seat.instance
        return functools.partial(self._node, seat.device, keys), group.ranks

    def _gathered(self, on: Writer, x: Ref, seat: _Seat) -> Ref:
        run, ranks = self._joined(seat)
        return _reordered(on, _as_bits(on, x, lambda x: run("CollectiveGatherV2", x)), ranks)

    def _all_to_all(self, on: Writer, x: Ref, seat: _Seat) -> Ref:
        """Writes an all-to-all over the first dimension, in stages if the group is too large."""
        count, done = len(seat.members), 1
        while done < count:
            left = count // done
            sizes = (n for n in range(_LARGEST_ALL_TO_ALL, 1, -1) if left % n == 0)
            size = left if self._uses_nccl else next(sizes, left)
            grid = np.reshape(seat.members, (done, size, -1))
            outer, own, inner = np.argwhere(grid == seat.device)[0]
            stage = seat._replace(members=grid[outer, :, inner].tolist())
            x = _to_front(on, x, done, size)
            if size > _LARGEST_ALL_TO_ALL and not self._uses_nccl:
                every = self._gathered(on, on.reshape(x, (1, size, -1)), stage)
                x = on.op("GatherV2", every, on.ints(own), on.ints(1))
            else:
                run, ranks = self._joined(stage)
                x = _reordered(on, x, np.argsort(ranks))
                x = _as_bits(on, x, functools.partial(run, "CollectiveAllToAllV2"))
                x = _reordered(on, x, ranks)
            x, done = _to_front(on, x, size, done), done * size
        return x

    def _permute(self, transfer: Transfer, refs: Refs, members: list[int], instance: int) -> Refs:
        """Writes a collective permute. Across processes, a send is a two-member broadcast."""
        writers = {device: self._builder.on(self._devices[device]) for device in members}
        results: Refs = {}
        # Even ranks send first, so that the sends of a ring do not wait for each other in turn.
        for pair in sorted(transfer.exchange.pairs, key=lambda pair: (pair[0] % 2, pair)):
            source, to = (members[index] for index in pair)
            keys = 2, groups.key_of((self._devices[source], self._devices[to])), instance
            if source in refs and to in refs:
                results[to] = writers[to].fetch(refs[source])
            elif source in refs:
                bits = _to_bits(writers[source], refs[source])
                self._node(source, keys, "CollectiveBcastSendV2", bits)
            elif to in refs:
                on, dtype = writers[to], tf.as_dtype(refs[to].dtype)
                shape = [*transfer.shape, 2] if dtype == tf.complex128 else transfer.shape
                sizes = on.const(np.array(shape, np.int64))
                attrs = {"T": _carrier(dtype), "Tshape": tf.int64}
                bits = self._node(to, keys, "CollectiveBcastRecvV2", sizes, **attrs)
                results[to] = _from_bits(on, bits, dtype)
        idle = (device for device in members if device in refs and device not in results)
        return results | {device: writers[device].op("ZerosLike", refs[device]) for device in idle}

    def _node(self, device: int, keys: Sequence[int], op_type: str, x: Ref, **settings: Any) -> Ref:
        """Writes a collective op in the device's order. For a receiver, `x` is the shape."""
        builder, place = self._builder, self._devices[device]
        numbers = list(map(builder.on(place).ints, keys))
        inputs = [*numbers, x] if "Recv" in op_type else [x, *numbers]
        settings.setdefault("T", x.dtype)
        settings["communication_hint"] = "nccl" if self._uses_nccl else "ring"
        if "Bcast" not in op_type:
            settings["Nordering_token"] = 0
        attrs = opdefs.complete_attrs(op_type, opdefs.attr_values(op_type, settings))
        waits = self.latest.get(device, ())
        # Collectives find each other by their loops' names too, which differ between processes.
        # A function that is called has a frame of its own.
        if builder.depth and self._spans_processes:
            marks = {"_noinline": TRUE}
            name, results = builder.called_node(op_type, inputs, attrs, place, waits, marks)
        else:
            name, results = builder.node(op_type, inputs, attrs, place, waits)
        builder.must_run(name)  # Its peers wait for it, whether or not anything here needs it.
        self.latest[device] = [name]
        return results[0]


def _to_front(on: Writer, x: Ref, first: int, second: int) -> Ref:
    """Reshapes `x` to (first, second, -1), and swaps the first two dimensions."""
    if 1 in (first, second):
        return on.reshape(x, (second, first, -1))
    return on.op("Transpose", on.reshape(x, (first, second, -1)), on.ints([1, 0, 2]))


def _reordered(on: Writer, stack: Ref, order: Any) -> Ref:
    if list(order) == sorted(order):
        return stack
    return on.op("GatherV2", stack, on.ints(order), on.ints(0))


def _in_numbers(on: Writer, x: Ref, run: Callable[[Ref], Ref]) -> Ref:
    dtype = tf.as_dtype(x.dtype)
    if dtype in (*_SENDABLE, tf.bfloat16):
        return run(x)
    wide = tf.float32 if dtype.is_floating else tf.int64  # GPUs keep int32 on the host.
    return on.op("Cast", run(on.op("Cast", x, DstT=wide)), DstT=dtype)


def _as_bits(on: Writer, x: Ref, run: Callable[[Ref], Ref]) -> Ref:
    return _from_bits(on, run(_to_bits(on, x)), tf.as_dtype(x.dtype))


def _carrier(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which `dtype` is sent, since the runtime supports only a few."""
    if dtype in _SENDABLE or dtype == tf.complex128:
        return dtype.real_dtype
    return _SAME_BITS.get(dtype, tf.float32 if dtype.is_floating else tf.int64)


def _to_bits(on: Writer, x: Ref) -> Ref:
    return _converted(on, x, _carrier(tf.as_dtype(x.dtype)), tf.as_dtype(x.dtype))


def _from_bits(on: Writer, x: Ref, dtype: tf.DType) -> Ref:
    return _converted(on, x, dtype, dtype)


def _converted(on: Writer, x: Ref, to: tf.DType, original: tf.DType) -> Ref:
    if original in _SENDABLE:
        return x
    if original in _SAME_BITS or original == tf.complex128:
        return on.op("Bitcast", x, type=to)
    return on.op("Cast", x, DstT=to)
