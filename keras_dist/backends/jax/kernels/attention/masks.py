"""Describing a mask by its structure, so that a kernel can skip what it hides.

Causal, padded, windowed and packed masks all give each query one range of keys. What depends on
positions alone is a `Band`, and is compiled into the kernel. What depends on the batch is derived
while the step runs, together with whether it describes the mask exactly.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.core.types import Tensor

Form: TypeAlias = Literal["band", "lengths", "spans", "segments", "ranges", "dense"]
"""How a kernel gets the batch's part of a mask.

"band": there is none. "lengths": padding at the end. "spans": padding at either end. "segments":
packed documents. "ranges": any range of keys for each query. "dense": a tensor of booleans.
"""


class Band(NamedTuple):
    """How many keys a query sees before and after its own position. None is all of them."""

    left: int | None = None
    right: int | None = None

    def around(self, position: Tensor, start: Tensor, stop: Tensor) -> "Range":
        """The keys that a query sees, among those from `start` up to `stop`."""
        first = start if self.left is None else jnp.maximum(start, position - self.left)
        end = stop if self.right is None else jnp.minimum(stop, position + self.right + 1)
        return Range(first, end)

    def share(self, rows: int, columns: int, tile: int = 1) -> float:
        """Of the scores, those in square tiles that the band touches."""
        tops = np.arange(0, rows, tile)
        first = np.maximum(tops - (rows if self.left is None else self.left), 0) // tile * tile
        end = tops + tile + (columns if self.right is None else self.right)
        return float(
            np.maximum(np.minimum(-(-end // tile) * tile, columns) - first, 0).mean() / columns
        )

    def __str__(self) -> str:
        if self.left is None and self.right in (None, 0):
            return "causal" if self.right == 0 else "full"
        if self.right == 0:
            return f"causal in a window of {(self.left or 0) + 1}"
        return f"in a window from -{self.left or 0} to +{self.right}"


class Range(NamedTuple):
    first: Tensor
    end: Tensor


class Rows(NamedTuple):
    """What each query sees. All three are (batch, heads, rows), and the first two may be 1."""

    first: Tensor
    end: Tensor
    seen: Tensor
    """How many keys. It is -1 where the scores are changed in a way that no mask describes."""


def rows_of(sees: Tensor, columns: int, is_irregular: Tensor = None) -> Rows:
    """It is one reduction, which XLA fuses with the mask's ops. For several it would store that."""

    def joined(a: Sequence[Tensor], b: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]), a[2] + b[2]

    places = jnp.arange(columns, dtype="int32")
    first, end = jnp.where(sees, places, columns), jnp.where(sees, places + 1, 0)
    end = end if is_irregular is None else jnp.where(is_irregular, columns + 1, end)
    parts = tuple(jnp.broadcast_arrays(first, end, sees.astype("int32")))
    first, end, seen = jax.lax.reduce(parts, tuple(map(np.int32, (columns, 0, 0))), joined, [3])
    return Rows(first, jnp.minimum(end, columns), jnp.where(end > columns, -1, seen))


def most_segments(rows: int) -> int:
    """cuDNN is compiled for a number of documents, and keeps statistics for all rows of each."""
    return max(min(rows // 32, 128), 8)


def structure(form: Form, rows: Rows, band: Band, columns: int) -> tuple[Tensor, Tensor]:
    """What a kernel takes for a mask of this form, and whether the mask has it.

    A query that sees no key fits any form: the kernel gives it some, and its result is replaced.
    For "lengths" and "spans" the result is each example's `Range` of keys, for "segments" each
    token's document, counted from 0, and for "ranges" each query's `Range`.
    """
    if form == "dense":
        return None, (rows.seen >= 0).all()
    first, end, seen = (x[:, 0] for x in rows)
    position, is_blind = jnp.arange(seen.shape[1], dtype="int32"), seen == 0
    fits: Tensor = True
    if form == "band":
        found, expected = None, band.around(position, 0, columns)
        fits = jnp.all(expected.first < expected.end)
    elif form == "ranges":
        nearest = jnp.minimum(position, columns - 1)
        found = expected = Range(
            jnp.where(is_blind, nearest, first), jnp.where(is_blind, nearest + 1, end)
        )
    elif form == "segments":
        found, bounds = _segments(first, is_blind)
        expected = band.around(position, *bounds)
        fits = found.max() < most_segments(len(position))
    else:
        stop = jnp.maximum(end.max(-1), 1)
        found = Range(jnp.minimum(first.min(-1), stop - 1) * (form == "spans"), stop)
        expected = band.around(position, found.first[:, None], stop[:, None])
    is_expected = (first == expected.first) & (end == expected.end) & (seen == end - first)
    return found, fits & (is_expected | is_blind).all()


def _segments(first: Tensor, is_blind: Tensor) -> tuple[Tensor, Range]:
    """Each token's document and its bounds. A run of padding is a document of its own."""
    length = first.shape[1]
    position = jnp.arange(length, dtype="int32")
    begins = (first == position) | (is_blind != jnp.roll(is_blind, 1, 1)) | (position == 0)
    start = jax.lax.cummax(jnp.where(begins, position, 0), 1)
    is_last = jnp.roll(begins, -1, 1)
    stop = jax.lax.cummin(jnp.where(is_last, position + 1, length), 1, reverse=True)
    return jnp.cumsum(begins, 1, dtype="int32") - 1, Range(start, stop)
