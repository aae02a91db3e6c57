"""What XLA's GPU compiler makes of our steps. These tests fail if it is not installed."""

import contextlib
import json
import re
from importlib import metadata

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.compile_only import fully_sharded, on_gpus, shaped, wide
from keras_dist.backends.jax import gpus
from keras_dist.core.chips import GPUS
from keras_dist.tools.cli import main

GIB = 2**30


def dry_run(build, x, y, distribution):
    return kd.dry_run(build, x, y, distribution=distribution, verbose=False)


@pytest.mark.slow(but=["a100", "b200", "t4", "rtx5090"])
@pytest.mark.parametrize("name", GPUS)
def test_every_gpu_compiles_and_has_its_own_figures(name):
    x = shaped(8, 64)
    report = dry_run(lambda: wide(64), x, x, fully_sharded(on_gpus(f"{name}-2")))
    advertised = {"a100-40gb": 40, "h200": 141, "b200": 180, "l4": 24, "t4": 16, "l40s": 48}
    advertised |= {"a10g": 24, "rtx3090": 24, "rtx4090": 24, "rtx5090": 32, "rtxpro6000": 96}
    assert report.fits and report.hardware.name == report.compiled_for == name
    assert 0.9 < report.memory_bytes / 0.75 / GIB / advertised.get(name, 80) <= 1.01


@pytest.mark.versions
def test_report_has_the_bytes_and_flops_of_the_step(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    x, kernel = shaped(2**15, 1024), 4 * 1024**2
    report = dry_run(lambda: wide(1024), x, x, fully_sharded(on_gpus()))
    moved = {each.kind: each.bytes for each in report.collectives}
    # The second kernel serves the backward pass too, and may be gathered again for it.
    assert moved["all-gather"] in (2 * kernel, 3 * kernel)
    assert moved["reduce-scatter"] == 2 * kernel and moved["all-reduce"] < kernel / 100
    assert report.flops == pytest.approx(5 * 2 * 2**15 * 1024**2 / 8, rel=0.01)
    assert report.memory_bytes == pytest.approx(0.5 * 79.1 * GIB, rel=0.01)
    assert 0 < report.mfu <= 1
    assert re.search("8 x h100.*50% of the memory of one h100.*MFU", str(report), re.S)


def test_no_weight_gather_crosses_nodes_with_an_extra_data_axis():
    mesh, x, crossing = on_gpus(nodes=2), shaped(2**14, 256), []
    for axes in (
        {"batch_dim_name": "fsdp", "extra_data_axis": "data"},
        {"batch_dim_name": ("data", "fsdp")},
    ):
        report = dry_run(wide, x, x, kd.FullyShardedDataParallel(mesh, **axes))
        crossing.append({each.kind for each in report.collectives if each.crosses_slices})
        assert "crosses nodes" in str(report)
        assert "all-gather" in {each.kind for each in report.collectives}
    assert crossing[0] == {"all-reduce"} and "all-gather" in crossing[1]


def test_updates_of_like_blocks_share_their_kernels():
    def lines_to_compile(depth):
        def build():
            pairs = ([keras.layers.Dense(64, "tanh") for _ in range(2)] for _ in range(depth))
            model = keras.Sequential([keras.Input((64,)), *map(keras.Sequential, pairs)])
            model.compile("adam", "mse")
            return model

        x = shaped(64, 64)
        fsdp = kd.FullyShardedDataParallel(on_gpus(), batch_dim_name="fsdp", remat="full")
        text = dry_run(build, x, x, fsdp).compiled.as_text()
        bodies = re.findall(r"^%fused_.*?\n(.*?)^}", text, re.M | re.S)
        return sum(x.count("\n") for x in {re.sub(r"%\S+|metadata=.*", "", y) for y in bodies})

    assert 0 < lines_to_compile(16) < 1.2 * lines_to_compile(4)


def test_accuracy_over_split_logits_moves_a_few_bytes_for_each_token():
    def classifier(**options):
        head = keras.layers.Dense(4096, use_bias=False, name="head")
        model = keras.Sequential([keras.Input((32, 16)), head])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), **options)
        return model

    def moved(**options):
        layouts = kd.LayoutMap(mesh := kd.DeviceMesh((4, 2), ("a", "b"), kd.gpu_devices("h100-8")))
        layouts[".*head/kernel"] = (None, "b")
        distribution = kd.ModelParallel(mesh, layouts, batch_dim_name="a")
        x, y = shaped(64, 32, 16), shaped(64, 32, dtype="int32")
        report = dry_run(lambda: classifier(**options), x, y, distribution)
        return sum(each.bytes for each in report.collectives)

    assert 0 < moved(metrics=["sparse_categorical_accuracy"]) - moved() <= 16 * 64 * 32 / 4


def test_compiler_options_give_way_to_the_users(monkeypatch):
    def count_of_gathers():
        x = shaped(2**12, 256)
        report = dry_run(wide, x, x, fully_sharded(on_gpus()))
        return sum(each.count for each in report.collectives if each.kind == "all-gather")

    option = "xla_gpu_all_gather_combine_threshold_bytes"
    combined = count_of_gathers()
    with monkeypatch.context() as patch:
        patch.setitem(gpus._OPTIONS, option, 1)
        assert count_of_gathers() > combined
    monkeypatch.setenv("XLA_FLAGS", f"--{option}=1")
    options = gpus.compiler_options(kd.gpu_devices("h100-8")[0], 8)
    assert options and option not in options


def test_command_takes_nodes_an_optimizer_and_adapters(tmp_path, capfd):
    (script := tmp_path / "model.py").write_text("from integration_tests.compile_only import wide")

    def run(*options):
        job = ["--topology", "h100-2", "--nodes", "2", "--batch-shape", "64x256", "--json"]
        assert main(["dry-run", f"{script}:wide", *job, *options]) == 0
        return json.loads(capfd.readouterr().out)

    plain, tuned = run("--optimizer", "lion"), run("--lora", "4")
    assert plain["mesh"] == {"data": 2, "fsdp": 2, "tensor": 1}
    assert plain["optimizer_bytes"] == plain["weight_bytes"] == 2 * 4 * (256**2 // 2 + 256)
    adapters = 2 * 4 * (2 * 256 * 4) // 2
    assert tuned["weight_bytes"] - plain["weight_bytes"] == adapters == tuned["optimizer_bytes"] / 2
    options = (
        "--quantize int8 --lora 32 --lora-targets d1 --optimizer adamw8bit --offload optimizer"
    )
    small, adapters = run(*options.split(), "--microbatches", "2"), 4 * 256 * 32
    assert small["weight_bytes"] - adapters < 0.3 * plain["weight_bytes"]
    assert not small["optimizer_bytes"] and 0.5 * adapters < small["host_bytes"] < 0.6 * adapters


def test_missing_compiler_and_bad_arguments_are_explained(monkeypatch):
    for arguments in (("h100",), ("h300-8",), ("v5e-8",), ("h100-8", 0), ("h100-8", 10**9)):
        with pytest.raises(ValueError, match=r"as in 'h100-8'|num_nodes|more than"):
            kd.gpu_devices(*arguments)
    monkeypatch.setattr(metadata, "entry_points", lambda **_: [])
    with pytest.raises(ImportError, match="`cuda` extra"):
        kd.gpu_devices("h100-8")


def attending(length, groups):
    tokens = keras.Input((length, 16))
    padding = keras.Input((length, length), dtype="bool")
    layer = keras.layers.GroupQueryAttention(8, 4, groups, dtype="mixed_bfloat16")
    model = keras.Model([tokens, padding], layer(tokens, tokens, attention_mask=padding))
    model.compile("sgd", "mse")
    return model


@pytest.mark.slow(but=["h100-4-1025-2-False-True"])
@pytest.mark.filterwarnings("ignore::keras_dist.LayoutWarning")  # One head does not divide.
@pytest.mark.parametrize(
    ("topology", "length", "groups", "is_planned", "by_cudnn"),
    [
        ("h100-4", 32, 1, False, True),
        ("h100-4", 32, 2, True, True),
        ("h100-4", 1025, 2, False, True),
        ("t4-4", 32, 2, False, False),
    ],
)
def test_half_precision_attention_compiles(topology, length, groups, is_planned, by_cudnn):
    mesh = on_gpus(topology, ici_tensor_parallelism=2)
    auto = kd.AutoParallel(mesh, batch_dim_name="fsdp") if is_planned else None
    x = [shaped(2, length, 16), np.ones((2, length, length), bool)]
    report = dry_run(lambda: attending(length, groups), x, x[0], auto or fully_sharded(mesh))
    assert report.fits and ("stands in" in str(report)) == by_cudnn


@pytest.mark.parametrize(
    ("topology", "shape", "said"),
    [
        ("a100-40", "8X64", "a100-40gb-8"),
        ("h100-80", "8,64", "h100-8'"),
        ("l4-2", "8x8,192", "comma"),
    ],
)
def test_command_asks_about_what_is_likely_a_slip(topology, shape, said, capfd):
    with contextlib.suppress(SystemExit):
        assert main(["dry-run", "m.py:f", "--topology", topology, "--batch-shape", shape]) == 2
    assert said in capfd.readouterr().err
