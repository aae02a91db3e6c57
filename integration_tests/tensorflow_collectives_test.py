"""TensorFlow's transfers, by collectives as on accelerators, and by copies between CPUs."""

import itertools
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    assert_same_state,
    fsdp,
    fsdp_2d,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    run_python,
    shards,
    slices_by_device,
    twins,
)
from integration_tests.tensorflow_programs_test import step_of
from keras_dist.backends.tensorflow import variables
from keras_dist.backends.tensorflow.spmd import groups


@pytest.fixture(params=["collectives", "copies"])
def transport(request, monkeypatch):
    monkeypatch.setenv("KERAS_DIST_CPU_SHORTCUTS", str(int(request.param == "copies")))
    groups.failures[False] += 1  # So no earlier program is used again.
    return request.param


only_collectives = pytest.mark.parametrize("transport", ["collectives"], indirect=True)


def collectives_in(program):
    return [node for node in program.definition.node_def if node.op.startswith("Collective")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex128"])
def test_any_change_of_layout_keeps_the_values(dtype, transport):
    devices = np.array(kd.list_devices())[[5, 0, 7, 2, 1, 6, 3, 4]]  # Not in the runtime's order.
    mesh = kd.DeviceMesh((2, 4), ("a", "b"), devices.tolist())
    x = (integers(3, 8, 8) * (1 + 2j if "complex" in dtype else 1)).astype(dtype)
    specs = [(("a", "b"), ()), (("b", "a"), ()), ((), ("b", "a")), (("b",), ("a",)), (("a",), ())]
    tensor = x
    for spec in [*specs, ((), ("b",)), ((), ())]:
        tensor = kd.distribute_tensor(tensor, kd.TensorLayout([own or None for own in spec], mesh))
        held = shards(tensor)
        for name, index in slices_by_device(mesh, x.shape, spec).items():
            np.testing.assert_array_equal(held[name], x[index], strict=True)


def test_training_keeps_one_devices_numbers(transport):
    reference, model = twins(mlp, fsdp_2d())
    assert_fits_alike(reference, model, *rows(12), batch_size=8)
    assert bool(collectives_in(step_of(model, *rows(16)))) == (transport == "collectives")


@only_collectives
def test_devices_run_the_same_collectives_in_one_order(transport):
    with fsdp_2d().scope():
        nodes = collectives_in(step_of(mlp(), *rows(8)))
    by_device = [[node for node in nodes if node.device.endswith(f":{n}")] for n in range(4)]
    assert len({tuple(node.op for node in own) for own in by_device}) == 1
    for own in by_device:
        assert all(f"^{a.name}" in b.input for a, b in itertools.pairwise(own))


@only_collectives
def test_small_gradients_share_an_all_reduce(transport):
    with kd.DataParallel(mesh_of(batch=4)).scope():
        model = mlp("adam", *(keras.layers.Dense(16) for _ in range(10)))
        counts = Counter(node.op for node in collectives_in(step_of(model, *rows(8))))
    assert counts.keys() == {"CollectiveReduceV2"} and counts.total() <= 3 * 4


def test_gpus_get_nccl_and_its_reduce_scatter(monkeypatch):
    monkeypatch.setenv("KERAS_DIST_CPU_SHORTCUTS", "0")
    monkeypatch.setitem(groups.failures, False, 0)
    assert groups.can_use_nccl(["/device:GPU:0"]) and not groups.can_use_nccl(["/device:CPU:0"])
    monkeypatch.setattr(groups, "can_use_nccl", lambda devices: True)
    step = kd.dry_run(mlp, *rows(8), distribution=fsdp(), verbose=False).compiled
    nodes = [node for node in step.node_def if node.op.startswith("Collective")]
    assert {node.attr["communication_hint"].s for node in nodes} == {b"nccl"}
    assert sum(node.op == "CollectiveReduceScatterV2" for node in nodes) == 2 * 4


def test_step_grows_linearly_with_the_devices(transport):
    def size(count):
        with kd.FullyShardedDataParallel(mesh_of(fsdp=count), batch_dim_name="fsdp").scope():
            nodes = step_of(mlp(), *rows(16)).definition.node_def
        return np.array([len(nodes), sum(len(node.input) for node in nodes)])

    two, four, eight = map(size, (2, 4, 8))
    assert (eight - four <= 2.1 * (four - two)).all()


def test_failed_step_names_its_cause_and_training_goes_on(transport, tmp_path):
    def build():
        table = keras.layers.Embedding(8, 8)
        model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(4)])
        model.compile("adam", "mse")
        return model

    reference, model = twins(build, fsdp())
    x, y = integers(8, 8), normal(8, 4)
    for row in range(0, 8, 3):
        with pytest.raises(tf.errors.InvalidArgumentError, match="99"):
            model.train_on_batch(np.where(np.arange(8) == row, 99, x), y)
        assert_close(model.train_on_batch(x, y), reference.train_on_batch(x, y))
    model.save(tmp_path / "model.keras")
    assert_same_state(reference, keras.saving.load_model(tmp_path / "model.keras"))


def test_dry_run_reports_the_real_step_and_allocates_nothing(monkeypatch):
    def build(width=2**15):
        layers = [keras.Input((width,)), keras.layers.Dense(width), keras.layers.Dense(width)]
        model = keras.Sequential(layers)
        model.compile("adam", "mse")
        return model

    def only_described(shard, device, original=variables._variable_holding):
        assert isinstance(shard, tf.TensorSpec)
        return original(shard, device)

    x, kernel = np.ones((8, 2**15), "float32"), 4 * 2**30
    with monkeypatch.context() as patch:
        patch.setattr(variables, "_variable_holding", only_described)
        report = kd.dry_run(build, x, x, distribution=fsdp(remat=None))
    assert report.weight_bytes == 2 * (kernel // 4 + 4 * 2**15) == report.optimizer_bytes // 2
    assert 0 < report.peak_bytes - report.weight_bytes - report.optimizer_bytes < 4 * kernel
    assert report.model_flops == 5 * 2 * 8 * 2**30
    sent = {(use.kind, use.axes): (use.count, use.bytes) for use in report.collectives}
    assert sent["all-gather", ("fsdp",)] == (3, 3 * kernel)
    assert sent["reduce-scatter", ("fsdp",)] == (2, 2 * kernel)


@pytest.mark.slow(but=["12"])
@pytest.mark.parametrize("count", [12, 13])
def test_more_than_ten_devices_keep_their_order(count):
    source = """
        import sys, numpy as np, keras_dist as kd
        kd.use_virtual_devices(n := int(sys.argv[1]))
        mesh, x = kd.DeviceMesh((n,), ("all",)), np.arange(4.0 * n * n).reshape(2 * n, 2 * n)
        moved = x
        for axes in (("all", None), (None, "all"), (None, None)):
            moved = kd.distribute_tensor(moved, kd.TensorLayout(axes, mesh))
        print((moved.numpy() == x).all())
    """
    assert run_python(source, count, KERAS_DIST_CPU_SHORTCUTS="0").strip() == "True"
