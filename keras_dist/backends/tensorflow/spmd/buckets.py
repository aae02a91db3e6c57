"""Choosing the small partial sums, such as gradients, that share one all-reduce."""

from collections import defaultdict
from collections.abc import Hashable

from keras_dist.backends.tensorflow.spmd.ir import TERMS, Block, Value
from keras_dist.backends.tensorflow.spmd.planner import Plan
from keras_dist.core.spec import used_axes

_SMALL_BYTES, _BUCKET_BYTES = 2**20, 2**25


class Buckets:
    def __init__(self, block: Block, plan: Plan) -> None:
        self._mesh = plan.mesh
        self._to_be_reduced = {
            value
            for op in block.ops
            if op.type != TERMS
            for index, (value, wanted) in enumerate(zip(op.inputs, op.wanted, strict=True))
            if value.partial and value.spec == wanted and index not in plan.passed_terms[op]
        }
        self._waiting: dict[Hashable, dict[Value, None]] = defaultdict(dict)

    def note_written(self, value: Value) -> None:
        is_wanted = value in self._to_be_reduced and value.info.is_static
        if is_wanted and 0 < self._bytes(value) <= _SMALL_BYTES:
            self._waiting[_kind(value)][value] = None

    def take_with(self, value: Value) -> list[Value]:
        """Pops `value`, if it is small, and the written values that can share its all-reduce."""
        waiting = self._waiting[_kind(value)]
        bucket, size = [], 0
        for each in dict.fromkeys([value, *waiting]) if value in waiting else ():
            if (size := size + self._bytes(each)) > _BUCKET_BYTES:
                break
            bucket.append(each)
            del waiting[each]
        return bucket

    def _bytes(self, value: Value) -> int:
        return value.nbytes // self._mesh.count(used_axes(value.spec))


def _kind(value: Value) -> Hashable:
    return value.partial, value.reducer, value.info.dtype
