"""Guessing a mask's structure while the step is traced, by evaluating it on made-up batches.

The guess only decides which kernels are compiled. Each batch is checked as the step runs.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax.constants import Replay
from keras_dist.backends.jax.kernels.attention.masks import Band, Rows
from keras_dist.backends.jax.kernels.attention.paths import HIDING, Changes
from keras_dist.backends.kernels import Pattern, Scores, Term
from keras_dist.core.types import Tensor

_MOST_BASES, _MOST_SCORES_CHECKED = 16, 2**26
_TWO_DOCUMENTS = 2
"""A probe value that means ones in the first half of the tokens, and twos in the second."""


class Guess(NamedTuple):
    kind: Literal["certain", "fixed", "padded", "packed", "ranges", "other"]
    """The mask's structure. "certain" and "fixed" ignore the batch; "certain" was fully checked."""
    band: Band = Band()


class Prober:
    def __init__(self, leaves: Sequence[Tensor], shape: Sequence[int]) -> None:
        self._leaves, self._replay, (_, _, self._rows, self._columns) = leaves, Replay(), shape
        last, half = self._rows - 1, self._rows // 2
        rows = [0, 1, half // 2, half - 1, half, half + 1, last]
        self._sample = np.unique(np.clip(rows, 0, last))

    def changes(self, scores: Scores) -> Changes:
        added = tuple(filter(self._is_mask, scores.terms))
        biases = tuple(term for term in scores.terms if term not in added)
        fields = {field.name for field in dataclasses.fields(Changes)} & vars(scores).keys()
        return Changes(biases=biases, added_masks=added, **{x: getattr(scores, x) for x in fields})

    def guess(self, changes: Changes) -> Guess:
        patterns = [term.pattern for term in changes.added_masks]
        patterns += [changes.sees] if changes.sees else []
        if not patterns:
            return Guess("certain")
        used, sources = self._used(patterns)
        if jax.eval_shape(changes.mask, list(self._leaves)).shape[1] > 1:
            return Guess("other")
        leaves = (self._leaves[number] for number in used)
        if any(self._is_square(leaf) and self._replay.sources(leaf) for leaf in leaves):
            return Guess("ranges")  # The batch supplies the whole mask.

        def rows_for(values: Sequence[int], sample: np.ndarray = self._sample) -> Rows:
            leaves = self._evaluated(used, dict(zip(map(id, sources), values, strict=True)), sample)
            with jax.core.eval_context():
                found = _rows(changes, leaves, len(sample), self._columns)
                return Rows(*(np.asarray(x)[:, 0] for x in found))

        if not sources:
            is_small = self._rows * self._columns <= _MOST_SCORES_CHECKED
            sample = np.arange(self._rows) if is_small else self._sample
            if (band := self._band(found := rows_for((), sample), sample)) is None:
                return Guess("ranges" if _are_ranges(found) else "other")
            return Guess("certain" if is_small else "fixed", band)
        bands = ((base, self._band(rows_for(base), self._sample)) for base in _bases(sources))
        base, band = next(((base, band) for base, band in bands if band is not None), (None, None))
        if base is None or band is None:
            return Guess("ranges")
        *flipped, halves = map(rows_for, _variations(base))
        if halves.seen.min() < 0:  # Arithmetic on a mask of 0 and 1, which cannot hold ids.
            halves = rows_for(base)
        if not all(map(_are_ranges, (*flipped, halves))):
            return Guess("other")
        half, columns = self._columns // 2, self._columns

        def has(rows: Rows, start: Tensor, stop: Tensor) -> bool:
            first, end = self._ranges(band, self._sample, start, stop)
            return bool((((rows.first == first) & (rows.end == end)) | (rows.seen == 0)).all())

        if not all(has(rows, 0, columns) for rows in flipped):
            return Guess("ranges")
        if has(halves, 0, columns) or has(halves, 0, half):
            return Guess("padded", band)
        is_second = self._sample >= half
        start, stop = half * is_second, np.where(is_second, columns, half)
        is_packed = self._rows == columns and has(halves, start, stop)
        return Guess("packed", band) if is_packed else Guess("ranges")

    def _is_mask(self, term: Term) -> bool:
        used, sources = self._used([term.pattern])
        if any(jnp.issubdtype(x.dtype, jnp.floating) for x in sources):
            return False
        for value in (0, 1) if sources else (0,):
            leaves = self._evaluated(used, dict.fromkeys(map(id, sources), value), self._sample)
            with jax.core.eval_context():
                found = np.asarray(jax.jit(term.of)(leaves), "float32")
            if not ((found == 0) | (found <= HIDING)).all():
                return False
        return True

    def _used(self, patterns: Sequence[Pattern]) -> tuple[set[int], list[Tensor]]:
        """Returns the indices of the leaves that the patterns read, and their batch tensors."""
        used = set().union(*(pattern.leaf_numbers for pattern in patterns))
        found = (x for number in sorted(used) for x in self._replay.sources(self._leaves[number]))
        return used, list({id(x): x for x in found}.values())

    def _evaluated(
        self, used: set[int], values: dict[int, int], sample: np.ndarray
    ) -> list[Tensor]:
        def evaluated(leaf: Tensor) -> Tensor:
            found = self._replay.value(leaf, lambda x: _made_up(x, values[id(x)]))[:1]
            return found[:, :, sample] if found.shape[2] > 1 else found

        return [evaluated(x) if n in used else None for n, x in enumerate(self._leaves)]

    def _is_square(self, leaf: Tensor) -> bool:
        return min(leaf.shape[2:4]) > 1 or leaf.shape[4] >= self._rows * self._columns

    def _ranges(
        self, band: Band, sample: np.ndarray, start: Tensor, stop: Tensor
    ) -> list[np.ndarray]:
        with jax.core.eval_context():
            return list(map(np.asarray, band.around(sample, start, stop)))

    def _band(self, rows: Rows, sample: np.ndarray) -> Band | None:
        """Returns the band that gives these rows, if there is one."""
        first, end = int(rows.first[0, -1]), int(rows.end[0, 0])
        left = self._rows - 1 - first if first else None
        band = Band(left, end - 1 if end < self._columns else None)
        expected = self._ranges(band, sample, 0, self._columns)
        is_same = all((a == b).all() for a, b in zip(rows, expected, strict=False))
        is_proper = rows.seen.min() > 0 and min(side or 0 for side in band) >= 0
        return band if is_same and is_proper and _are_ranges(rows) else None


_rows = jax.jit(Changes.rows, static_argnums=(0, 2, 3))


def _are_ranges(rows: Rows) -> bool:
    return bool(((rows.seen == rows.end - rows.first) | (rows.seen == 0)).all())


def _bases(sources: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    """Yields source values that may give an unpadded batch: masks 1 first, offsets 0 first."""
    choices = [(1, 0) if x.size > 1 else (0, 1) for x in sources]
    return itertools.islice(itertools.product(*choices), _MOST_BASES)


def _variations(base: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for place, value in enumerate(base):
        yield (*base[:place], 1 - value, *base[place + 1 :])
    yield tuple(value * _TWO_DOCUMENTS for value in base)


def _made_up(like: Tensor, value: int) -> np.ndarray:
    along = max((dim for dim, size in enumerate(like.shape) if size > 1), default=None)
    if value != _TWO_DOCUMENTS or along is None:
        return np.broadcast_to(np.asarray(min(value, 1), like.dtype), like.shape)
    halves = 1 + (np.arange(like.shape[along]) >= like.shape[along] // 2)
    halves = halves.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1 - along))
    return np.broadcast_to(halves, like.shape)
