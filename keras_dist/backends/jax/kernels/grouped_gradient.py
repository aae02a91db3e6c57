"""A Pallas kernel for Hopper GPUs: each group's `rows.T @ upstream`.

tokamax's kernel for this overwrites registers that a matmul is still reading, so on real sizes its
results are wrong and vary from run to run. Importing JAX's example of one installs a crash handler.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from keras_dist.core.types import Tensor

_TILE, ROWS_AT_ONCE, _STAGES = 128, 64, 3
_SWIZZLE_BYTES = 128


@functools.partial(jax.jit, inline=True)
def grouped_gradient(rows: Tensor, upstream: Tensor, sizes: Tensor) -> Tensor:
    """Takes half precision, rows in a multiple of `ROWS_AT_ONCE`, and widths in one of 128."""
    from jax.experimental import pallas as pl  # noqa: PLC0415  Slow to import.
    from jax.experimental.pallas import mosaic_gpu as gpu  # noqa: PLC0415

    tiling = gpu.TilingTransform((8, _SWIZZLE_BYTES // rows.dtype.itemsize))
    layout = tiling, gpu.SwizzleTransform(_SWIZZLE_BYTES)

    def one_tile(bounds: Any, left: Any, right: Any, result: Any) -> None:
        group, down, across = map(jax.lax.axis_index, ("group", "down", "across"))
        start, end = bounds[group], bounds[group + 1]
        first = start // ROWS_AT_ONCE

        def accumulate(total: Any) -> Tensor:
            def add_rows(step: tuple[Tensor], own: Any, other: Any) -> None:
                top = (first + step[0]) * ROWS_AT_ONCE

                @pl.when((top < start) | (top + ROWS_AT_ONCE > end))
                def zero_other_groups() -> None:
                    places = gpu.broadcasted_iota(jnp.int32, own.shape, 0, layout=gpu.Layout.WGMMA)
                    is_own = (places >= start - top) & (places < end - top)
                    own[...] = own[...] * is_own.astype(own.dtype)
                    gpu.commit_smem()

                gpu.wgmma(total, own.T, other)
                gpu.wgmma_wait(1)

            def blocks(column: Tensor) -> Any:
                shape, place = (ROWS_AT_ONCE, _TILE), lambda step: (first + step, column)
                # A buffer is refilled only after the matmul that reads it has been waited for.
                return gpu.BlockSpec(shape, place, transforms=layout, delay_release=1)

            @pl.when(end > start)
            def add_group() -> None:
                gpu.emit_pipeline(
                    add_rows,
                    grid=(pl.cdiv(end, ROWS_AT_ONCE) - first,),
                    in_specs=[blocks(down), blocks(across)],
                    max_concurrent_steps=_STAGES,
                )(left, right)

            return total[...]

        def store(staged: Any) -> None:
            staged[...] = total.astype(staged.dtype)
            gpu.commit_smem()
            place = group, pl.ds(down * _TILE, _TILE), pl.ds(across * _TILE, _TILE)
            gpu.copy_smem_to_gmem(staged, result.at[place])
            gpu.wait_smem_to_gmem(0, wait_read_only=True)

        total = pl.run_scoped(accumulate, gpu.ACC((_TILE, _TILE), jnp.float32))
        pl.run_scoped(store, gpu.SMEM((_TILE, _TILE), rows.dtype, transforms=layout))

    shape = len(sizes), rows.shape[1], upstream.shape[1]
    kernel = gpu.kernel(
        one_tile,
        out_type=jax.ShapeDtypeStruct(shape, rows.dtype),
        grid=(shape[0], shape[1] // _TILE, shape[2] // _TILE),
        grid_names=("group", "down", "across"),
        kernel_name="grouped_gradient",
        compiler_params=gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Warpgroup),
    )
    bounds = jnp.cumulative_sum(sizes, dtype="int32", include_initial=True)
    return kernel(bounds, rows, upstream)
