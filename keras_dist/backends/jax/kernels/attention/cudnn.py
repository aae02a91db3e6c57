"""cuDNN's flash attention, for NVIDIA GPUs from Ampere on."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands, backward_from
from keras_dist.backends.jax.kernels.attention.masks import Band, Range
from keras_dist.backends.jax.kernels.shapes import padded, rounded_up
from keras_dist.core.types import Tensor
from keras_dist.runtime.trace import tracing

_UNLIKE_WIDTHS_SINCE, _BLACKWELL_ULTRA_SINCE = 91000, 91100


@dataclass(frozen=True)
class Cudnn:
    gpu: gpus.Gpu
    name = "cuDNN"

    def refusal(self, call: Call) -> str | None:
        (major, minor), version = self.gpu
        widths, band = self._widths(call), call.band
        is_wide = max(widths) > 128
        takes_width = major == 9 or (major > 9 and widths == (192, 128))
        takes_width |= major == 10 and widths == (256, 256) and not call.is_dense
        reasons = {
            "needs half precision": call.dtype not in ("bfloat16", "float16"),
            "needs Ampere or later": major < 8,
            "needs version 9.11": (major, minor) == (10, 3) and version < _BLACKWELL_ULTRA_SINCE,
            "takes no soft cap": call.soft_cap is not None,
            f"takes no heads of {call.width}": max(widths) > 256 or (is_wide and not takes_width),
            "takes no window that looks ahead": band.right != 0 and band != Band(),
            "takes no range for each query": call.form == "ranges",
            # XLA sizes it as if each document filled a row: 32 GiB for one of an 8B model.
            "needs too large a workspace for documents": call.form == "segments",
            "moves no bias with the tokens": call.form == "spans" and call.is_dense,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]:
        layout = _Layout(call, x, self._widths(call))
        with tracing(gpu=self.gpu):
            output, lse = layout.attend(*layout.operands, return_residual=True)
        return layout.from_rows(output)[..., : call.value_width], layout.lse_from_kernel(lse)

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        layout = _Layout(call, x, self._widths(call))
        output, upstream = (layout.to_rows(each, layout.widths[1]) for each in (output, upstream))
        with tracing(gpu=self.gpu):
            query, key, value, bias = backward_from(
                layout.attend, layout.operands, output, layout.lse_to_kernel(lse), upstream
            )
        return (
            layout.from_rows(query)[..., : call.width],
            layout.from_columns(key)[..., : call.width],
            layout.from_columns(value)[..., : call.value_width],
            None if bias is None else layout.from_scores(bias),
        )

    def _widths(self, call: Call) -> tuple[int, int]:
        """Returns the key and value widths, rounded up to what the kernel accepts."""
        key, value = rounded_up(call.width, 8), rounded_up(call.value_width, 8)
        capability, version = self.gpu
        may_differ = capability >= (9, 0) and version >= _UNLIKE_WIDTHS_SINCE
        return (key, value) if may_differ else (max(key, value),) * 2


class Lengths(NamedTuple):
    """cuDNN's arguments for a batch's padding. None if there is none."""

    queries: Tensor = None
    keys: Tensor = None


def lengths_of_padding(keys: Range, band: Band, rows: int) -> Lengths:
    """Returns the lengths once real tokens are moved to the front. Every query keeps a key."""
    last = rows if band.left is None else jnp.minimum(keys.end + band.left, rows)
    queries = last - keys.first if band.right == 0 else jnp.full_like(keys.end, rows)
    return Lengths(queries, keys.end - keys.first)


class _Layout:
    """Converts tensors to and from cuDNN's layout: even lengths, with any padding at the end.

    cuDNN does not write beyond a length, so that part is zeroed on the way back.
    """

    def __init__(self, call: Call, x: Operands, widths: tuple[int, int]) -> None:
        self._call, self.widths = call, widths
        (batch, self._rows, *_), self._columns = x.query.shape, x.key.shape[1]
        self._even = rounded_up(self._rows, 2), rounded_up(self._columns, 2)
        self._key_shift = self._row_shift = None
        self._lengths, keys = Lengths(), x.structure
        if keys is not None or self._even[1] != self._columns:
            keys = keys or Range(jnp.zeros(batch, "int32"), jnp.full(batch, self._columns, "int32"))
            self._lengths = lengths_of_padding(keys, call.band, self._rows)
        if call.form == "spans":
            self._key_shift = keys.first
            self._row_shift = keys.first if call.band.right == 0 else None
        key, value = (
            padded(_rolled(each, self._key_shift), {1: self._even[1], 3: width})
            for each, width in zip((x.key, x.value), widths, strict=True)
        )
        sides = dict(enumerate(self._even, 2))
        self.operands = self.to_rows(x.query, widths[0]), key, value, padded(x.bias, sides)
        self._mask = padded(x.mask, sides, True)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, return_residual: bool = False
    ) -> Tensor:
        band, (queries, keys) = self._call.band, self._lengths
        kinds = ["PADDING"] * (keys is not None) + ["CAUSAL"] * (band.right == 0)
        return library.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask=self._mask,
            q_seqlen=queries,
            kv_seqlen=keys,
            scale=self._call.scale,
            mask_type=library.MaskType["_".join(kinds) or "NO_MASK"],
            sliding_window_length=None if band.left is None else band.left + 1,
            return_residual=return_residual,
        )

    def to_rows(self, x: Tensor, width: int) -> Tensor:
        return padded(_rolled(x, self._row_shift), {1: self._even[0], 3: width})

    def from_rows(self, x: Tensor) -> Tensor:
        is_whole = self._call.band.left is None and self._row_shift is None
        lengths = None if is_whole else self._lengths.queries
        return self._restored(x[:, : self._rows], lengths, self._row_shift)

    def from_columns(self, x: Tensor) -> Tensor:
        return self._restored(x[:, : self._columns], self._lengths.keys, self._key_shift)

    def from_scores(self, gradient: Tensor) -> Tensor:
        gradient = gradient[:, :, : self._rows, : self._columns]
        if self._lengths.keys is None:
            return gradient
        counts = (x if len(gradient) > 1 else x.max(keepdims=True) for x in self._lengths)
        rows, columns = (
            jnp.arange(size) < count[:, None]
            for size, count in zip(gradient.shape[2:], counts, strict=True)
        )
        return jnp.where(rows[:, None, :, None] & columns[:, None, None, :], gradient, 0)

    def lse_from_kernel(self, lse: Tensor) -> Tensor:
        return self.from_rows(lse.swapaxes(1, 2)).swapaxes(1, 2)

    def lse_to_kernel(self, lse: Tensor) -> Tensor:
        return self.to_rows(lse.swapaxes(1, 2)[..., None], 1)[..., 0].swapaxes(1, 2)

    def _restored(self, x: Tensor, lengths: Tensor, shift: Tensor) -> Tensor:
        if lengths is not None:
            is_written = jnp.arange(x.shape[1]) < lengths[:, None]
            x = jnp.where(jnp.expand_dims(is_written, range(2, x.ndim)), x, 0)
        return _rolled(x, None if shift is None else -shift)


def _rolled(x: Tensor, shift: Tensor) -> Tensor:
    """Moves each example's tokens `shift` places toward the front."""
    return x if shift is None else jax.vmap(functools.partial(jnp.roll, axis=0))(x, -shift)
