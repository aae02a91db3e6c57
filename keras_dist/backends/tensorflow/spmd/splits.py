"""Choosing how to shard one op, given its rule and the layouts of its inputs."""

from collections.abc import Container, Iterator

from keras_dist.backends.tensorflow.spmd.ir import Op, Value
from keras_dist.backends.tensorflow.spmd.padding import tolerates_padding
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Dims, Factor, Split, axes_of, partial_axes, spec_under
from keras_dist.core.resharding import share_received
from keras_dist.core.spec import Axes, Spec, used_axes
from keras_dist.runtime.trace import current_trace


class Splitter:
    def __init__(self, mesh: Mesh, batch_axes: Axes, padded: Container[int]) -> None:
        self._mesh, self._batch_axes, self._padded = mesh, batch_axes, padded
        self._generates = current_trace().generation is not None

    def choose(self, op: Op, rule: LoweredRule) -> Split:
        """Gives each sharded input priority in turn, and returns the cheapest resulting split."""
        inputs = zip(rule.inputs, op.inputs, strict=True)
        sharded = [(dims, value) for dims, value in inputs if any(value.spec)]
        sharded.sort(key=lambda pair: (pair[1].from_variables, -pair[1].nbytes))
        if not sharded:
            return {}
        options: list[Split] = []
        for leader in {(dims, value.spec): (dims, value) for dims, value in sharded}.values():
            split: Split = {}
            for dims, value in (leader, *sharded):
                split = self.extend(op, rule, split, dims, value.spec)
            options += (split, *self._with_moved_axes(op, rule, split, *sharded[0]))
        if len(options) == 1:
            return options[0]
        return min(options, key=lambda option: self._cost(op, rule, option))

    def extend(
        self, op: Op, rule: LoweredRule, split: Split, dims: Dims, spec: Spec, taken: Axes = ()
    ) -> Split:
        """Returns `split` with as much of `spec` added as is compatible with it."""
        for factor, axes in zip(dims, spec, strict=True):
            present = split.get(factor, ())
            if factor is None or axes[: len(present)] != present:
                continue
            for name in axes[len(present) :]:
                longer = None if name in taken else self._append(op, rule, split, factor, name)
                if longer is None:
                    break
                split = longer
        return split

    def _append(
        self, op: Op, rule: LoweredRule, split: Split, factor: Factor, name: str
    ) -> Split | None:
        axes = (*split.get(factor, ()), name)
        size = rule.sizes[factor]
        may_pad = size in self._padded and tolerates_padding(op, rule, factor)
        if name in axes_of(split) or (size % self._mesh.count(axes) and not may_pad):
            return None
        return {**split, factor: axes}

    def _with_moved_axes(
        self, op: Op, rule: LoweredRule, split: Split, dims: Dims, value: Value
    ) -> Iterator[Split]:
        """Yields a split that moves axes to other dimensions, if that avoids all-gathering them."""
        if value.from_variables or rule.window:
            return
        kept = [f for f in dims if f is not None and all(f in out for out in rule.outputs if out)]
        moved = split
        for name in used_axes(value.spec):
            attempts = (self._append(op, rule, moved, factor, name) for factor in kept)
            moved = next((attempt for attempt in attempts if attempt), moved)
        if moved != split:
            yield moved

    def _cost(self, op: Op, rule: LoweredRule, split: Split) -> tuple[int, float]:
        """Returns the number of batch axes displaced, then the bytes that a device receives."""
        displaced, moved = 0, 0.0
        for dims, value in zip(rule.inputs, op.inputs, strict=True):
            wanted = spec_under(split, dims)
            lacking = share_received(self._mesh, value.spec, wanted)
            moved += self._shard_bytes(value, wanted) * lacking
            if not value.from_variables:
                displaced += sum(
                    name in self._batch_axes and factor is not None and name not in axes
                    for factor, now, axes in zip(dims, value.spec, wanted, strict=True)
                    for name in now
                )
        for dims, value in zip(rule.outputs, op.outputs, strict=True):
            terms = self._mesh.count(partial_axes(split, dims))
            moved += 2 * (1 - 1 / terms) * self._shard_bytes(value, spec_under(split, dims))
        # A few new tokens go to the weights. With no backward pass, nothing needs them back.
        meets_weight = self._generates and any(x.from_variables and any(x.spec) for x in op.inputs)
        return 0 if meets_weight else displaced, moved

    def _shard_bytes(self, value: Value, spec: Spec) -> float:
        return value.nbytes / self._mesh.count(used_axes(spec))
