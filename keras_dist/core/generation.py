"""Layouts while a model generates: of its cache, and of each matmul with a weight."""

import math
from collections.abc import Sequence
from dataclasses import replace

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.op_rules import Dims, Rule, Split, axes_of, partial_axes
from keras_dist.core.spec import Spec
from keras_dist.core.types import Shape


def roles_for(roles: AxisRoles, prompts: int) -> AxisRoles:
    """Frees the batch axes that do not divide the prompts, so that they can shard heads."""
    return replace(roles, batch=roles.mesh.dividing_axes(prompts, roles.batch))


def cache_spec(roles: AxisRoles, shape: Shape) -> Spec:
    """Shards a cache of (rows, ..., heads, head size) over every axis that divides a part of it."""
    mesh = roles.mesh
    rows = mesh.dividing_axes(shape[0], roles.batch)
    rest = [name for name in dict.fromkeys(roles.features + mesh.axis_names) if name not in rows]
    heads = mesh.dividing_axes(shape[-2], tuple(rest))
    width = mesh.dividing_axes(shape[-1], tuple(name for name in rest if name not in heads))
    return mesh.without_unit_axes((rows, *[()] * (len(shape) - 3), heads, width))


def split_like(rule: Rule, specs: Sequence[Spec | None]) -> Split:
    """Returns the split in which an op takes its operands as they are, the earlier ones first."""
    split: dict = {}
    for dims, spec in zip(rule.inputs, specs, strict=False):
        for factor, axes in zip(dims, spec or (), strict=False):
            if axes and factor is not None and set(axes).isdisjoint(axes_of(split)):
                split.setdefault(factor, axes)
    return split


def product_split(
    roles: AxisRoles, rule: Rule, side: int, stored: Spec, shapes: Sequence[Shape], itemsize: int
) -> Split:
    """Returns the split of a product that moves less: the activations, or the weight.

    The weight is operand `side`, with `itemsize` bytes for each element. `shapes` are those of both
    operands and of the result. For a few tokens the weight stays as it is `stored`.
    """
    mesh, own = roles.mesh, rule.inputs[side]
    weight, tokens = split_like(Rule([own], ()), [stored]), {}
    sizes = zip(rule.inputs[1 - side], shapes[1 - side], strict=True)
    free = [(f, n) for f, n in sizes if f is not None and f not in own]
    for (factor, size), axes in zip(free, (roles.batch, roles.sequence), strict=False):
        tokens[factor] = mesh.dividing_axes(size, axes)
    staying = {**weight, **_without(tokens, weight)}
    gathered = {**_without(weight, tokens), **tokens}

    def held(split: Split, dims: Dims, shape: Shape) -> float:
        return math.prod(shape) / mesh.count(name for f in dims for name in split.get(f, ()))

    sums = 1 + bool(partial_axes(staying, rule.outputs[0]))
    moved = held(staying, rule.inputs[1 - side], shapes[1 - side])
    moved += sums * held(staying, rule.outputs[0], shapes[2])
    return staying if 2 * moved <= itemsize * held(gathered, own, shapes[side]) else gathered


def _without(split: Split, other: Split) -> Split:
    taken = axes_of(other)
    return {f: tuple(name for name in axes if name not in taken) for f, axes in split.items()}
