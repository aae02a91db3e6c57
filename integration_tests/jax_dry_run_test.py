"""Dry runs, against real steps on virtual devices and with the accelerators' compilers."""

import json
import re
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.compile_only import (
    fully_sharded,
    lowered_steps,
    on_gpus,
    on_tpus,
    shaped,
    wide,
)
from integration_tests.parity import (
    KERNEL_RULES,
    ROOT,
    fsdp,
    mesh_of,
    mlp,
    normal,
    rows,
    with_rules,
)
from keras_dist.tools.sample_batch import sample_batch


def test_report_is_of_the_step_that_fit_runs(compiled, capsys):
    x = normal(64, 256)
    report = kd.dry_run(wide, x, x, distribution=fsdp())
    with fsdp().scope():
        model = wide()
    model.fit(x, x, 64, verbose=0)
    dry_step, real = (step.get_compiled_memory_stats() for step in compiled["train_step"])
    assert str(dry_step) == str(real)
    assert model.name == report.model == "sequential"
    assert report.weight_bytes == 2 * 4 * (256 * 256 // 4 + 256) == report.optimizer_bytes / 2
    assert report.model_flops == 5 * 2 * 64 * 256 * 256  # The input needs no gradient.
    assert report.flops == pytest.approx(report.model_flops / 4, rel=0.25)
    gathers = [each for each in report.collectives if each.kind == "all-gather"]
    assert [(each.axes, each.bytes // each.count) for each in gathers] == [(("fsdp",), 4 * 256**2)]
    printed = capsys.readouterr().out
    assert "MFU" not in printed and report.mfu is None
    assert all(
        word in printed
        for word in ("fits", "temporaries", "all-gather", "for 4 x cpu", "this host's memory")
    )


def test_model_that_is_built_by_a_call_allocates_nothing():
    class Huge(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [keras.layers.Dense(2**17) for _ in range(3)]
            self.dropout = keras.layers.Dropout(0.1)

        def call(self, x, training=False):
            for layer in self.stack:
                x = self.dropout(layer(x), training=training)
            return x[:, :4]

    def build():
        model = Huge()
        model(rows(2)[0])
        model.compile("adam", "mse", metrics=["mae"])
        return model

    report = kd.dry_run(build, *rows(7), distribution=fsdp(), verbose=False)
    assert report.weight_bytes > 2 * 2**34 and not report.fits


def test_mistakes_are_explained():
    outside = mlp()
    with pytest.raises(ValueError, match="'mlp/d1/kernel' was made before the dry run"):
        kd.dry_run(lambda: outside, *rows(4), distribution=fsdp())
    assert np.abs(outside.get_weights()[0]).max() > 0
    with pytest.raises(ValueError, match="Do not set a distribution"):
        kd.dry_run(kd.DataParallel().scope()(mlp), *rows(4), distribution=fsdp())
    with pytest.raises(TypeError, match="must be a function"):
        kd.dry_run(outside, *rows(4), distribution=fsdp())
    with pytest.raises(ValueError, match="no compiled step"):
        kd.dry_run(lambda: mlp(run_eagerly=True), *rows(4), distribution=fsdp())


def test_missing_tpu_compiler_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ImportError, match="`tpu` extra"):
        kd.tpu_devices("v4-8")


def test_compile_only_devices_hold_no_model():
    with (
        kd.DataParallel(devices=kd.gpu_devices("h100-4")).scope(),
        pytest.raises(ValueError, match="dry_run"),
    ):
        mlp()


DISTRIBUTIONS = {
    "data parallel": lambda mesh: kd.DataParallel(mesh, batch_dim_name=mesh.axis_names),
    "model parallel": lambda mesh: with_rules(
        KERNEL_RULES,
        kd.DeviceMesh((-1, 2), ("batch", "model"), mesh.devices),
    ),
    "fully sharded": fully_sharded,
    "automatic": lambda mesh: kd.AutoParallel(mesh, batch_dim_name=("data", "fsdp")),
}


def compile_every_step(distribution):
    x, y = rows(16)
    uses = (lambda m: m.fit(x, y), lambda m: m.evaluate(x, y), lambda m: m.predict(x))
    programs = [step.compile().as_text() for step in lowered_steps(mlp, distribution, *uses)]
    names = [program.split(",")[0].split()[1] for program in programs]
    assert names == ["jit_train_step", "jit_test_step", "jit_predict_step"]
    return programs


@pytest.mark.slow(but=["1-data parallel", "1-model parallel", "2-fully sharded", "2-automatic"])
@pytest.mark.versions(only=["2-fully sharded", "2-automatic"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("nodes", [1, 2])
def test_every_step_compiles_for_gpus(nodes, name):
    mesh = on_gpus("h100-8", nodes, ici_tensor_parallelism=2)
    for program in compile_every_step(DISTRIBUTIONS[name](mesh)):
        assert f"num_partitions={8 * nodes}" in program and "operation_queue_id" in program


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("topology", "slices"), [("v4-8", 1), ("v5e-4", 2)])
@pytest.mark.tpu_compiler
def test_every_step_compiles_for_tpus(topology, slices, name):
    mesh = on_tpus(topology, slices, ici_tensor_parallelism=2)
    for program in compile_every_step(DISTRIBUTIONS[name](mesh)):
        assert "T(8,128)" in program or "T(128)" in program


@pytest.mark.tpu_compiler
def test_no_weight_gather_crosses_slices_with_an_extra_data_axis():
    mesh, x = on_tpus("v5e-4", 2), shaped(64, 256)
    crossing = []
    for axes in (
        {"batch_dim_name": "fsdp", "extra_data_axis": "data"},
        {"batch_dim_name": ("data", "fsdp")},
    ):
        report = kd.dry_run(wide, x, x, distribution=kd.FullyShardedDataParallel(mesh, **axes))
        assert ("all-gather", ("fsdp",)) in {(each.kind, each.axes) for each in report.collectives}
        crossing.append(
            {(each.kind, each.axes) for each in report.collectives if each.crosses_slices}
        )
        is_in_text = '_xla_megascale_transfer_type="ALL_GATHER"' in report.compiled.as_text()
        assert is_in_text == (("all-gather", ("data",)) in crossing[-1])
    assert crossing[0] == {("all-reduce", ("data",))}
    assert ("all-gather", ("data",)) in crossing[1]


@pytest.mark.tpu_compiler
def test_plan_that_the_compiler_refuses_is_replaced_by_a_tighter_one():
    # These figures overstate the chip's 16 GiB, and make data parallelism as fast as any plan.
    hardware = kd.Hardware("1024GiB", memory_bandwidth=1e15, flops=1e12, link_bandwidth=1e12)

    def report_at(width):
        auto = kd.AutoParallel(on_tpus("v5e-4"), batch_dim_name="fsdp", hardware=hardware)
        x = shaped(64, width)
        return kd.dry_run(lambda: wide(width), x, x, distribution=auto, verbose=False)

    small, large, huge = map(report_at, (2**13, 2**15, 2**16))
    assert small.weight_bytes >= 2 * 4 * (2**13) ** 2
    assert large.fits and large.peak_bytes < 16 * 2**30
    assert not huge.fits and huge.memory_bytes <= 16 * 2**30 < huge.peak_bytes


@pytest.mark.tpu_compiler
def test_large_products_stay_whole_unless_the_user_sets_that_option(monkeypatch):
    def logits():
        dense = keras.layers.Dense(32000, use_bias=False, dtype="mixed_bfloat16")
        model = keras.Sequential([keras.Input((2048,)), dense])
        model.compile("sgd", "mse")
        return model

    def has_loops():
        distribution = kd.FullyShardedDataParallel(on_tpus("v5e-8"), batch_dim_name="fsdp")
        x, y = shaped(16384, 2048), shaped(16384, 1)
        report = kd.dry_run(logits, x, y, distribution=distribution)
        return " while(" in report.compiled.as_text()

    assert not has_loops()
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_jf_spmd_threshold_for_windowed_einsum_mib=-1")
    assert has_loops()


def test_advice_leaves_out_what_the_model_already_does():
    def thrifty():
        with keras.RematScope():
            return wide(dtype="mixed_bfloat16")

    x = shaped(4096, 256)
    for build, is_advised in ((wide, True), (thrifty, False)):
        auto = kd.AutoParallel(on_gpus("h100-4"), batch_dim_name="fsdp", memory_limit="1MiB")
        advice = " ".join(kd.dry_run(build, x, x, distribution=auto).advice)
        assert "more microbatches" in advice
        assert ("RematScope" in advice) == ("bfloat16" in advice) == is_advised


def test_sample_batch_guesses_no_size():
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    images = keras.Input((None, None, 3), name="images")
    words = keras.layers.Embedding(7, 5)(tokens)
    model = keras.Model([tokens, images], [words, keras.layers.GlobalAveragePooling2D()(images)])
    model.compile("sgd", ["sparse_categorical_crossentropy", "mse"])
    batch = sample_batch(model, (4, 6), None, None, {"images": (4, 8, 9)})[:2]
    assert [x.shape for x in keras.tree.flatten(batch)] == [(4, 6), (4, 8, 9, 3), (4, 6), (4, 3)]
    for shapes, message in (({}, "input 'images' of shape"), ({"pixels": (4,)}, "no input")):
        with pytest.raises(ValueError, match=message):
            sample_batch(model, (4, 6), None, None, shapes)


def test_command_line_tells_a_model_that_is_too_large_from_an_error(tmp_path):
    script = tmp_path / "my model.py"
    script.write_text(
        "from integration_tests.compile_only import wide\n"
        "import keras, keras_dist, os, sys\n"
        "keras.distribution.set_distribution(keras_dist.DataParallel())\n"
        "print('chatter', os.system('echo more'))\n"
        "def quits(): sys.exit()\n"
        "def huge(): return wide(2**16)\n"
    )

    def run(function, shape):
        options = ["--topology", "t4-4", "--batch-shape", shape, "--json"]
        command = [sys.executable, "-m", "keras_dist", "dry-run", f"{script}:{function}", *options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    huge, wrong = run("huge", "8x65536"), run("quits", "8x3")
    assert (huge.returncode, wrong.returncode) == (1, 2), huge.stderr
    assert "exited" in wrong.stderr
    report = json.loads(huge.stdout)
    assert report["overshoot_bytes"] >= (24 - 0.75 * 14.75) * 2**30 and report["advice"]


def test_report_says_what_it_compiled_for_and_advises_on_the_largest_part():
    def dry_run(width, count):
        x = shaped(count, width)
        distribution = kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all")
        distribution.hardware = kd.Hardware("1MiB", 1e9, 1e9, 1e9)
        return kd.dry_run(lambda: wide(width), x, x, distribution=distribution, verbose=False)

    by_rows, by_weights = dry_run(8, 2**18), dry_run(1024, 4)
    assert re.search("compiled for 4 x cpu.*limit is the memory of one custom", str(by_rows), re.S)
    assert "more microbatches" in by_rows.advice[0] and "optimizer" not in str(by_rows.advice)
    assert re.search("Gather less of '.*/d1/kernel'.*slots on the host", str(by_weights.advice[:2]))
