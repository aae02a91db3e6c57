"""Runs every test on eight virtual devices, with the backend that KERAS_BACKEND names."""

import gc
import importlib.util
import os
import sys

from integration_tests.quick_compiles import compile_quickly

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Without these, libtpu asks a cloud metadata server which TPU this machine is.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# TensorFlow's CPU devices then take the path of accelerators. `make sweep` runs both.
os.environ.setdefault("KERAS_DIST_CPU_SHORTCUTS", "0")
if "cuda" not in os.environ["JAX_PLATFORMS"]:
    compile_quickly(os.environ)
# Many tests, and the processes that they start, build the same model. So does the next run.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(sys.prefix, "jax-cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import hypothesis
import keras
import pytest

import keras_dist
from integration_tests.variants import COLLECTED, applies_to, commit_seed, is_marked
from keras_dist.core import scores

keras_dist.use_virtual_devices(8)
gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage.
hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None)
hypothesis.settings.load_profile("quick")

_LONGEST = ("hosts_test.py", "docs_test.py")
_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
collect_ignore_glob = ["*backends/jax/*" if _ON_TENSORFLOW else "*backends/tensorflow/*"]
collect_ignore_glob += ["*/jax_*_test.py" if _ON_TENSORFLOW else "*/tensorflow_*_test.py"]
if _ON_TENSORFLOW:  # These use no backend, so one run is enough.
    collect_ignore_glob += ["keras_dist/core/*", "keras_dist/planner/*"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="only the slow cases")
    parser.addoption("--thorough", action="store_true", help="also run the slow cases")
    parser.addoption("--versions", action="store_true", help="only what CI runs on other versions")
    parser.addoption("--schedulers", action="store_true", help="also under Slurm and Open MPI")
    parser.addoption("--gpu", action="store_true", help="only the tests for GPUs, on real ones")


def pytest_sessionstart(session):
    if not session.config.option.gpu:
        return
    import jax

    try:
        jax.devices("gpu")
    except (RuntimeError, AssertionError) as error:  # JAX asserts, if no platform starts.
        pytest.exit(f"JAX finds no GPU, with JAX_PLATFORMS={jax.config.jax_platforms}. {error}", 1)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Samples were drawn with SEED={commit_seed()}.")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        backend = keras.backend.backend()
        if config.option.gpu:
            return bool(item.get_closest_marker("gpu"))
        if item.get_closest_marker("scheduler") and not config.option.schedulers:
            return False
        if config.option.versions and not is_marked(item, "versions", backend):
            return False
        is_chosen = config.option.thorough or config.option.slow == is_marked(item, "slow", backend)
        return applies_to(item, backend) and is_chosen

    config.stash[COLLECTED] = list(items)
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The longest files go first, so that no worker is left with one at the end.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.name not in _LONGEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu_compiler") and importlib.util.find_spec("libtpu") is None:
        pytest.skip("NOT TESTED: this needs the TPU compiler, and libtpu is not installed.")


@pytest.fixture(autouse=True)
def _fresh_keras():
    yield
    keras.backend.clear_session(free_memory=False)
    # Each full collection would otherwise scan all that earlier tests have left in caches.
    gc.collect()
    gc.freeze()


@pytest.fixture
def mesh():
    return keras_dist.DeviceMesh((2, 2), ("batch", "model"), keras_dist.list_devices()[:4])


@pytest.fixture
def short_is_long(monkeypatch):
    """Attention over 16 tokens then takes the path of long sequences."""
    monkeypatch.setattr(scores, "LONG_SCORES", 256)


@pytest.fixture
def compiled(monkeypatch):
    """The executables that JAX compiles meanwhile, by the name of their function."""
    from jax._src import compiler

    found = {}

    def record(backend, module, *args, original=compiler.compile_or_get_cached, **kwargs):
        executable = original(backend, module, *args, **kwargs)
        name = str(module.operation.attributes["sym_name"]).strip('"').removeprefix("jit_")
        found.setdefault(name, []).append(executable)
        return executable

    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    return found
