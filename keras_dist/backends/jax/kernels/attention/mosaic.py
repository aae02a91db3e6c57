"""tokamax's Mosaic attention for NVIDIA GPUs, which takes a soft cap and any range of keys."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands
from keras_dist.backends.jax.kernels.attention.masks import Band, Range, bounds_of_documents
from keras_dist.backends.jax.kernels.shapes import padded, rounded_up
from keras_dist.core.types import Tensor

_BLOCK = 128
"""The kernel takes ranges and masks only for whole blocks of tokens."""
CHUNK, FILLING_KEYS = 2048, 16384
"""The least tokens in a chunk, and the keys of all examples and heads that keep an H100 busy."""
_MOST_PAIRS_AT_ONCE = 16
_once = functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
"""Like layers then share one trace of a kernel, whose lowering takes seconds."""


@functools.cache
def operation() -> Any:
    """Returns tokamax's internal op, since its public function takes no key ranges."""
    return tokamax_library.internal("ops.attention.api").IMPLEMENTATIONS["mosaic_gpu"]


@dataclass(frozen=True)
class Mosaic:
    gpu: gpus.Gpu
    name = "tokamax"

    def refusal(self, call: Call) -> str | None:
        major, version = self.gpu.capability[0], tokamax_library.version()
        gains_by_form = call.band.right == 0 and not call.is_dense
        forms = "band", "ranges", "dense", *("spans", "segments") * gains_by_form
        reasons = {
            "needs half precision": call.dtype not in ("bfloat16", "float16"),
            "is not installed": not version,
            "has no kernel for this GPU": major not in (9, 10, *[8] * (version >= (0, 0, 18))),
            f"takes no heads of {call.width}": max(call.width, call.value_width) > 256,
            "takes ranges instead": call.form not in forms,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    @_once
    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]:
        rows, options, operands = x.query.shape[1], _options(call, x), map(_in_blocks, x[:3])
        with tokamax_library.tracing_for(call.device):
            output, (top, total) = operation()(*operands, return_residuals=True, **options)
        return output[:, :rows], (top + jnp.log(total))[..., :rows]

    @_once
    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        rows, (batch, columns, heads, _) = x.query.shape[1], x.key.shape
        size = max(CHUNK, rounded_up(FILLING_KEYS // (batch * heads), _BLOCK))
        is_long = rows * columns > _MOST_PAIRS_AT_ONCE * size**2 and not call.is_dense
        if is_long and (keys := _ranges(call, x)) is not None:
            return *_by_pairs_of_chunks(call, x, keys, (output, lse, upstream), size), None
        lse = padded(lse, {2: rounded_up(rows, _BLOCK)})
        saved = _in_blocks(output), lse, _in_blocks(upstream)
        found = _gradients(call, list(map(_in_blocks, x[:3])), saved, _options(call, x))
        bias = None if x.bias is None else found["bias"][..., :rows, :columns]
        return found["q"][:, :rows], found["k"][:, :columns], found["v"][:, :columns], bias


def _gradients(
    call: Call, operands: list[Tensor], saved: tuple[Tensor, ...], options: dict[str, Any]
) -> dict[str, Tensor]:
    output, lse, upstream = saved
    with tokamax_library.tracing_for(call.device):
        bound = operation().bind(*operands, **options)
        options = {name: x for name, x in bound.kwargs.items() if name != "return_residuals"}
        return operation().vjp((lse, jnp.ones_like(lse)), output, upstream, *bound.args, **options)


def _by_pairs_of_chunks(
    call: Call, x: Operands, keys: Range, saved: tuple[Tensor, ...], size: int
) -> list[Tensor]:
    """Sums the gradients over the chunks of queries and of keys that meet.

    The backward kernel skips nothing for a range, so short documents would cost as much as one.
    """

    def whole(y: Tensor, dim: int = 1, fill: int = 0) -> Tensor:
        return padded(y, {dim: rounded_up(y.shape[dim], size)}, fill)

    def cut(y: Tensor, chunk: Tensor, dim: int = 1) -> Tensor:
        return dynamic_slice_in_dim(y, chunk * size, size, dim)

    def add_pair(number: Tensor, sums: list[Tensor]) -> list[Tensor]:
        row, column = jnp.divmod(pairs[number], len(starts))
        chunks = row, column, column
        own = Range(*(jnp.clip(cut(y, row) - column * size, 0, size) for y in (first, end)))
        found = _gradients(
            call,
            list(map(cut, operands, chunks)),
            (cut(output, row), cut(lse, row, 2), cut(upstream, row)),
            _with_mask(call, None, k_start=own.first[:, None], k_end=own.end[:, None]),
        )
        return [
            dynamic_update_slice_in_dim(total, cut(total, chunk) + found[name], chunk * size, 1)
            for total, name, chunk in zip(sums, "qkv", chunks, strict=True)
        ]

    operands, (output, lse, upstream) = list(map(whole, x[:3])), map(whole, saved, (1, 2, 1))
    starts = jnp.arange(0, x.key.shape[1], size)
    first, end = whole(keys.first, fill=x.key.shape[1]), whole(keys.end)
    lowest, highest = (y.reshape(len(y), -1, size, 1) for y in (first, end))
    meets = ((lowest < starts + size) & (highest > starts)).any((0, 2)).ravel()
    pairs, zeros = jnp.argsort(~meets), [jnp.zeros(y.shape, "float32") for y in operands]
    sums = jax.lax.fori_loop(0, meets.sum(), add_pair, zeros)
    return [total[:, : y.shape[1]].astype(y.dtype) for total, y in zip(sums, x[:3], strict=True)]


def _in_blocks(x: Tensor) -> Tensor:
    return padded(x, {1: rounded_up(x.shape[1], _BLOCK)})


def _ranges(call: Call, x: Operands) -> Range | None:
    """Returns each query's keys, at least one, or None if the call is just causal or unmasked."""
    rows, columns, keys = x.query.shape[1], x.key.shape[1], x.structure
    positions = jnp.arange(rows, dtype="int32")[None]
    if call.form == "segments":
        keys = call.band.around(positions, *bounds_of_documents(keys))
    elif call.form == "spans":
        keys = call.band.around(positions, keys.first[:, None], keys.end[:, None])
    elif call.form == "band" and (call.band.left is not None or call.band.right):
        keys = call.band.around(positions, 0, columns)
    if keys is None:
        return None
    first, end, _ = jnp.broadcast_arrays(*keys, positions)
    return Range(jnp.minimum(first, end - 1).astype("int32"), end.astype("int32"))


def _options(call: Call, x: Operands) -> dict[str, Any]:
    """Returns the kernel's arguments. Padding queries see some keys; real ones see no padding."""
    rows, columns, keys = x.query.shape[1], x.key.shape[1], _ranges(call, x)
    tall, wide = rounded_up(rows, _BLOCK), rounded_up(columns, _BLOCK)
    # Before version 0.0.18, a block of keys after the last query would loop a negative count.
    is_causal = call.band.right == 0 and tall >= wide and (rows <= columns or wide == columns)
    if keys is None and not is_causal and call.form == "band":
        ends = call.band.around(jnp.arange(rows, dtype="int32"), 0, columns).end
        ends = jnp.broadcast_to(jnp.asarray(ends, "int32"), (1, rows))
        keys = Range(jnp.zeros_like(ends), ends) if call.band != Band() or wide > columns else None
    ranges, sees = {}, padded(padded(x.mask, {3: wide}), {2: tall}, True)
    if keys is not None:
        ranges["k_start"] = padded(keys.first, {1: tall})[:, None]
    # With `k_end`, tokamax ignores `is_causal`, which alone lets its backward pass skip tiles.
    if keys is not None and not is_causal:
        ranges["k_end"] = padded(keys.end, {1: tall}, 1)[:, None]
    elif call.form == "spans":
        sees = jnp.arange(wide) < x.structure.end[:, None, None, None]
    bias = padded(x.bias, {2: tall, 3: wide})
    return _with_mask(call, bias, bool_mask=sees, is_causal=is_causal, **ranges)


def _with_mask(call: Call, bias: Tensor, **mask: Tensor) -> dict[str, Any]:
    return {
        "bias": bias,
        "mask": tokamax_library.internal("ops.attention.base").Mask(**mask),
        "logits_scale": call.scale,
        "logits_soft_cap": call.soft_cap,
    }
