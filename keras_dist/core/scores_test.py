import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from keras_dist.core.mesh import Mesh
from keras_dist.core.scores import tiling_for, tiling_for_kernel


def tiling(shape, devices, **options):
    mesh = Mesh((devices,), ("context",), tuple(range(devices)))
    return tiling_for(mesh, ((), (), ("context",)), shape, **options)


@hypothesis.given(
    st.tuples(st.integers(1, 4), st.integers(1, 8), st.integers(1, 9000), st.integers(1, 9000)),
    st.integers(1, 8),
    st.booleans(),
)
def test_tiles_cover_the_scores_evenly(shape, devices, on_cpus):
    own = tiling(shape, devices, on_cpus=on_cpus)
    assert all(new >= old for new, old in zip(own.padded, shape, strict=True))
    assert own.local[2] * own.mesh.count(own.axes[2]) == own.padded[2]
    assert own.local[2] % own.row_tiles == own.local[3] % own.column_tiles == 0


@pytest.mark.parametrize("length", [2**13, 30000, 2**18])
def test_causal_work_is_balanced_and_little_over_half(length):
    own = tiling((1, 32, length, length), 8, on_cpus=False)
    rows, columns = own.padded[2:]
    width = columns // own.column_tiles
    last_rows = np.arange(rows).reshape(own.row_tiles, -1, 8).max(1)
    work = (np.minimum(last_rows, length - 1) // width + 1).sum(0) * width / own.row_tiles
    assert work.max() <= 1.15 * work.mean()
    assert work.mean() <= 0.6 * columns


@hypothesis.given(st.integers(1, 40), st.integers(1, 16), st.integers(1, 9000))
def test_kernel_gets_whole_sequences_unless_most_heads_would_be_padding(heads, devices, length):
    mesh, shape = Mesh((devices,), ("context",), tuple(range(devices))), (1, heads, length, length)
    own = tiling_for_kernel(mesh, ((), (), ("context",)), shape, keeps_rows_split=False)
    assert np.prod(own.local) * own.mesh.count(sum(own.axes, ())) == np.prod(own.padded)
    assert heads <= own.padded[1] <= 2 * heads
    assert own.local[2] == length or devices > 2 * heads
