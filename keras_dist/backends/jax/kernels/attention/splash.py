"""Splash attention for TPUs, with its static masks and segment ids."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from keras_dist.backends.jax.kernels.attention.calls import Call, Operands, backward_from
from keras_dist.backends.jax.kernels.attention.masks import Band
from keras_dist.backends.jax.kernels.shapes import padded, rounded_up
from keras_dist.core.types import Function, Tensor

_LANES = 128
_BLOCKS = (512, 256, 128)
_NO_SEGMENT = -1


@dataclass(frozen=True)
class Splash:
    interpret: bool = False
    """Whether to emulate the kernel, slowly and on any device, to check its results."""
    name = "Splash"

    def refusal(self, call: Call) -> str | None:
        reasons = {
            "needs bfloat16 or float32": call.dtype not in ("bfloat16", "float32"),
            "takes no bias": call.bias_dtype is not None,
            "takes no dropout": call.has_dropout,
            "takes segment ids instead": call.form in ("lengths", "ranges"),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]:
        def one(attend: Function, *operands: Tensor) -> Any:
            return attend(*operands, save_residuals=True)

        output, (lse,) = self._for_each_example(call, x, one)
        rows = x.query.shape[1]
        return _restored(output, rows, call.value_width), lse[..., :rows]

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        def one(attend: Function, *operands: Tensor) -> Any:
            return backward_from(attend, operands[:3], *operands[3:])

        (_, rows, *_), columns = x.query.shape, x.key.shape[1]
        saved = _by_head(output), padded(lse, {2: rounded_up(rows, _LANES)}), _by_head(upstream)
        query, key, value = self._for_each_example(call, x, one, *saved)
        return (
            _scaled(_restored(query, rows, call.width), call.scale),
            _restored(key, columns, call.width),
            _restored(value, columns, call.value_width),
            None,
        )

    def _for_each_example(self, call: Call, x: Operands, one: Function, *others: Tensor) -> Any:
        from jax.experimental.pallas.ops.tpu import splash_attention as library  # noqa: PLC0415

        operands = [*map(_by_head, (_scaled(x.query, call.scale), x.key, x.value)), *others]
        (_, heads, rows, width), columns = operands[0].shape, operands[1].shape[2]
        # Wide heads leave less of the chip's fast memory for a block.
        blocks = _BLOCKS[0 if width <= 256 else -1 :]
        tall, wide = (next(b for b in blocks if size % b == 0) for size in (rows, columns))
        make = functools.partial(
            library.make_splash_mha_single_device,
            block_sizes=library.BlockSizes(tall, wide, wide, tall, wide, wide, tall, wide),
            attn_logits_soft_cap=call.soft_cap,
            interpret=self.interpret,
        )
        if x.mask is None:
            pattern = library.MultiHeadMask([_pattern(library, call.band, (rows, columns))] * heads)

            def attend(ids: Any, *own: Tensor, **options: bool) -> Any:
                return make(pattern, **options)(*own, ids and library.SegmentIds(*ids))

            ids = segment_ids(call, x, rows, columns)
            batched = jax.vmap(lambda ids, *own: one(functools.partial(attend, ids), *own))
            return batched(ids, *operands)
        masks = padded(padded(x.mask, {3: columns}), {2: rows}, True)

        def attend_densely(index: Tensor, *own: Tensor, **options: bool) -> Any:
            kernel = make(masks[index if len(masks) > 1 else 0], **options)
            for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
                # JAX 0.12 turns this flag into an array on the way.
                setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
            return kernel(*own)

        # The kernel stores a mask in 32 bits per entry, so examples run one at a time.
        return jax.lax.map(
            lambda own: one(functools.partial(attend_densely, own[0]), *own[1:]),
            (jnp.arange(len(x.query)), *operands),
        )


def segment_ids(call: Call, x: Operands, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
    """Returns the queries' and keys' segment ids, at the kernel's padded lengths."""
    batch, real_columns = x.key.shape[:2]
    if call.form == "segments":
        return (padded(x.structure, {1: rows}, _NO_SEGMENT),) * 2
    if call.form == "band" and columns == real_columns:
        return None
    first, end = x.structure or (jnp.zeros(batch, "int32"), jnp.full(batch, real_columns))
    is_real = (jnp.arange(columns) >= first[:, None]) & (jnp.arange(columns) < end[:, None])
    return jnp.zeros((batch, rows), "int32"), jnp.where(is_real, 0, _NO_SEGMENT)


def _pattern(library: Any, band: Band, shape: tuple[int, int]) -> Any:
    if band == Band():
        return library.FullMask(shape)
    return library.CausalMask(shape) if band == Band(None, 0) else library.LocalMask(shape, band, 0)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return (x.astype(jnp.float32) * scale).astype(x.dtype)


def _by_head(x: Tensor) -> Tensor:
    x = x.swapaxes(1, 2)
    return padded(x, {dim: rounded_up(x.shape[dim], _LANES) for dim in (2, 3)})


def _restored(x: Tensor, length: int, width: int) -> Tensor:
    return x[:, :, :length, :width].swapaxes(1, 2)
