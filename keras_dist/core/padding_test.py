import numpy as np
from hypothesis import given

from keras_dist.core.derived_specs import spread
from keras_dist.core.mesh_test import meshes, placed_shapes, shapes
from keras_dist.core.padding import corner, fit_padded, padded_copy, padding_share, spread_padded
from keras_dist.core.spec import replicated, used_axes


@given(placed_shapes())
def test_padded_shards_side_by_side_start_with_the_array(case):
    mesh, shape, spec = case
    array, stored = np.arange(1, 1 + np.prod(shape)).reshape(shape), mesh.padded_shape(shape, spec)
    joined = np.full(stored, -1)
    for device in mesh.devices:
        own = array[mesh.box(device, shape, spec)]
        joined[mesh.box(device, stored, spec)] = padded_copy(own, mesh.shard_shape(shape, spec))
    np.testing.assert_array_equal(joined[corner(shape)], array)
    assert np.isclose(np.mean(joined == 0), padding_share(mesh, shape, spec))


@given(placed_shapes())
def test_at_most_a_quarter_is_padding(case):
    mesh, shape, asked = case
    spec = fit_padded(mesh, shape, asked)
    assert spec == asked if padding_share(*case) <= 0.25 else not mesh.pads(shape, spec)


@given(meshes(), shapes)
def test_dimension_that_divides_is_preferred(mesh, shape):
    arguments = mesh, shape, replicated(len(shape)), mesh.axis_names
    even, spec = spread(*arguments), spread_padded(*arguments)
    assert spec == even or mesh.count(used_axes(even)) < mesh.count(used_axes(spec))
    assert padding_share(mesh, shape, spec) <= 0.25
