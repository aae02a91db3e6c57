"""Calls `ops.experts` on a layer's variables, in the layouts that its distribution chose."""

import math
from collections.abc import Sequence

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.spec import replicated, used_axes
from keras_dist.core.types import Tensor
from keras_dist.model.policy import active_policy, stored_spec
from keras_dist.ops.experts.formulas import Formula
from keras_dist.ops.experts.shards import Split, mix, mix_in_place
from keras_dist.ops.kernel_trials import trusts_on
from keras_dist.ops.manual.local_tensors import is_local
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.tensor_layout import placement_of


def mix_variables(
    formula: Formula, x: Tensor, routing: Tensor, top_k: int, variables: Sequence[keras.Variable]
) -> Tensor:
    weights = [ops.cast(backend().arrays.read(v.value), x.dtype) for v in variables]
    if (policy := active_policy()) is None or is_local() or compat.in_symbolic_scope():
        return mix(formula, x, routing, top_k, weights)
    if (loads := current_trace().side_results) is not None:  # `ExpertLoad` reads them.
        loads.append(ops.sum(ops.cast(routing > 0, "float32"), list(range(len(routing.shape) - 1))))
    if not (is_known := all(isinstance(size, int) for size in x.shape)):
        backend().origins.require_sizes(True)
    if not is_known or not math.prod(x.shape):
        return mix(formula, x, routing, top_k, weights)
    mesh = policy.abstract_mesh
    sizes = math.prod(x.shape), sum(math.prod(w.shape) for w in weights)
    stored = [mesh.fit(v.shape, stored_spec(v, policy) or replicated(v.ndim)) for v in variables]
    if current_trace().generation:
        held = map(placement_of, variables)
        stored = [mesh.fit(v.shape, x.spec) for v, x in zip(variables, held, strict=True) if x]
        pairs, inner = math.prod(x.shape[:-1]) * top_k, mesh.count(used_axes(stored[0][1:]))
        parts = mesh.count(stored[0][0])
        # That many pairs' shards take no more memory than all-gathering the experts would.
        if inner > 1 and pairs * parts <= inner * routing.shape[-1]:
            return mix_in_place(formula, x, routing, top_k, weights, parts)
    axes = policy.expert_axes(routing.shape[-1], stored[0][0], *sizes)
    split = Split(policy.roles, axes, stored, trusts_on(mesh, policy.strict), not policy.plans)
    return mix(formula, x, routing, top_k, weights, split)
