"""Attention on one device's shard, on JAX. Every path gives the plain formula's numbers.

Queries have the shape (batch, rows, heads, width), and keys and values (batch, columns, their own
heads, width). A bias or mask has four dimensions that broadcast to (batch, heads, rows, columns).
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from keras_dist.backends.jax.gpus import Gpu
from keras_dist.backends.jax.kernels import cudnn
from keras_dist.backends.protocol import AttentionOptions
from keras_dist.core.types import Function, Size, Tensor

BLOCK_ROWS = 128
_LANES = 128
_KERNEL_BLOCKS = (512, 256, 128)


CUDNN_STAND_IN = "stand-in for cuDNN"


@dataclass(frozen=True)
class Options(AttentionOptions):
    platform: str = "cpu"
    interpret: bool = False
    """Runs the TPU's kernel on any device, slowly, to check its numbers."""
    gpu: Gpu | None = None


def plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: Options,
    start: Tensor = 0,
) -> Tensor:
    """`start` is the position of the first query."""
    batch, rows, heads, width = query.shape
    columns, groups = key.shape[1:3]
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    grouped = query.reshape(batch, rows, groups, heads // groups, width)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=dtype)
    scores = scores.reshape(batch, heads, rows, columns) * jnp.asarray(scale, dtype)
    if bias is not None:
        scores += bias
    if options.soft_cap is not None:
        scores = jnp.tanh(scores / options.soft_cap) * options.soft_cap
    mask = _with_causality(mask, rows, columns, start) if options.is_causal else mask
    if mask is not None:
        # A finite number, so that a row with no key to see averages them all.
        scores = jnp.where(mask, scores, -0.7 * float(jnp.finfo(dtype).max))
    weights = jax.nn.softmax(scores).astype(value.dtype)
    weights = weights.reshape(batch, groups, heads // groups, rows, columns)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, rows, heads, -1)


def _with_causality(mask: Tensor, rows: int, columns: int, start: Tensor = 0) -> Tensor:
    earlier = (start + jnp.arange(rows)[:, None] >= jnp.arange(columns))[None, None]
    return earlier if mask is None else mask & earlier


def blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: Options,
) -> Tensor:
    """A few rows of scores at a time, which the backward pass computes again."""
    rows = query.shape[1]
    size = min(BLOCK_ROWS, rows)
    # The gradients of keys and values are summed over the blocks, which half precision would ruin.
    wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (key, value)]

    @functools.partial(jax.checkpoint, static_argnums=1)
    def block(start: Tensor, count: int) -> Tensor:
        def cut(x: Tensor, dim: int) -> Tensor:
            is_shared = x is None or x.shape[dim] != rows
            return x if is_shared else jax.lax.dynamic_slice_in_dim(x, start, count, dim)

        keys, values = (x.astype(key.dtype) for x in wide)
        return plain(cut(query, 1), keys, values, cut(bias, 2), cut(mask, 2), scale, options, start)

    full, rest = divmod(rows, size)
    blocks = jax.lax.map(lambda start: block(start, size), jnp.arange(full) * size)
    result = jnp.moveaxis(blocks, 0, 1).reshape(len(query), full * size, *blocks.shape[3:])
    return jnp.concatenate([result, block(full * size, rest)], 1) if rest else result


def suits_splash(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: Options) -> bool:
    return (
        options.platform == "tpu"
        and options.use_kernels
        and bias is None
        and query.shape[-1] == value.shape[-1]
        and query.shape[1] % _LANES == key.shape[1] % _LANES == 0
        and query.dtype in (jnp.bfloat16, jnp.float32)
    )


def suits_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    options: Options,
) -> bool:
    """Splitting the batch and the heads does not change the answer."""
    if options.gpu is None or not options.use_kernels:
        return False
    case = cudnn.Case(
        query.shape,
        key.shape,
        value.shape,
        query.dtype.name,
        options.gpu.capability,
        options.gpu.cudnn_version,
        changes_scores=bias is not None or options.soft_cap is not None,
    )
    return cudnn.accepts(case)


def by_kernel(
    kernel: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: Tensor,
    options: Options,
) -> Tensor:
    """Kernels differ on a row that may see no key, so they never meet one."""
    (_, rows, heads, _), columns = query.shape, key.shape[1]
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], rows, columns))
    is_fully_masked = ~mask.any(-1, keepdims=True)
    result = kernel(
        query, key, value, mask | (is_fully_masked & (jnp.arange(columns) == 0)), scale, options
    )
    average = jnp.repeat(value.mean(1, keepdims=True), heads // value.shape[2], 2)
    return jnp.where(is_fully_masked.swapaxes(1, 2), average, result)


def cudnn_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Tensor, options: Options
) -> Tensor:
    is_causal = options.is_causal and mask is None
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=scale, is_causal=is_causal, implementation="cudnn"
    )


def like_cudnn(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Tensor, options: Options
) -> Tensor:
    """cuDNN holds no scores either, but it holds the mask in the queries' dtype."""
    hidden = jnp.finfo(query.dtype).min
    bias = None if mask is None else jnp.where(mask, 0, hidden).astype(query.dtype)
    return checkpoint_name(blockwise(query, key, value, bias, None, scale, options), CUDNN_STAND_IN)


def splash(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Tensor, options: Options
) -> Tensor:
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas  # noqa: PLC0415

    (_, rows, heads, width), columns = query.shape, key.shape[1]
    # Wide heads leave less of the chip's fast memory for a block.
    blocks = _KERNEL_BLOCKS[0 if width <= 256 else -1 :]
    tall, wide = (next(b for b in blocks if size % b == 0) for size in (rows, columns))
    make = functools.partial(
        pallas.make_splash_mha_single_device,
        block_sizes=pallas.BlockSizes(tall, wide, wide, tall, wide, wide, tall, wide),
        attn_logits_soft_cap=options.soft_cap,
        interpret=options.interpret,
    )
    padding = [(0, 0)] * 3 + [(0, -width % _LANES)]
    scaled = (query.astype(jnp.float32) * scale).astype(query.dtype)
    operands = [jnp.pad(x.swapaxes(1, 2), padding) for x in (scaled, key, value)]

    def masked(own_mask: Tensor) -> Tensor:
        kernel = make(own_mask)
        for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
            # JAX 0.12 turns this flag into an array on the way.
            setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
        return kernel

    if mask is None:
        pattern = (pallas.CausalMask if options.is_causal else pallas.FullMask)((rows, columns))
        result = jax.vmap(make(pallas.MultiHeadMask([pattern] * heads)))(*operands)
    else:
        # The kernel wants 32 bits for each entry of a mask, so one example's exists at a time.
        @jax.checkpoint
        def example(arguments: tuple[Size, ...]) -> Tensor:
            index, *own = arguments
            return masked(mask[index if len(mask) > 1 else 0])(*own)

        result = jax.lax.map(example, (jnp.arange(len(query)), *operands))
    return result[..., :width].swapaxes(1, 2)
