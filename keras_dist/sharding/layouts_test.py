"""The public mesh, layout and layout map, on real devices."""

import copy
import itertools

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import assert_close, mesh_of, normal, shards


def test_devices():
    assert kd.list_devices() == kd.list_devices("CPU") == [f"cpu:{i}" for i in range(8)]
    assert kd.list_devices("gpu") == []
    with pytest.raises(ValueError, match="abacus"):
        kd.list_devices("abacus")


def test_virtual_devices_too_late():
    kd.list_devices()
    kd.use_virtual_devices(8)
    with pytest.raises(ValueError, match=r"too late.* 8 CPU"):
        kd.use_virtual_devices(4)


@pytest.mark.parametrize("count", [0, 2.0, "4", True])
def test_bad_number_of_virtual_devices(count):
    with pytest.raises((TypeError, ValueError), match="number of virtual devices"):
        kd.use_virtual_devices(count)


def test_mesh():
    mesh = kd.DeviceMesh([2, -1], ["batch", "model"])
    assert (mesh.shape, mesh.axis_names) == ((2, 4), ("batch", "model"))
    assert mesh.devices[1, 0] == "cpu:4"
    assert mesh == keras.distribution.DeviceMesh((2, 4), ("batch", "model"), kd.list_devices())
    assert mesh != kd.DeviceMesh((2, 4), ("batch", "model"), kd.list_devices()[::-1])


@pytest.mark.parametrize(
    ("shape", "devices", "message"),
    [
        ((3, -1), None, r"\(3, -1\) does not fit 8"),
        ((2, 2), None, r"\(2, 2\) does not fit 8"),
        ((1, 2), ["cpu:0", "cpu:0"], "only once"),
        ((1, 2), ["cpu:0", "cpu:9"], "no device 'cpu:9'"),
        ((1, -1), [], "does not fit 0"),
    ],
)
def test_bad_mesh(shape, devices, message):
    with pytest.raises(ValueError, match=message):
        kd.DeviceMesh(shape, ("a", "b"), devices)


def test_axes_are_checked_in_constructors(mesh):
    listed = r"'modle'.*\('batch', 'model'\)"
    with pytest.raises(ValueError, match=listed):
        kd.TensorLayout((None, ("batch", "modle")), mesh)
    with pytest.raises(ValueError, match=listed):
        kd.LayoutMap(mesh)["kernel"] = ("modle",)
    for distribution in (kd.DataParallel, kd.ModelParallel, kd.FullyShardedDataParallel):
        with pytest.raises(ValueError, match=listed):
            distribution(mesh, batch_dim_name="modle")


def test_batch_dim_name_is_never_inferred(mesh):
    for distribution in (kd.ModelParallel, kd.FullyShardedDataParallel):
        with pytest.raises(TypeError, match="batch_dim_name"):
            distribution(mesh)
        with pytest.raises(ValueError, match="never inferred"):
            distribution(mesh, batch_dim_name=None)
    with pytest.raises(ValueError, match="never inferred"):
        kd.DataParallel(mesh)
    assert kd.DataParallel(mesh_of(rows=4)).batch_dim_name == "rows"


def test_meshes_that_differ(mesh):
    with pytest.raises(ValueError, match="differ"):
        kd.ModelParallel(mesh, kd.LayoutMap(mesh_of(batch=4, model=2)), batch_dim_name="batch")


def test_layout_map_is_a_mapping(mesh):
    layout_map = kd.LayoutMap(mesh)
    layout_map[".*/kernel"] = [None, "model"]
    assert "d1/kernel" in layout_map
    assert "zzz" not in layout_map
    assert layout_map["zzz"] is None
    assert layout_map.get("zzz", 1) == 1
    assert layout_map["d1/kernel"] == kd.TensorLayout((None, "model"), mesh)
    assert dict(copy.deepcopy(layout_map)) == dict(layout_map)
    with pytest.raises(ValueError, match="already"):
        layout_map[".*/kernel"] = ("model",)
    del layout_map[".*/kernel"]
    assert not layout_map


@pytest.mark.backend("jax")
def test_partition_spec(mesh):
    from jax.sharding import PartitionSpec

    layout_map = kd.LayoutMap(mesh)
    layout_map["kernel"] = PartitionSpec(("batch", "model"), None)
    assert layout_map["kernel"].axes == (("batch", "model"), None)


def test_every_layout_becomes_every_other():
    mesh = kd.DeviceMesh(
        (2, 3), ("a", "b b"), ["cpu:5", "cpu:1", "cpu:2", "cpu:7", "cpu:4", "cpu:0"]
    )
    array, b = normal(6, 12), "b b"
    tiles = {
        (None, None): lambda i, j: array,
        ("a", None): lambda i, j: np.split(array, 2)[i],
        (b, "a"): lambda i, j: np.split(np.split(array, 3)[j], 2, 1)[i],
        (("a", b), None): lambda i, j: np.split(array, 6)[3 * i + j],
        (None, (b, "a")): lambda i, j: np.split(array, 6, 1)[2 * j + i],
    }
    for before, after in itertools.product(tiles, tiles):
        x = kd.distribute_tensor(array, kd.TensorLayout(before, mesh))
        x = kd.distribute_tensor(x, kd.TensorLayout(after, mesh))
        assert kd.get_layout(x) == kd.TensorLayout(after, mesh)
        held = shards(x)
        for (i, j), device in np.ndenumerate(mesh.devices):
            assert_close(held[int(device[4:])], tiles[after](i, j), 0)
        assert_close(x, array, 0)


def test_tensor_that_does_not_divide(mesh):
    with pytest.warns(kd.LayoutWarning, match=r"\(3, 4\)"):
        x = kd.distribute_tensor(normal(3, 4), kd.TensorLayout(("batch", "model"), mesh))
    assert kd.get_layout(x).axes == (None, "model")
    with pytest.raises(ValueError, match="2 entries"):
        kd.distribute_tensor(normal(4), kd.TensorLayout(("batch", "model"), mesh))
    with pytest.raises(ValueError, match="no mesh"):
        kd.distribute_tensor(normal(4), kd.TensorLayout(("batch",)))


def test_layout_of_what_is_on_no_mesh():
    layout = kd.get_layout(keras.Variable(normal(2, 3)))
    assert (layout.axes, layout.device_mesh) == ((None, None), None)
    with pytest.raises(TypeError, match="symbolic"):
        kd.get_layout(keras.Input((3,)))


def test_distribute_needs_one_of_our_distributions():
    with pytest.raises(ValueError, match="no distribution"):
        kd.distribute(keras.layers.Dense(2))
    with pytest.raises(TypeError, match="Keras model"):
        kd.distribute("model", kd.DataParallel())
