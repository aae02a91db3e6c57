"""The sharding rule of each JAX primitive."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from keras_dist.core.graph import Kind
from keras_dist.core.op_rules import Dims, Rule, reshape_rule

Params: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Sequence[tuple[int, ...]]
_Maker: TypeAlias = Callable[[Params, Shapes, Shapes], Rule]
_RULES: dict[str, tuple[Kind, _Maker]] = {}


def rule_of(name: str, params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Kind, Rule | None]:
    if name not in _RULES:
        return "opaque", None
    kind, make = _RULES[name]
    return kind, make({**params, "primitive": name}, inputs, outputs)


ELEMENTWISE = """
    abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type
    cbrt ceil clamp clz complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc
    exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul ne neg nextafter not or polygamma population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    one_minus_square sign sin sinh sqrt square tan tanh xor zeta
""".split()


def _rule_for(kind: Kind, names: str) -> Callable[[_Maker], _Maker]:
    def register(make: _Maker) -> _Maker:
        _RULES.update(dict.fromkeys(names.split(), (kind, make)))
        return make

    return register


def _like(shape: Sequence[int], full: Sequence[int], unsharded: Sequence[int]) -> Dims:
    """Labels the dimensions whose size matches `full` as shardable, except `unsharded`."""
    if len(shape) != len(full):
        return (None,) * len(shape)
    return tuple(
        d if size == full[d] and d not in unsharded else None for d, size in enumerate(shape)
    )


def _along(inputs: Shapes, outputs: Shapes, *unsharded: int) -> Rule:
    """Returns the rule of an op that is independent along all dimensions but `unsharded`."""
    taken = tuple(_like(shape, outputs[0], unsharded) for shape in inputs)
    return Rule(taken, tuple(_like(shape, outputs[0], unsharded) for shape in outputs))


@_rule_for("view", "name copy copy_p stop_gradient sharding_constraint reshard device_put")
@_rule_for("fused", " ".join(ELEMENTWISE))
@_rule_for("fused", "iota empty empty2 random_bits random_fold_in random_seed random_split")
@_rule_for("fused", "random_unwrap random_wrap threefry2x32")
def _elementwise(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    return _along(inputs, outputs)


@_rule_for("fused", "add add_any sub")
def _sum(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    is_linear = all(shape == outputs[0] for shape in inputs)
    return dataclasses.replace(_along(inputs, outputs), linear=is_linear)


@_rule_for("fused", "slice dynamic_slice dynamic_update_slice pad concatenate split tile")
def _resizing(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    full = outputs[0]
    shapes = [shape for shape in (*inputs, *outputs) if len(shape) == len(full)]
    changed = [dim for dim in range(len(full)) if any(s[dim] != full[dim] for s in shapes)]
    changed += [dim for dim, padding in enumerate(params.get("padding_config", ())) if any(padding)]
    return _along(inputs, outputs, *changed)


@_rule_for("fused", "rev")
@_rule_for("reduction", "cumsum cumprod cummax cummin cumlogsumexp sort top_k")
def _along_named(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    one = params.get("axis", params.get("dimension", -1)) % max(len(outputs[0]), 1)
    return _along(inputs, outputs, *params.get("dimensions", (one,)))


@_rule_for("reduction", "fft")
def _fft(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    rank = len(outputs[0])
    return _along(inputs, outputs, *range(rank - len(params["fft_lengths"]), rank))


@_rule_for("reduction", "reduce_window_sum reduce_window_max reduce_window_min")
@_rule_for("reduction", "select_and_scatter_add select_and_gather_add")
def _windowed(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    sizes = zip(params["window_dimensions"], params["window_strides"], strict=True)
    return _along(inputs, outputs, *(dim for dim, pair in enumerate(sizes) if pair != (1, 1)))


@_rule_for("fused", "stack unstack")
def _stacking(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    rank = max(len(inputs[0]), len(outputs[0]))
    each = tuple(range(rank - 1))
    dims = {rank - 1: each, rank: (*each[: params["axis"]], None, *each[params["axis"] :])}
    taken, given = (tuple(dims[len(shape)] for shape in side) for side in (inputs, outputs))
    return Rule(taken, given)


@_rule_for("view", "reshape squeeze expand_dims")
def _reshape(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    # JAX's reshape may transpose first.
    order = list(("new_sizes" in params and params["dimensions"]) or range(len(inputs[0])))
    rule = reshape_rule([inputs[0][dim] for dim in order], outputs[0])
    dims = tuple(rule.inputs[0][order.index(dim)] for dim in sorted(order))
    return dataclasses.replace(rule, inputs=(dims,))


@_rule_for("view", "transpose")
def _transpose(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    return Rule((tuple(range(len(inputs[0]))),), (tuple(params["permutation"]),))


@_rule_for("view", "broadcast_in_dim")
def _broadcast(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    pairs = zip(params["broadcast_dimensions"], inputs[0], strict=True)
    kept = tuple(dim if size == outputs[0][dim] else None for dim, size in pairs)
    return Rule((kept,), (tuple(range(len(outputs[0]))),))


@_rule_for("reduction", "reduce_sum reduce_max reduce_min reduce_prod argmax argmin")
@_rule_for("reduction", "reduce_and reduce_or reduce_xor")
def _reduce(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    dims = tuple(range(len(inputs[0])))
    kept = tuple(dim for dim in dims if dim not in params["axes"])
    return Rule((dims,), (kept,), params["primitive"])


@_rule_for("product", "dot_general")
def _dot(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    summed, shared = params["dimension_numbers"]
    sides, own = [], []
    for side, shape in enumerate(inputs):
        names = {dim: f"shared{i}" for i, dim in enumerate(shared[side])}
        names |= {dim: f"summed{i}" for i, dim in enumerate(summed[side])}
        sides.append(tuple(names.get(dim, f"own{side}.{dim}") for dim in range(len(shape))))
        own += [name for name in sides[-1] if name.startswith("own")]
    result = (*(f"shared{i}" for i in range(len(shared[0]))), *own)
    return Rule(tuple(sides), (result,), "add")


@_rule_for("product", "conv_general_dilated")
def _convolution(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    """Shards the batch and the channels. Spatial and grouped dimensions are replicated."""
    by_feature, by_batch = params["feature_group_count"] > 1, params["batch_group_count"] > 1
    rows = None if by_batch else "rows"
    summed = None if by_feature else "summed"
    made = None if by_feature or by_batch else "made"

    def dims(order: Sequence[int], *factors: str | None) -> Dims:
        named = dict(zip(order, factors, strict=False))
        return tuple(named.get(dim) for dim in range(len(order)))

    left, right, result = params["dimension_numbers"]
    operands = dims(left, rows, summed), dims(right, made, summed)
    return Rule(operands, (dims(result, rows, made),), "add")


def _indexed(
    params: Params, table: Sequence[int], indices: Sequence[int], rows: Sequence[int]
) -> tuple[Dims, Dims, Dims]:
    """Labels the dimensions of a gather's or scatter's table, indices and rows."""
    window_dims, dropped, looked_up, *pairs = params["dimension_numbers"]
    paired = dict(zip(*pairs, strict=True))
    index_dims = (*(f"index{dim}" for dim in range(len(indices) - 1)), None)
    in_window = [dim for dim in range(len(table)) if dim not in dropped and dim not in paired]
    table_dims: list[Any] = [None] * len(table)
    for dim, row_dim in zip(in_window, window_dims, strict=True):
        if rows[row_dim] == table[dim] and dim not in looked_up:
            table_dims[dim] = f"window{dim}"
    for dim in looked_up:
        table_dims[dim] = f"entry{dim}" if dim in dropped else None
    for dim, index_dim in paired.items():
        table_dims[dim] = index_dims[index_dim]
    windows, others = iter(in_window), iter(index_dims)
    row_dims = (
        table_dims[next(windows)] if d in window_dims else next(others) for d in range(len(rows))
    )
    return tuple(table_dims), index_dims, tuple(row_dims)


@_rule_for("product", "gather")
def _gather(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    table, indices, rows = _indexed(params, inputs[0], inputs[1], outputs[0])
    return Rule((table, indices), (rows,), "add")


@_rule_for("reduction", "scatter scatter-mul scatter-min scatter-max")
def _scatter(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    dims = _indexed(params, inputs[0], inputs[1], inputs[2])
    return Rule(dims, dims[:1])


@_rule_for("product", "scatter-add scatter_add scatter-sub")
def _scatter_add(params: Params, inputs: Shapes, outputs: Shapes) -> Rule:
    return dataclasses.replace(_scatter(params, inputs, outputs), reducer="add")
