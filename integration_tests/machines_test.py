"""GPU machines, TPU VMs and clusters, as far as this machine can be made to look like one."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.hosts_test import ENVIRONMENT, free_address, launch
from integration_tests.parity import ROOT, assert_close, fsdp, mesh_of, mlp, normal, rows
from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.job import Job

on_jax, on_tensorflow = pytest.mark.backend("jax"), pytest.mark.backend("tensorflow")


@on_jax
def test_pod_whose_processes_have_not_joined_is_refused():
    command = [sys.executable, ROOT / "integration_tests/hosts/unjoined_pod.py", free_address()]

    def run(index):
        options = {"capture_output": True, "text": True, "timeout": 300}
        return subprocess.run([*command, index], env=ENVIRONMENT, check=False, **options)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, "01"):
            assert (done.returncode, done.stdout.split()[-1:]) == (0, ["refused"]), done.stderr


@on_jax
@pytest.mark.parametrize("variables", [{}, {"TPU_WORKER_HOSTNAMES": "localhost"}])
def test_single_tpu_vm_asks_no_server(variables, monkeypatch):
    import jax
    from jax._src import cloud_tpu_init
    from jax._src.clusters import cloud_tpu_cluster

    jax.devices()  # With the CPU backend running, nothing below can load libtpu.
    asked = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(str(address)))
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: asked.append(key) or ("", 0))
    for module in (cloud_tpu_init, cloud_tpu_cluster):
        monkeypatch.setattr(module, "running_in_cloud_tpu_vm", True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TPU_")}
    monkeypatch.setattr(os, "environ", environment | variables)
    kd.initialize()
    assert (asked, kd.num_processes()) == ([], 1)


@pytest.mark.slow(but=["4-0,1,2,3-expected0"], on="jax")
@pytest.mark.parametrize(
    ("count", "visible", "expected"),
    [
        (4, "0,1,2,3", ["0", "1", "2", "3"]),
        (2, "4,GPU-a,6,7", ["4,GPU-a", "6,7"]),
        (3, "0,1", None),
    ],
)
def test_launcher_gives_each_process_its_own_gpus(count, visible, expected, tmp_path):
    (script := tmp_path / "a.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
    text, status = launch("-n", count, script, CUDA_VISIBLE_DEVICES=visible)
    if expected is None:
        assert status == 2 and "3 processes cannot share 2 GPU" in text
    else:
        assert sorted(text.splitlines()) == [f"[{i}] {gpus}" for i, gpus in enumerate(expected)]


def test_fsdp_that_shards_nothing_is_reported():
    with pytest.warns(kd.LayoutWarning, match=r"\('fsdp',\) have size 1.*shards no weight"):
        kd.FullyShardedDataParallel(
            mesh_of(data=4, fsdp=1), batch_dim_name="fsdp", extra_data_axis="data"
        )


@pytest.mark.parametrize("ids", ["0", [0, 0], [-1], [], [0.5]])
def test_bad_gpu_numbers_are_refused(ids):
    with pytest.raises((TypeError, ValueError), match="local_device_ids"):
        kd.initialize(local_device_ids=ids)


def test_unknown_chip_is_said_and_a_known_one_has_the_memory_that_it_reports(monkeypatch):
    def planned_for(kind):
        monkeypatch.setattr(backend().devices, "describe", lambda *_: (kind, 30 * 2**30))
        return kd.AutoParallel(mesh_of(all=2), batch_dim_name="all")

    known = planned_for("NVIDIA A100-SXM4-40GB")
    assert (known.hardware.name, known.memory_limit) == ("a100-40gb", 30 * 2**30)
    with pytest.warns(kd.LayoutWarning, match="no figures for the chip 'NVIDIA A40'"):
        planned_for("NVIDIA A40")


def test_bucket_that_cannot_be_reached_is_refused_before_the_first_step(monkeypatch):
    monkeypatch.setattr(compat.files_module.gfile, "_available", False)  # No TensorFlow.
    with fsdp().scope():
        model = mlp()
    before = model.get_weights()
    for callback in (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint):
        with pytest.raises(ValueError, match="TensorFlow"):
            model.fit(*rows(4), callbacks=[callback("gs://bucket/model.keras")])
    assert_close(model.get_weights(), before, 0)


@pytest.mark.versions
def test_argmax_over_split_classes_equals_one_devices():
    x = normal(6, 128).round(0)  # With many ties.
    x[1, [70, 100]], x[2], x[3, 5], x[4] = np.nan, -np.inf, np.inf, np.nan
    x[5], x[5, 3], x[5, 90] = -1, -0.0, 0.0

    def predicted():
        tail = keras.layers.Lambda(lambda x: keras.ops.argmax(x, -1), output_shape=())
        return keras.Sequential([keras.Input((128,)), tail]).predict(x, verbose=0)

    expected = predicted()
    with kd.DataParallel(mesh_of(all=2)).scope():
        np.testing.assert_array_equal(predicted(), expected, strict=True)


@on_tensorflow
def test_host_whose_name_resolves_to_loopback_is_reached_by_its_peer(monkeypatch):
    """Here 127.0.0.2 stands for the first machine's address on the network."""
    from keras_dist.backends.tensorflow.processes import _introduce

    def resolve(host):
        is_first = threading.current_thread() is threading.main_thread()
        return {"node": "127.0.1.1" if is_first else "127.0.0.2", "": "127.0.0.2"}.get(host, host)

    def resolving(function):
        return lambda address, *rest: function((resolve(address[0]), address[1]), *rest)

    monkeypatch.setattr(socket, "gethostbyname", resolve)
    for name in ("create_server", "create_connection"):
        monkeypatch.setattr(socket, name, resolving(getattr(socket, name)))
    first = (f"node:{free_address().partition(':')[2]}",)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(_introduce, Job(first, 2, 1, 1))
        addresses = _introduce(Job(first, 2, 0, 1))
    assert second.result() == addresses and all(each.startswith("node:") for each in addresses)


@on_tensorflow
@pytest.mark.parametrize("asked", ["auto", True])
def test_tensorflow_on_a_gpu_uses_xla_only_when_asked(asked, monkeypatch):
    import tensorflow as tf

    distribution, listed = fsdp(), tf.config.list_physical_devices
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(
        tf.config, "list_physical_devices", lambda kind=None: listed(kind) + [gpu] * (kind != "CPU")
    )
    with distribution.scope():
        model = mlp(jit_compile=asked)
    assert model.jit_compile
    model.evaluate(*rows(4), verbose=0)
    assert model.jit_compile == (asked is True)


@on_tensorflow
def test_tensorflow_reads_a_devices_memory_from_its_allocator():
    from tensorflow.python.client import device_lib

    from keras_dist.backends.tensorflow import devices

    assert devices.memory_limit("CPU") == device_lib.list_local_devices()[0].memory_limit > 0


@on_tensorflow
def test_tensorflow_says_that_it_would_leave_the_accelerators_idle(monkeypatch):
    from keras_dist.backends.tensorflow import devices

    devices._check_no_accelerator_is_idle.cache_clear()
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    with pytest.raises(ValueError, match=r"has a TPU.*KERAS_BACKEND=jax"):
        kd.DataParallel()
    monkeypatch.setenv("KERAS_DIST_NO_TPU", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.warns(UserWarning, match="`tensorflow-cuda` extra"):
        kd.DataParallel()


@on_tensorflow
def test_backup_in_a_remote_file_system_is_restored():
    def losses(epochs):
        keras.utils.set_random_seed(0)
        with fsdp().scope():
            model = mlp()
        backup = keras.callbacks.BackupAndRestore("ram://backup", delete_checkpoint=False)
        return model.fit(*rows(4), epochs=epochs, verbose=0, callbacks=[backup]).history["loss"]

    (first,), (second,) = losses(1), losses(2)
    assert second < first
