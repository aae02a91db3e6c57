"""Packs documents of token ids into rows of one length."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_dist.core.counts import parse_count
from keras_dist.core.export import export


@export
def pack(
    documents: Iterable[Any], length: int, *, weights: Iterable[Any] | None = None
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Packs documents into rows for a `packed` model, so that little of a batch is padding.

    No document is cut. Each goes, the longest first, into the fullest row that has room for it, so
    the same documents always give the same rows.

    Args:
        documents: One array of token ids for each document.
        length: The tokens in a row.
        weights: For each document, a weight for each of its tokens. `weights[i][t]` weighs the
            prediction of token `t`, so a prompt mask is 0 on the prompt and 1 on the answer.

    Returns:
        `x`, `y` and the sample weights, as `fit` takes them. `x` has `"token_ids"`, and
        `"segment_ids"`, which count a row's documents from 1 and are 0 on padding. `y` has the next
        tokens. The weights are 0 on padding and on each document's last token.

    ```python
    x, y, sample_weight = keras_dist.pack([[5, 6, 7], [8, 9], [3, 4, 5, 6]], 6)
    x["segment_ids"]  # [[1, 1, 1, 0, 0, 0], [1, 1, 2, 2, 2, 2]]
    ```
    """
    length = parse_count(length, "length")
    tokens = [_document(each, index, length) for index, each in enumerate(documents)]
    given = None if weights is None else list(weights)
    if given is not None and len(given) != len(tokens):
        raise ValueError(
            f"There are {len(tokens)} documents and {len(given)} arrays of weights, so the one at "
            f"index {min(len(tokens), len(given))} has no partner. Give one for each document."
        )
    rows = _rows_for(list(map(len, tokens)), length)
    ids, segments, labels = (np.zeros((len(rows), length), "int32") for _ in range(3))
    scales = np.zeros(ids.shape, "float32")
    for row, indices in enumerate(rows):
        end = 0
        for segment, index in enumerate(indices, 1):
            own, start = tokens[index], end
            end += len(own)
            ids[row, start:end], segments[row, start:end] = own, segment
            labels[row, start : end - 1] = own[1:]
            scale = 1 if given is None else _weights(given[index], index, len(own))[1:]
            scales[row, start : end - 1] = scale
    return {"token_ids": ids, "segment_ids": segments}, labels, scales


def _document(given: Any, index: int, length: int) -> np.ndarray:
    try:
        own = np.asarray(given)
    except ValueError:  # Its items differ in their lengths.
        own = np.array(None)
    if own.ndim == 1 and not own.size:
        raise ValueError(f"The document at index {index} is empty. Leave it out.")
    if own.ndim != 1 or own.dtype.kind not in "iu":
        raise TypeError(
            f"The document at index {index} must be a flat array of integer token ids, but has "
            f"shape {own.shape} and dtype {own.dtype}. Tokenize each document by itself."
        )
    if len(own) > length:
        raise ValueError(
            f"The document at index {index} has {len(own)} tokens, and length is {length}. "
            "Truncate or split it, or raise length."
        )
    return own


def _weights(given: Any, index: int, size: int) -> np.ndarray:
    if (own := np.asarray(given)).shape != (size,) or own.dtype.kind not in "biuf":
        raise ValueError(
            f"The weights at index {index} have shape {own.shape} and dtype {own.dtype}, but that "
            f"document has {size} tokens. Give one number for each token."
        )
    return own


def _rows_for(sizes: list[int], length: int) -> list[list[int]]:
    """Returns each row's documents by best-fit decreasing, in the order of their indices."""
    rows: list[list[int]] = []
    by_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # Sorted, and only those that some row has.
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if (place := bisect.bisect_left(rooms, sizes[index])) == len(rooms):
            rows.append(row := [])
            room = length
        else:
            row = by_room[room := rooms[place]].pop()
            if not by_room[room]:
                del rooms[place]
        row.append(index)
        if not by_room[room := room - sizes[index]]:
            bisect.insort(rooms, room)
        by_room[room].append(row)
    return sorted(map(sorted, rows))
