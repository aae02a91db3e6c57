"""The arguments that kernels get, against dense masks made with NumPy."""

import hypothesis
import jax
import numpy as np
from hypothesis import strategies as st

from integration_tests.emulated_gpu import cudnn_mask
from keras_dist.backends.jax.kernels.attention import cudnn, masks, splash
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands
from keras_dist.backends.jax.kernels.attention.masks import Band

LENGTH = 12
PLACES = np.arange(LENGTH)
DISTANCE = PLACES[:, None] - PLACES
sides = st.none() | st.integers(0, LENGTH)
bands = st.builds(Band, sides, sides)
cudnn_bands = st.just(Band()) | st.builds(Band, sides, st.just(0))


def pairs(strategy):
    return st.lists(strategy, min_size=2, max_size=2).map(np.array)


def lists(strategy):
    return st.lists(strategy, min_size=LENGTH, max_size=LENGTH)


ends = pairs(st.integers(0, LENGTH))


def dense(band):
    left, right = (LENGTH if side is None else side for side in band)
    return (left >= DISTANCE) & (-right <= DISTANCE)


def between(first, end):
    return (first[..., None] <= PLACES) & (end[..., None] > PLACES)


def documents(ids):
    return (ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0)


def structure(form, mask, band):
    return jax.device_get(masks.structure(form, masks.rows_of(mask[:, None], LENGTH), band, LENGTH))


def as_cudnn_reads(lengths, band):
    kind = "PADDING_CAUSAL" if band.right == 0 else "PADDING"
    window = None if band.left is None else band.left + 1
    return jax.device_get(cudnn_mask((2, LENGTH, LENGTH), kind, window, *lengths)[:2])


def assert_same_where_any_is_seen(actual, mask):
    np.testing.assert_array_equal(actual[mask.any(-1)], mask[mask.any(-1)])


@hypothesis.given(cudnn_bands, ends, st.booleans())
def test_lengths_and_window_give_cudnn_the_padded_mask(band, end, hides_queries):
    is_real = end[:, None] > PLACES
    mask = dense(band) & is_real[:, None] & (is_real[..., None] | (not hides_queries))
    keys, fits = structure("lengths", mask, band)
    sees, is_computed = as_cudnn_reads(cudnn.lengths_of_padding(keys, band, LENGTH), band)
    assert fits and sees.any(-1)[is_computed].all()  # A row with no key would be NaN.
    assert_same_where_any_is_seen(sees, mask)


@hypothesis.given(cudnn_bands, ends, ends)
def test_padding_in_front_is_moved_to_the_end_for_cudnn(band, first, end):
    mask = dense(band) & between(first, end)[:, None]
    keys, fits = structure("spans", mask, band)
    sees, is_computed = as_cudnn_reads(cudnn.lengths_of_padding(keys, band, LENGTH), band)
    assert fits and sees.any(-1)[is_computed].all()
    axes = (0, 1) if band.right == 0 else 1
    moved_back = [np.roll(x, shift, axes) for x, shift in zip(sees, keys.first, strict=True)]
    assert_same_where_any_is_seen(np.stack(moved_back), mask)


@hypothesis.given(bands, pairs(lists(st.integers(1, 6))), ends)
def test_bounds_of_documents_give_the_packed_mask(band, ids, end):
    mask = dense(band) & documents(np.sort(ids) * (end[:, None] > PLACES))
    found, fits = structure("segments", mask, band)
    keys = jax.device_get(band.around(PLACES, *masks.bounds_of_documents(found)))
    assert fits
    assert_same_where_any_is_seen(between(*keys), mask)


@hypothesis.given(bands, ends, ends)
def test_segment_ids_give_splash_the_padded_mask(band, first, end):
    mask = dense(band) & between(first, end)[:, None]
    keys, fits = structure("spans", mask, band)
    call = Call(None, "bfloat16", 8, 8, 1, None, "spans", band)
    x = Operands(None, np.zeros((2, LENGTH)), None, None, None, keys)
    of_rows, of_keys = jax.device_get(splash.segment_ids(call, x, LENGTH, LENGTH + 4))
    sees = of_rows[..., None] == of_keys[:, None]
    assert fits and not sees[..., LENGTH:].any()
    assert_same_where_any_is_seen(sees[..., :LENGTH] & dense(band), mask)


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.sampled_from(["band", "lengths", "spans", "segments", "ranges"]),
    bands,
    pairs(lists(st.integers(0, 2))),
    st.sampled_from([np.sort, np.ones_like, np.copy]),
    st.lists(st.tuples(*[st.integers(0, LENGTH - 1)] * 2), max_size=1),
)
def test_mask_that_is_said_to_fit_is_exactly_the_structure(form, band, ids, arrange, flipped):
    mask = dense(band) & documents(arrange(ids))
    for place in flipped:
        mask[0][place] ^= True
    found, fits = structure(form, mask, band)
    if form == "ranges":
        described = between(*found)
    elif form == "segments":
        described = dense(band) & documents(found + 1)
    else:
        described = dense(band) & (between(*found)[:, None] if found else np.ones_like(mask))
    is_exact = (described == mask)[mask.any(-1)].all()
    assert fits == is_exact


@hypothesis.given(bands, st.sampled_from([1, 2, 4]))
def test_share_counts_the_tiles_that_a_band_touches(band, tile):
    touched = dense(band).reshape(LENGTH // tile, tile, -1, tile).any((1, 3))
    np.testing.assert_allclose(band.share(LENGTH, LENGTH, tile), touched.mean())
