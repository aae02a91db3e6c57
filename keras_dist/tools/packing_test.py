import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import keras_dist as kd


@hypothesis.given(st.lists(st.integers(1, 9), max_size=30))
def test_every_document_is_there_once_with_its_labels_and_weights(sizes):
    documents = [100 * (index + 1) + np.arange(size) for index, size in enumerate(sizes)]
    x, y, weights = kd.pack(iter(documents), 9, weights=[x / 2 for x in documents])
    found = []
    for ids, segments, labels, scales in zip(*x.values(), y, weights, strict=True):
        assert not (ids + labels + scales)[segments == 0].any()
        for own in (segments == n for n in range(1, segments.max() + 1)):
            assert np.ptp(np.flatnonzero(own)) + 1 == own.sum()
            assert labels[own].tolist() == [*ids[own][1:], 0] == (2 * scales[own]).tolist()
            found.append(ids[own].tolist())
    assert sorted(found) == [x.tolist() for x in documents]


def test_rows_are_nearly_full():
    sizes = np.random.default_rng(0).lognormal(5.5, 0.9, 3000).clip(1, 2048).astype(int)
    x, _, weights = kd.pack([np.ones(size, "uint16") for size in sizes], 2048)
    assert (x["segment_ids"] > 0).mean() > 0.99
    assert weights.sum() == sizes.sum() - len(sizes)


@pytest.mark.parametrize(
    ("documents", "weights", "error", "words"),
    [
        ([[1], []], None, ValueError, "index 1 is empty"),
        ([[1], [2], [3] * 5], None, ValueError, "index 2 has 5 tokens, and length is 4"),
        ([[1], [2, 3]], [[1], [1]], ValueError, r"index 1 have shape \(1,\)"),
        ([[1], [2]], [[1]], ValueError, "index 1 has no partner"),
        ([[1], "text"], None, TypeError, "index 1 must be a flat array"),
        ([[0.5]], None, TypeError, "index 0 must be a flat array"),
    ],
)
def test_bad_input_gets_its_index(documents, weights, error, words):
    with pytest.raises(error, match=words):
        kd.pack(documents, 4, weights=weights)
