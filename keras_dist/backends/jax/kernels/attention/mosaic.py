"""tokamax's Mosaic attention for NVIDIA GPUs, which takes a soft cap and any range of keys."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands
from keras_dist.backends.jax.kernels.attention.masks import Band
from keras_dist.backends.jax.kernels.shapes import padded, rounded_up
from keras_dist.core.types import Tensor

_BLOCK = 128
"""The kernel takes ranges and masks only for whole blocks of tokens."""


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
        reasons = {
            "needs half precision": call.dtype not in ("bfloat16", "float16"),
            "is not installed": not version,
            "has no kernel for this GPU": major not in (9, 10, *[8] * (version >= (0, 0, 18))),
            f"takes no heads of {call.width}": max(call.width, call.value_width) > 256,
            "takes ranges instead": call.form not in ("band", "ranges", "dense"),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def forward(self, call: Call, x: Operands) -> tuple[Tensor, Tensor]:
        rows, options, operands = x.query.shape[1], _options(call, x), map(_in_blocks, x[:3])
        with tokamax_library.tracing_for(call.device):
            output, (top, total) = operation()(*operands, return_residuals=True, **options)
        return output[:, :rows], (top + jnp.log(total))[..., :rows]

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        rows, columns = x.query.shape[1], x.key.shape[1]
        lse = padded(lse, {2: rounded_up(rows, _BLOCK)})
        saved = (lse, jnp.ones_like(lse)), _in_blocks(output), _in_blocks(upstream)
        with tokamax_library.tracing_for(call.device):
            bound = operation().bind(*map(_in_blocks, x[:3]), **_options(call, x))
            options = {name: x for name, x in bound.kwargs.items() if name != "return_residuals"}
            found = operation().vjp(*saved, *bound.args, **options)
        bias = None if x.bias is None else found["bias"][..., :rows, :columns]
        return found["q"][:, :rows], found["k"][:, :columns], found["v"][:, :columns], bias


def _in_blocks(x: Tensor) -> Tensor:
    return padded(x, {1: rounded_up(x.shape[1], _BLOCK)})


def _options(call: Call, x: Operands) -> dict[str, Any]:
    """Returns the kernel's arguments. Padding queries see some keys; real ones see no padding."""
    rows, columns, keys = x.query.shape[1], x.key.shape[1], x.structure
    tall, wide = rounded_up(rows, _BLOCK), rounded_up(columns, _BLOCK)
    is_causal, ranges = call.band == Band(None, 0) and (rows <= columns or wide == columns), {}
    if call.form == "band" and not is_causal and (call.band != Band() or wide > columns):
        keys = call.band.around(jnp.arange(rows, dtype="int32")[None], 0, columns)
    if keys is not None:
        shape = jnp.broadcast_shapes((1, rows), *map(jnp.shape, keys))
        first, end = (jnp.broadcast_to(jnp.asarray(each, "int32"), shape) for each in keys)
        ranges["k_start"] = padded(first, {1: tall})[:, None]
        ranges["k_end"] = padded(end, {1: tall}, 1)[:, None]
    dense = padded(padded(x.mask, {3: wide}), {2: tall}, True)
    mask = tokamax_library.internal("ops.attention.base").Mask(dense, is_causal=is_causal, **ranges)
    return {
        "bias": padded(x.bias, {2: tall, 3: wide}),
        "mask": mask,
        "logits_scale": call.scale,
        "logits_soft_cap": call.soft_cap,
    }
