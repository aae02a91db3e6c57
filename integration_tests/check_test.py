"""`keras-dist check`, as a user runs it, and with faults made on purpose."""

import json
import re
import subprocess
import sys

import keras
import pytest

import keras_dist as kd
from integration_tests.hosts_test import ENVIRONMENT
from integration_tests.parity import ON_JAX, ROOT, run_python
from keras_dist.tools.check import comparisons, run
from keras_dist.tools.cli import main

COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute"]


def assert_passes(found, devices, processes):
    assert found["passed"] and not found["remedies"], found
    assert (found["devices"]["count"], found["devices"]["processes"]) == (devices, processes)
    assert found["versions"]["keras"] == keras.__version__
    assert [check["name"] for check in found["checks"]][:5] == COLLECTIVES
    ours, stock, predicted = (found["speed"][x] for x in ("keras_dist", "stock", "dry_run"))
    for side in (ours, stock):
        tokens = side["tokens_per_second"] * side["step_seconds"]
        assert tokens == pytest.approx(128 * side["devices"]) and side["mfu"] > 0
    assert predicted["peak_bytes"] > 0


def alone():
    script = """
        import sys
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *x: None if name in sys.argv[1:] else find(name, *x)
        from keras_dist.tools.cli import main
        sys.exit(main(["check", "--json"]))
    """
    absent = ["keras_hub", *["tensorflow"] * ON_JAX]
    return run_python(script, *absent), 4, 1


def launched():
    command = [sys.executable, "-m", "keras_dist", "launch", "-n", "2", "check", "--json"]
    done = subprocess.run(command, env=ENVIRONMENT, cwd=ROOT, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout, 2, 2


@pytest.mark.slow(only=["launched"], on="jax")
@pytest.mark.slow(on="tensorflow")
@pytest.mark.versions(on="jax")
@pytest.mark.parametrize("start", [alone, launched])
def test_check_passes(start):
    printed, devices, processes = start()
    assert_passes(json.loads(printed), devices, processes)


def test_wrong_collective_and_wrong_step_fail_with_their_remedies(monkeypatch, capfd):
    def one_step(devices, *_, **__):
        sizes = comparisons.Decoder(1, 16, 0, 32, 8)
        options = {"batch_dim_name": "fsdp"}
        mesh = kd.DeviceMesh((-1,), ("fsdp",), devices)
        yield "a step", lambda: comparisons._compare_steps(sizes, mesh, options)

    from keras_dist.training import gradients

    right = gradients.constrain
    monkeypatch.setattr(gradients, "constrain", lambda x, *others: right(x * 1.05, *others))
    monkeypatch.setattr(kd.collectives, "permute", lambda x, *_: x)
    monkeypatch.setattr(comparisons, "train_steps", one_step)
    monkeypatch.setattr(run, "_race", lambda *_, **__: None)
    assert main(["check"]) == 1
    printed = capfd.readouterr().out
    assert re.findall(r"FAIL  ([^:]+)", printed) == ["permute", "a step"]
    assert re.search(r"is off by 5\.0%.*FAIL: 2 of 6.*NCCL_DEBUG.*Do not trust", printed, re.S)


def test_backend_that_is_not_there_is_named(monkeypatch, capfd):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    with pytest.raises(SystemExit, match="2"):
        main(["check"])
    assert "'numpy' is not one of those here" in capfd.readouterr().err


@pytest.mark.backend("jax")
def test_tests_for_gpus_fail_where_there_is_none():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--gpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "JAX finds no GPU" in done.stdout + done.stderr
