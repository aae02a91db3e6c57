import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.derived_specs import align_by_size, spread
from keras_dist.core.mesh import Mesh, fill_sizes, parse_axis_names, parse_sizes
from keras_dist.core.spec import replicated, used_axes

shapes = st.lists(st.integers(1, 12), min_size=1, max_size=3).map(tuple)


@st.composite
def meshes(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    return Mesh(shape, tuple("abc"[: len(shape)]), tuple(range(math.prod(shape))))


@st.composite
def placed_shapes(draw):
    mesh, shape = draw(meshes()), draw(shapes)
    dims = {
        name: draw(st.integers(-1, len(shape) - 1))
        for name in draw(st.permutations(mesh.axis_names))
    }
    return mesh, shape, tuple(tuple(n for n in dims if dims[n] == d) for d in range(len(shape)))


@given(placed_shapes())
def test_fitted_shards_are_equal_and_cover_each_element_equally(case):
    mesh, shape, asked = case
    spec = mesh.fit(shape, asked)
    copies = np.zeros(shape, int)
    for device in mesh.devices:
        box = mesh.box(device, shape, spec)
        assert copies[box].shape == mesh.shard_shape(shape, spec)
        copies[box] += 1
    assert (copies == len(mesh.devices) // mesh.count(used_axes(spec))).all()
    if all(size % mesh.count(axes) == 0 for size, axes in zip(shape, asked, strict=True)):
        assert spec == asked


@given(placed_shapes())
def test_shard_order_is_numpys_with_the_first_axis_major(case):
    mesh, _, spec = case
    axes = used_axes(spec)
    order = [mesh.axis_names.index(name) for name in axes]
    rest = [dim for dim in range(len(mesh.shape)) if dim not in order]
    grid = (
        np.reshape(mesh.devices, mesh.shape).transpose(order + rest).reshape(mesh.count(axes), -1)
    )
    for (index, replica), device in np.ndenumerate(grid):
        assert mesh.shard_index(device, axes) == index
        assert mesh.holder(grid[0, replica], axes, index) == device


@given(meshes(), shapes)
def test_spread_takes_the_largest_dimension_that_divides(mesh, shape):
    spec = spread(mesh, shape, replicated(len(shape)), mesh.axis_names)
    assert mesh.fit(shape, spec) == spec
    dividing = [size for size in shape if size % len(mesh.devices) == 0]
    if dividing and len(mesh.devices) > 1:
        assert spec[shape.index(max(dividing))] == mesh.axis_names


def test_spread_parts_axes_that_fit_no_dimension_together():
    mesh = Mesh((2, 3), ("a", "b"), tuple(range(6)))
    assert spread(mesh, (9, 4), replicated(2), ("a", "b")) == (("b",), ("a",))


def test_align_by_size():
    assert align_by_size((1, 4, 6), (8, 4, 6)) == (None, 1, 2)
    assert align_by_size((8,), (8, 8)) == (1,)
    assert align_by_size((8,), (8, 8), from_end=False) == (0,)


@given(shapes, st.data())
def test_open_size_is_recovered(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    assert fill_sizes((*shape[:dim], -1, *shape[dim + 1 :]), math.prod(shape)) == shape
    assert fill_sizes(shape, math.prod(shape) + 1) is None


@pytest.mark.parametrize("shape", [(), (0, 2), (-1, -1), (-2,), (2.0,), (True,), 4, "22", None])
def test_bad_sizes(shape):
    with pytest.raises((TypeError, ValueError), match="The shape"):
        parse_sizes(shape, "The shape")


@pytest.mark.parametrize("names", ["ab", ("a",), ("a", "a"), ("a", ""), ("a", 1), None])
def test_bad_axis_names(names):
    with pytest.raises((TypeError, ValueError), match="names"):
        parse_axis_names(names, 2)
