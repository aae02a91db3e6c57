"""Meshes ordered for the network, on virtual CPUs and on devices that only compile."""

import numpy as np
import pytest

import keras_dist as kd

jax_only = pytest.mark.backend("jax")


def test_one_process_is_one_slice():
    mesh = kd.HybridMesh.from_parallelism(ici_tensor_parallelism=2)
    assert (mesh.shape, mesh.axis_names) == ((1, 4, 2), ("data", "fsdp", "tensor"))
    assert mesh.devices.ravel().tolist() == kd.list_devices()
    assert kd.HybridMesh((2, -1), (1, 1), ("a", "b")).shape == (2, 4)


@pytest.mark.parametrize(
    ("sizes", "shown"),
    [
        ({"ici_tensor_parallelism": 3}, "8 device.*fsdp=-1, tensor=3"),
        ({"ici_fsdp_parallelism": 4}, "8 device.*fsdp=4"),
        ({"dcn_data_parallelism": 2}, "1 slice.*data=2"),
        ({"ici_data_parallelism": -1}, "at most one is -1"),
    ],
)
def test_sizes_that_do_not_multiply_up(sizes, shown):
    with pytest.raises(ValueError, match=shown):
        kd.HybridMesh.from_parallelism(**sizes)


def hops(first, second):
    return int(np.abs(np.subtract(first.coords, second.coords)).sum())


@jax_only
@pytest.mark.parametrize("slices", [1, 2, 4])
@pytest.mark.parametrize(
    ("topology", "chips"), [("v4-8", 4), ("v5e-8", 8), ("v6e-16", 16), ("v5p-128", 64)]
)
@pytest.mark.tpu_compiler
def test_only_data_crosses_slices_and_tensor_groups_are_neighbours(topology, chips, slices):
    devices = kd.tpu_devices(topology, slices)
    assert len(devices) == chips * slices
    for tensor in (2, 4):
        mesh = kd.HybridMesh.from_parallelism(ici_tensor_parallelism=tensor, devices=devices[::-1])
        assert mesh.shape == (slices, chips // tensor, tensor)
        for index, block in enumerate(mesh.devices):
            assert {getattr(device, "slice_index", 0) for device in block.flat} == {index}
            for group in block:
                assert list(map(hops, group, group[1:])) == [1] * (tensor - 1)


@jax_only
def test_dcn_is_major_and_a_tensor_axis_across_slices_is_reported():
    devices = kd.gpu_devices("h100-4", 2)
    assert kd.HybridMesh.from_parallelism(devices=devices).shape == (2, 4, 1)
    mesh = kd.HybridMesh((4,), (2,), ("fsdp",), devices[::-1])
    assert [device.process_index for device in mesh.devices] == [0] * 4 + [1] * 4
    with pytest.warns(kd.LayoutWarning, match="crosses slices"):
        kd.HybridMesh.from_parallelism(dcn_tensor_parallelism=2, devices=devices)
    mesh = kd.HybridMesh((4, 1), (1, 2), ("a", "b"), devices)
    with pytest.warns(kd.LayoutWarning, match="'b' crosses slices"):
        kd.FullyShardedDataParallel(mesh, batch_dim_name="a", tensor_axis="b")
    with pytest.raises(ValueError, match="equally many"):
        kd.HybridMesh.from_parallelism(devices=devices[:7])


@pytest.mark.backend("tensorflow")
def test_compile_only_devices_need_jax():
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        kd.tpu_devices("v4-8")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        kd.gpu_devices("h100-8")
