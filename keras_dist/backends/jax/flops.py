"""Counting model FLOPs: matmuls and convolutions, without recomputation."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from keras_dist.core.flop_shares import share_in
from keras_dist.core.types import Tensor

Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
"""Untyped, since JAX's annotations hide that ordinary ops' values have shapes."""

REPEATED = "computed_again"
"""The named scope for ops that our own backward passes recompute."""
_NOTED = "model FLOPs: "
KERNEL_SCOPE = re.compile(r"kernel_of_(\d+)_flops")
TRIPS_SCOPE = re.compile(r"expecting_(\d+)_trips\)*/while$")
DECODING = "decoding_tokens"
"""The named scope of the loops in `generate`."""
FIRST_BRANCH = "expecting_the_first_branch"
"""A named scope, for a `switch` whose other branches are for unusual batches."""


def noting_flops(x: Tensor, flops: float) -> Tensor:
    """Returns `x`, tagged with the model FLOPs of a kernel that makes or reads it."""
    return checkpoint_name(x, f"{_NOTED}{flops}")


def priced(flops: float, name: str = "") -> AbstractContextManager[object]:
    """Returns a scope that records its kernels' total FLOPs, which XLA cannot know.

    `name` tells apart different calls with equal FLOPs.
    """
    return jax.named_scope(f"{name}kernel_of_{round(flops)}_flops")


def expecting(trips: int) -> AbstractContextManager[object]:
    """Returns a scope that records a data-dependent loop's typical trip count."""
    return jax.named_scope(f"expecting_{trips}_trips")


def inner_jaxprs(equation: Equation) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
                yield getattr(item, "jaxpr", item)


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from all_equations(inner)


def manual_specs(equation: Equation) -> list[Any]:
    """Returns the `PartitionSpec`s of a `shard_map`'s operands and then of its results."""
    return [*equation.params["in_specs"], *equation.params["out_specs"]]


def model_flops(jaxpr: Jaxpr) -> float:
    """Returns the FLOPs on all devices together. A data-dependent loop counts once."""
    return sum(
        flops_of(equation) * share_in(str(equation.source_info.name_stack))
        for equation in jaxpr.eqns
        if not _is_repeated(equation)
    )


def _is_repeated(equation: Equation) -> bool:
    scopes = str(equation.source_info.name_stack)
    return "rematted_computation" in scopes or (REPEATED in scopes and "transpose" not in scopes)


def flops_of(equation: Equation) -> float:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        summed = (equation.invars[0].aval.shape[dim] for dim in params["dimension_numbers"][0][0])
        return 2.0 * equation.outvars[0].aval.size * math.prod(summed)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        per_result = kernel.size / max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
        # Dilating the input puts zeros between its elements, which cost no FLOPs.
        result = equation.outvars[0].aval.size
        return 2.0 * result * per_result / math.prod(params["lhs_dilation"])
    if name == "name" and params["name"].startswith(_NOTED):
        return float(params["name"].removeprefix(_NOTED))
    if name == "pallas_call":
        return getattr(params.get("cost_estimate"), "flops", 0)
    inner = list(map(model_flops, inner_jaxprs(equation)))
    if name == "cond":
        return max(inner)
    if name == "shard_map":
        entries = [entry for spec in manual_specs(equation) for entry in spec if entry]
        axes = {axis for e in entries for axis in (e if isinstance(e, tuple) else (e,))}
        return sum(inner) * math.prod(params["mesh"].shape[axis] for axis in axes)
    return sum(inner) * (params["length"] if name == "scan" else 1)
