"""Choosing an attention kernel, and giving it a few rows at a time, with the mask for those."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import gpus
from keras_dist.backends.jax.autodiff import keep
from keras_dist.backends.jax.flops import REPEATED
from keras_dist.backends.jax.kernels import local_attention as local
from keras_dist.backends.protocol import AttentionOptions, Kernel
from keras_dist.core.mesh import Mesh
from keras_dist.core.scores import view_step
from keras_dist.core.types import Device, Function, Nested, Tensor

_WIDTHS = 8
"""cuDNN skips nothing under a mask, so it is compiled for so many lengths of the keys in view."""


def in_manual_region() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def choose(
    operands: Sequence[Tensor],
    changes: tuple[Tensor, Tensor, float],
    options: AttentionOptions,
    mesh: Mesh,
    is_long: bool,
) -> Kernel | None:
    device: Device = mesh.devices[0]
    own = local.Options(**vars(options), platform=device.platform, gpu=gpus.with_cudnn(device))
    (query, key, value), (bias, _, scale) = operands, changes
    # A kernel cannot say along which axes its results differ, as a manual region requires.
    if in_manual_region():
        return None
    if is_long and local.suits_splash(query, key, value, bias, own):
        return ByRows(local.splash, scale, own)
    if not local.suits_cudnn(query, key, value, bias, own):
        return None
    if own.gpu and own.gpu.can_run:
        return ByRows(local.cudnn_kernel, scale, own, widths=_WIDTHS if is_long else 1)
    return ByRows(local.like_cudnn, scale, own)


def without_mesh(
    operands: Sequence[Tensor],
    changes: tuple[Tensor, Tensor, float],
    options: AttentionOptions,
    is_long: bool,
) -> Tensor:
    def for_scores(x: Tensor, dtype: object) -> Tensor:
        return x if x is None else x.astype(dtype).reshape((1,) * (4 - x.ndim) + x.shape)

    (query, key, value), (bias, mask, scale) = operands, changes
    bias, mask = for_scores(bias, query.dtype), for_scores(mask, bool)
    attend = local.blockwise if is_long else local.plain
    return attend(query, key, value, bias, mask, scale, local.Options(**vars(options)))


@dataclass(frozen=True)
class ByRows:
    kernel: Function
    scale: float
    options: local.Options
    widths: int = 1

    @property
    def row_unit(self) -> int:
        return 128 if self.options.platform == "tpu" else 16

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask_of: Callable[[list[Tensor]], Tensor] | None,
        leaves: Sequence[tuple[Tensor, bool]],
        blocks: int,
    ) -> Tensor:
        given = [leaf for leaf, _ in leaves]
        if mask_of is None:
            return keep(self.kernel(query, key, value, None, self.scale, self.options))
        if blocks == 1:
            return keep(self._masked(query, key, value, mask_of(given)))
        size = query.shape[1] // blocks

        def rows_of(x: Tensor, block: Tensor, dim: int = 1) -> Tensor:
            return jax.lax.dynamic_slice_in_dim(x, block * size, size, dim)

        def mask_at(block: Tensor, given: list[Tensor]) -> Tensor:
            pairs = zip(given, leaves, strict=True)
            return mask_of([rows_of(x, block, 2) if by_rows else x for x, (_, by_rows) in pairs])

        def joined(stack: Tensor) -> Tensor:
            return jnp.moveaxis(stack, 0, 1).reshape(*query.shape[:2], *stack.shape[3:])

        @jax.custom_vjp
        def attend(query: Tensor, key: Tensor, value: Tensor, given: list[Tensor]) -> Tensor:
            def one(block: Tensor) -> Tensor:
                operands = rows_of(query, block), key, value
                return self._in_view(lambda f: f(*operands), mask_at(block, given), key.shape[1])

            return joined(jax.lax.map(one, jnp.arange(blocks)))

        def backward(saved: Nested, upstream: Tensor) -> Nested:
            query, key, value, given = saved

            def one(sums: list[Tensor], block: Tensor) -> Nested:
                def pull_back(function: Function) -> Nested:
                    again = jax.named_scope(REPEATED)(function)
                    _, pull = jax.vjp(again, rows_of(query, block), key, value)
                    return pull(rows_of(upstream, block))

                own, *parts = self._in_view(pull_back, mask_at(block, given), key.shape[1])
                return [total + part for total, part in zip(sums, parts, strict=True)], own

            # Half precision would ruin sums over so many blocks.
            start = [jnp.zeros(x.shape, jnp.float32) for x in (key, value)]
            sums, stack = jax.lax.scan(one, start, jnp.arange(blocks))
            return joined(stack), *(total.astype(key.dtype) for total in sums), None

        attend.defvjp(lambda *operands: (attend(*operands), operands), backward)
        return keep(attend(query, key, value, given))

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        options = replace(self.options, is_causal=False)  # That is part of the mask.
        return local.by_kernel(self.kernel, query, key, value, mask, self.scale, options)

    def _in_view(self, use: Callable[[Function], Nested], mask: Tensor, columns: int) -> Nested:
        """Hands `use` attention over the narrowest range of keys that has all that are seen."""
        if self.widths == 1:
            return use(functools.partial(self._masked, mask=mask))
        mask = jnp.broadcast_to(mask, (*mask.shape[:3], columns))
        seen = mask.any((0, 1, 2)) | ~mask.any(-1).all()  # A row that sees none averages them all.
        first, end = jnp.argmax(seen), columns - jnp.argmax(seen[::-1])
        step = view_step(columns, self.widths, max(mask.shape[2], 2))
        lengths = np.minimum(np.arange(step, columns + step, step), columns).tolist()

        def over(length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cut = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=length
            )
            return self._masked(query, cut(key, axis=1), cut(value, axis=1), cut(mask, axis=3))

        branches = [functools.partial(use, functools.partial(over, length)) for length in lengths]
        return jax.lax.switch((end - first - 1) // step, branches)
