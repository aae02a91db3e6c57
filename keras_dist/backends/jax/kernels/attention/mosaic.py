"""tokamax's Mosaic attention for NVIDIA GPUs, which takes a soft cap and any range of keys."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands
from keras_dist.backends.jax.kernels.attention.masks import Band
from keras_dist.core.types import Tensor


@functools.cache
def operation() -> Any:
    """The object behind tokamax's public function, which takes no ranges."""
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
        with tokamax_library.tracing_for(call.device):
            output, (top, total) = operation()(*x[:3], return_residuals=True, **_options(call, x))
        return output, top + jnp.log(total)

    def backward(
        self, call: Call, x: Operands, output: Tensor, lse: Tensor, upstream: Tensor
    ) -> tuple[Tensor, ...]:
        with tokamax_library.tracing_for(call.device):
            bound = operation().bind(*x[:3], **_options(call, x))
            options = {name: x for name, x in bound.kwargs.items() if name != "return_residuals"}
            saved = lse, jnp.ones_like(lse)
            found = operation().vjp(saved, output, upstream, *bound.args, **options)
        return tuple(found[name] for name in ("q", "k", "v", "bias"))


def _options(call: Call, x: Operands) -> dict[str, Any]:
    (_, rows, *_), columns, keys = x.query.shape, x.key.shape[1], x.structure
    is_causal, ranges = call.band == Band(None, 0), {}
    if call.band != Band() and not is_causal:
        keys = call.band.around(jnp.arange(rows, dtype="int32")[None], 0, columns)
    if keys is not None:
        first, end = jnp.broadcast_arrays(*(jnp.asarray(each, "int32") for each in keys))
        ranges = {"k_start": first[:, None], "k_end": end[:, None]}
    mask = tokamax_library.internal("ops.attention.base").Mask(
        x.mask, is_causal=is_causal, **ranges
    )
    return {
        "bias": x.bias,
        "mask": mask,
        "logits_scale": call.scale,
        "logits_soft_cap": call.soft_cap,
    }
