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
"""How the batch-dependent part of a mask is passed to a kernel.

"band": there is none. "lengths": padding at the end. "spans": padding at either end. "segments":
packed documents. "ranges": any range of keys for each query. "dense": a tensor of booleans.
"""


class Band(NamedTuple):
    """How many keys a query sees before and after its own position. None is all of them."""

    left: int | None = None
    right: int | None = None

    def around(self, position: Tensor, start: Tensor, stop: Tensor) -> "Range":
        """Returns the range of keys that a query sees, within `start` to `stop`."""
        first = start if self.left is None else jnp.maximum(start, position - self.left)
        end = stop if self.right is None else jnp.minimum(stop, position + self.right + 1)
        return Range(first, end)

    def share(self, rows: int, columns: int, tile: int = 1) -> float:
        """Returns the fraction of the scores that lie in square tiles touched by the band."""
        tops = np.arange(0, rows, tile)
        first = np.maximum(tops - (rows if self.left is None else self.left), 0) // tile * tile
        end = tops + tile + (columns if self.right is None else self.right)
        end = np.minimum(-(-end // tile) * tile, columns)
        return float(np.maximum(end - first, 0).mean() / columns)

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
    """The keys that each query sees. Fields broadcast to (batch, heads, rows)."""

    first: Tensor
    end: Tensor
    seen: Tensor
    """The number of keys, or -1 where the scores change in a way that no mask describes."""


def rows_of(sees: Tensor, columns: int, is_irregular: Tensor = None) -> Rows:
    """Summarizes a mask's rows in one reduction. With several, XLA would store the mask."""

    def joined(a: Sequence[Tensor], b: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]), a[2] + b[2]

    places = jnp.arange(columns, dtype="int32")
    first, end = jnp.where(sees, places, columns), jnp.where(sees, places + 1, 0)
    end = end if is_irregular is None else jnp.where(is_irregular, columns + 1, end)
    parts = tuple(jnp.broadcast_arrays(first, end, sees.astype("int32")))
    first, end, seen = jax.lax.reduce(parts, tuple(map(np.int32, (columns, 0, 0))), joined, [3])
    return Rows(first, jnp.minimum(end, columns), jnp.where(end > columns, -1, seen))


def structure(form: Form, rows: Rows, band: Band, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the kernel's argument for a mask of this form, and whether the mask fits it.

    A query that sees no key fits any form: the kernel gives it some, and its result is replaced.
    For "lengths" and "spans" the argument is each example's `Range` of keys, for "segments" each
    token's document, counted from 0, and for "ranges" each query's `Range`.
    """
    if form == "dense":
        return None, (rows.seen >= 0).all()
    first, end, seen = (x[:, 0] for x in rows)
    position, is_blind = jnp.arange(seen.shape[1], dtype="int32"), seen == 0
    fits: Tensor = True
    found: Tensor
    if form == "band":
        found, expected = None, band.around(position, 0, columns)
        fits = jnp.all(expected.first < expected.end)
    elif form == "ranges":
        nearest = jnp.minimum(position, columns - 1)
        lowest = jnp.where(is_blind, nearest, first)
        found = expected = Range(lowest, jnp.where(is_blind, nearest + 1, end))
    elif form == "segments":
        # A run of padding counts as a document.
        begins = (first == position) | (is_blind != jnp.roll(is_blind, 1, 1)) | (position == 0)
        found = jnp.cumsum(begins, 1, dtype="int32") - 1
        expected = band.around(position, *bounds_of_documents(found))
    else:
        stop = jnp.maximum(end.max(-1), 1)
        found = Range(jnp.minimum(first.min(-1), stop - 1) * (form == "spans"), stop)
        expected = band.around(position, found.first[:, None], stop[:, None])
    is_expected = (first == expected.first) & (end == expected.end) & (seen == end - first)
    return found, fits & (is_expected | is_blind).all()


def bounds_of_documents(ids: Tensor) -> Range:
    """Returns where each token's document starts and ends."""
    length = ids.shape[1]
    position = jnp.arange(length, dtype="int32")
    begins = (ids != jnp.roll(ids, 1, 1)) | (position == 0)
    start = jax.lax.cummax(jnp.where(begins, position, 0), 1)
    is_last = jnp.roll(begins, -1, 1)
    return Range(start, jax.lax.cummin(jnp.where(is_last, position + 1, length), 1, reverse=True))
