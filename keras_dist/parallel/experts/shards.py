"""Bringing tokens to their experts' devices: they are all-gathered, and results reduce-scattered.

That is exact whatever the routing, and needs no capacity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.collectives import Exchange
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, pad, replicated, used_axes
from keras_dist.core.types import Function, Tensor, unchanged
from keras_dist.model.policy import Policy, active_policy
from keras_dist.model.records import variable_record
from keras_dist.parallel.attention.shards import SCOPE
from keras_dist.parallel.experts import load
from keras_dist.parallel.experts.formulas import Formula
from keras_dist.parallel.experts.grouped import Grouped
from keras_dist.parallel.kernel_trials import trusts_under
from keras_dist.parallel.manual.local_tensors import on_shard
from keras_dist.sharding.tensor_layout import constrain


def mix(
    formula: Formula, x: Tensor, routing: Tensor, top_k: int, variables: Sequence[keras.Variable]
) -> Tensor:
    """The sum of the experts' results for `x`, weighted by `routing`.

    `x` is (..., width). `routing` is (..., experts), and positive in at most `top_k` places.
    """
    policy, kernels = active_policy(), backend().kernels
    weights = [ops.cast(backend().arrays.read(v.value), x.dtype) for v in variables]
    is_local = on_shard() or bool(kernels and kernels.in_manual_region())
    is_plain = policy is None or is_local or compat.in_symbolic_scope()
    is_known = all(isinstance(size, int) for size in x.shape)
    if not is_plain:
        load.note(routing)
        if not is_known:
            backend().origins.require_sizes(True)
    if policy is not None and not is_plain and is_known and math.prod(x.shape):
        with keras.name_scope(SCOPE), backend().tracer.labelled(SCOPE):
            return _on_mesh(policy, formula, x, routing, top_k, variables, weights)
    grouped = Grouped(formula, _flat(x), *_chosen(routing, top_k), routing.shape[-1], 1)
    # In a user's manual region, a loop cannot run longer on one device than on another.
    total = grouped.by_tiles(weights, None if is_local else unchanged)
    return ops.reshape(ops.cast(total, x.dtype), ops.shape(x))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def _chosen(routing: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    gates, choices = ops.top_k(_flat(routing), top_k)
    return ops.cast(choices, "int32"), gates


def _on_mesh(
    policy: Policy,
    formula: Formula,
    x: Tensor,
    routing: Tensor,
    top_k: int,
    variables: Sequence[keras.Variable],
    weights: Sequence[Tensor],
) -> Tensor:
    mesh, roles, shape = policy.abstract_mesh, policy.roles, tuple(x.shape)
    experts, stored = routing.shape[-1], [_stored_spec(policy, v) for v in variables]
    sizes = math.prod(shape), sum(math.prod(v.shape) for v in variables)
    (split,) = mesh.without_unit_axes((policy.expert_axes(experts, stored[0][0], *sizes),))
    # Devices that have the same experts and the same tokens share those tokens out.
    spare = tuple(name for name in roles.outside_batch if name not in split)
    sides = (shape[0], math.prod(shape[1:-1])) if len(shape) > 1 else (1, 1)
    by_side = (roles.tokens + spare, ()) if sides[1] == 1 else (roles.batch, roles.sequence + spare)
    spec = mesh.without_unit_axes((*by_side, ()))
    extra = [(0, -size % mesh.count(axes)) for size, axes in zip(sides, by_side, strict=True)]
    grids = [ops.reshape(each, (*sides, -1)) for each in (x, routing)]
    is_padded = any(count for _, count in extra)
    grids = [ops.pad(each, [*extra, (0, 0)]) if is_padded else each for each in grids]
    # Weights come in as they are stored, so that their gradients leave by a reduce-scatter.
    specs = [
        own if own[0] == split else pad((split,), len(own))
        for own in map(mesh.without_unit_axes, stored)
    ]
    function = _OnShards(
        formula,
        top_k,
        mesh,
        split,
        tuple(name for name in split if name in roles.tokens),
        tuple(specs),
        backend().grouped_matmul(mesh, ops.dtype(x), trusts_under(policy)),
    )
    operands = [*grids, ops.arange(experts, dtype="int32"), *weights]
    result = backend().manual.map_shards(
        function, mesh, operands, [spec, spec, (split,), *specs], spec
    )
    result = ops.reshape(result[: sides[0], : sides[1]] if is_padded else result, shape)
    own = roles.activation_spec(shape)
    return constrain(result, mesh, own) if spare and not policy.plans else result


def _stored_spec(policy: Policy, variable: keras.Variable) -> Spec:
    record = variable_record(variable)
    is_known = record is not None and record.policy is policy and not policy.plans
    decision = record.decision if record and is_known else None
    spec = decision.spec if decision else replicated(len(variable.shape))
    return policy.abstract_mesh.fit(variable.shape, spec)


@dataclass(frozen=True)
class _OnShards:
    formula: Formula
    top_k: int
    mesh: Mesh
    split: Axes
    """They split the experts."""
    travel: Axes
    """Those of them along which the tokens differ too."""
    specs: tuple[Spec, ...]
    kernel: Function | None

    def __call__(self, *shards: Tensor) -> Tensor:
        if not any(used_axes(spec[1:]) for spec in self.specs):
            total = self._run(*shards)
        else:  # Or else every layer's gathered experts would be held until the backward pass.
            (total,) = backend().autodiff.checkpoint(lambda *own: [self._run(*own)], shards)
        others = tuple(name for name in self.split if name not in self.travel)
        return ops.reshape(self._exchange(total, "all_reduce", others), shards[0].shape)

    def _run(self, x: Tensor, routing: Tensor, numbers: Tensor, *shards: Tensor) -> Tensor:
        rows, choices, gates = (
            self._exchange(each, "all_gather", self.travel, concat_dim=0)
            for each in (_flat(x), *_chosen(routing, self.top_k))
        )
        weights = list(shards)
        for index, spec in enumerate(self.specs):
            for dim, axes in enumerate(spec[1:], 1):
                weights[index] = self._exchange(weights[index], "all_gather", axes, concat_dim=dim)
        count = self.mesh.count(self.split)
        grouped = Grouped(self.formula, rows, choices - numbers[0], gates, numbers.shape[0], count)
        if self.kernel:
            total = grouped.by_kernel(weights, self.kernel)
        else:
            total = grouped.by_tiles(weights, self._agree)
        return self._exchange(ops.cast(total, x.dtype), "reduce_scatter", self.travel, split_dim=0)

    def _agree(self, rounds: Tensor) -> Tensor:
        if backend().traits.branches_per_device:
            return rounds
        axes = tuple(name for name, size in self.mesh.sizes.items() if size > 1)
        return self._exchange(rounds, "all_reduce", axes, "max")

    def _exchange(self, x: Tensor, kind: str, axes: Axes, how: str = "sum", **dims: int) -> Tensor:
        collective = Exchange(kind, axes, how, dims.get("split_dim"), dims.get("concat_dim"))
        return backend().manual.exchange(x, self.mesh, collective) if axes else x
