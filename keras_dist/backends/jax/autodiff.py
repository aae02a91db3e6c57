"""JAX's function transformations."""

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from keras_dist.backends.jax import op_rules
from keras_dist.backends.jax.draws import from_row as from_row
from keras_dist.backends.jax.flops import REPEATED, expecting, inner_jaxprs
from keras_dist.backends.jax.jaxprs import (
    BLOCK,
    SUPERSEDES,
    Fingerprints,
    with_arguments,
)
from keras_dist.backends.jax.origins import with_recipes
from keras_dist.backends.jax.replicas import by_replica as by_replica
from keras_dist.backends.jax.replicas import unreduced as unreduced
from keras_dist.backends.jax.traces import Traced
from keras_dist.backends.step_protocol import Keep
from keras_dist.core.flop_shares import scope_for
from keras_dist.core.types import Function, Nested, Tensor

_KEPT = "kept like a product"

_policies = jax.checkpoint_policies
POLICIES: dict[Keep, Function | None] = {
    "products": _policies.save_from_both_policies(
        _policies.dots_with_no_batch_dims_saveable, _policies.save_only_these_names(_KEPT)
    ),
    "inputs": None,
}
KEEPS = tuple(POLICIES)
CAN_VECTORIZE = PRUNES_LOOPS = True
scan, vmap, together = jax.lax.scan, jax.vmap, jax.lax.optimization_barrier


def gradient(
    function: Callable[..., tuple[Tensor, Nested]], tensors: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Nested]:
    return jax.grad(lambda given: function(*given), has_aux=True)(list(tensors))


def repeat(count: int, body: Callable[[Tensor, Nested], Nested], carry: Nested) -> Nested:
    with contextlib.nullcontext() if isinstance(count, int) else expecting(0):
        return jax.lax.fori_loop(0, count, body, carry)


def add_at(stack: Tensor, place: Sequence[Tensor], x: Tensor) -> Tensor:
    starts = [jnp.asarray(start, jnp.int32) for start in (*place, *[0] * x.ndim)]
    x = jnp.expand_dims(x, range(len(place)))
    total = jax.lax.dynamic_slice(stack, starts, x.shape, allow_negative_indices=False) + x
    return jax.lax.dynamic_update_slice(stack, total, starts, allow_negative_indices=False)


def wide_matmul(left: Tensor, right: Tensor, is_repeated: bool) -> Tensor:
    wide = jnp.promote_types(left.dtype, jnp.float32)
    with jax.named_scope(REPEATED) if is_repeated else contextlib.nullcontext():
        return jnp.matmul(left, right, preferred_element_type=wide)


def counted(share: float) -> AbstractContextManager[object]:
    return jax.named_scope(scope_for(share))


def keep(x: Tensor) -> Tensor:
    return checkpoint_name(x, _KEPT)


def is_elementwise(function: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    closed = jax.make_jaxpr(lambda x: function(x))(jax.ShapeDtypeStruct(like.shape, like.dtype))
    return not closed.consts and all(map(_is_elementwise_op, closed.jaxpr.eqns))


def _is_elementwise_op(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in ("jit", "custom_jvp_call"):
        return all(_is_elementwise_op(x) for body in inner_jaxprs(equation) for x in body.eqns)
    spreads_scalar = name == "broadcast_in_dim" and not equation.params["broadcast_dimensions"]
    return spreads_scalar or name in op_rules.ELEMENTWISE


def checkpoint(function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
    return jax.checkpoint(with_arguments(function, tensors))()


def evaluate(function: Callable[[], Nested]) -> Nested:
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)()


def scope() -> object:
    trace: Any = core.find_top_trace(())
    while type(trace).__name__ in ("JVPTrace", "LinearizeTrace"):
        trace = trace.parent_trace
    return trace


def primal_of(x: Tensor) -> Tensor:
    return getattr(x, "primal", x)


def order_of(x: Tensor) -> int:
    return 0 if primal_of(x) is x else 1 + order_of(primal_of(x))


def may_differentiate(leaves: Sequence[object]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in leaves)


def with_gradient(
    result: Tensor, operands: Sequence[Tensor], backward: Function, saved: Nested
) -> Tensor:
    function = jax.custom_vjp(lambda result, operands, saved: result)
    function.defvjp(
        lambda result, operands, saved: (result, saved),
        lambda saved, upstream: (None, backward(upstream, saved), None),
    )
    return function(result, list(operands), saved)


def superseding(earlier: Sequence[Tensor], x: Tensor) -> Tensor:
    """Leaves a mark, which `jaxprs.simplified` acts on. A user's own `jit` keeps both."""

    def mark(old: Tensor, new: Tensor) -> Tensor:
        return new * 1

    mark.__name__ = SUPERSEDES
    return jax.jit(mark)(earlier[-1], x) if earlier else x


def parts_of(gradient: Tensor) -> Tensor:
    return gradient


def sparse_gradient(values: Tensor, rows: Tensor, shape: Sequence[int]) -> Tensor:
    return jnp.zeros(shape, values.dtype).at[rows].add(values)


def shares_one_graph() -> bool:
    return False


def escaped_from(error: Exception) -> str | None:
    found = re.search(r"being traced when the value leaked was (\w+)", str(error))
    return found[1] if found else None


class SharedBlocks:
    """Checkpoints blocks. Identical ones are each traced, but differentiated and lowered once."""

    def __init__(self) -> None:
        self._fingerprints = Fingerprints()
        self._jitted: dict[Hashable, Function] = {}

    def __call__(
        self,
        function: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor],
        keep: Keep,
        refuse: Callable[[str], None],
    ) -> list[Tensor]:
        # All that the block reads (arguments, masks and weights) becomes `closed.consts`.
        closed = jax.make_jaxpr(with_arguments(function, tensors))()
        jaxpr = closed.jaxpr
        key = self._fingerprints.of(jaxpr), keep
        if key not in self._jitted:

            def block(*operands: Tensor) -> list[Tensor]:
                return jax.core.eval_jaxpr(jaxpr, operands)

            block.__name__ = BLOCK
            self._jitted[key] = jax.jit(jax.checkpoint(block, policy=POLICIES[keep]))
        return with_recipes(self._jitted[key](*closed.consts), closed)


rematerializer, trace_once = SharedBlocks, Traced
