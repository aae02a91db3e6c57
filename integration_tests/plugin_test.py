"""Importing and installing the plugin, each in a process of its own."""

import inspect
import io
import pickle
import re
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import boundaries
from integration_tests.parity import ON_JAX, ROOT, run_python


def test_import_needs_no_keras():
    script = """
        import sys, keras_dist, keras_dist.tools.cli
        loaded = {"keras", "jax", "tensorflow"} & set(sys.modules)
        print(sorted(loaded), "summary" in dir(keras_dist))
    """
    assert run_python(script).strip() == "[] True"


@pytest.mark.backend("jax")
@pytest.mark.parametrize(
    ("line", "path", "count"),
    [
        ("variable._value", "model/x.py", 1),
        ("variable._value", "backends/jax/x.py", 1),
        ("variable._value", "compat/x.py", 0),
        ('getattr(model, "_jax_state")', "training/x.py", 1),
        ("from keras.src import backend", "tools/x.py", 1),
        ("class A(keras.distribution.LayoutMap):\n def f(self): self._layout_map", "core/x.py", 1),
        ('keras.backend.backend() != "jax"', "compat/x.py", 1),
        ('name in ("jax", "numpy")', "backends/scopes.py", 1),
    ],
)
def test_lint_finds_a_crossed_boundary(line, path, count):
    assert len(list(boundaries.faults_in(line, path))) == count


def test_every_public_name_resolves_and_is_documented():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert len(kd.__all__) > 12
    for name in kd.__all__:
        assert getattr(kd, name).__doc__
        assert name in manual


def test_without_a_distribution_results_are_bit_identical():
    script = """
        import keras, numpy as np

        def run():
            keras.utils.set_random_seed(0)
            layers = [keras.layers.Dense(8), keras.layers.BatchNormalization()]
            model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dropout(0.2)])
            model.compile("adam", "mse")
            x = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
            losses = model.fit(x, np.tile(x, 2), 8, 2, shuffle=False, verbose=0).history["loss"]
            results = (losses, model.predict(x, verbose=0), *model.get_weights())
            return [np.asarray(result).tobytes() for result in results]

        import keras_dist as kd

        kd.use_virtual_devices(2)
        fit = keras.Model.fit
        stock = run()
        mesh = kd.DeviceMesh((2,), ("batch",))
        print(keras.Model.fit is fit)
        with kd.DataParallel(mesh).scope():
            run()
        print(keras.Model.fit is fit, run() == stock)
    """
    assert run_python(script).split() == ["True", "False", "True"]


def test_another_backend_gets_a_clear_error():
    script = """
        import keras_dist as kd
        for use in (lambda: kd.use_virtual_devices(2), kd.DataParallel):
            try:
                use()
            except ValueError as error:
                print(error)
    """
    assert (
        run_python(script, KERAS_BACKEND="numpy").count("backend is 'numpy'. Set KERAS_BACKEND")
        == 2
    )


def public_objects():
    found = {name: getattr(kd, name) for name in kd.__all__}
    for module in [found.pop(name) for name, x in list(found.items()) if inspect.ismodule(x)]:
        found |= {name: x for name, x in vars(module).items() if not name.startswith("_")}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


_EXAMPLE_NEEDS = {
    "dry_run": [pytest.mark.backend("jax")],
    "packed": [pytest.mark.keras_hub],
    "gpu_devices": [pytest.mark.backend("jax")],
    "tpu_devices": [pytest.mark.backend("jax"), pytest.mark.tpu_compiler],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=_EXAMPLE_NEEDS.get(name, ())) for name in public_objects()]
)
def test_docstring_names_each_argument_and_its_example_runs(name):
    public = public_objects()[name]
    text = inspect.getdoc(public)
    for argument in () if name == "LayoutWarning" else inspect.signature(public).parameters:
        assert re.search(rf"\n    {argument}: |`{argument}`", text), argument
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {"keras": keras, "keras_dist": kd, "np": np})


@pytest.mark.parametrize("name", public_objects())
def test_public_name_is_the_one_in_pickles(name):
    public = public_objects()[name]
    assert re.fullmatch(
        r"keras_dist(\.(callbacks|collectives|layers|metrics|ops|optimizers))?", public.__module__
    )
    assert pickle.loads(pickle.dumps(public)) is public


def test_pickled_objects_name_only_public_classes(mesh):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            assert module == "keras_dist" or not module.startswith("keras_dist"), (module, name)
            return super().find_class(module, name)

    (rules := kd.LayoutMap(mesh))[".*/kernel"] = (None, "model")
    options = {"batch_dim_name": "batch", "layout_map": rules, "remat": "full"}
    for kind in (kd.ModelParallel, kd.FullyShardedDataParallel, kd.AutoParallel):
        (given := kind(mesh, **options)).strict = True
        own = Reader(io.BytesIO(pickle.dumps(given))).load()
        assert (type(own), own.roles, own.rules) == (kind, given.roles, given.rules)
        assert (own.remat, own.strict, own.memory_limit) == ("full", True, given.memory_limit)


def test_wheel_works_outside_the_checkout_with_one_backend(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("keras_dist-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "keras_dist/py.typed" in archive.namelist()
        assert not [name for name in archive.namelist() if name.endswith("_test.py")]
        archive.extractall(tmp_path / "site")
    script = """
        import os, sys
        site, missing = sys.argv[1:]
        os.chdir(site)
        sys.modules[missing] = None
        import keras, numpy as np, keras_dist as kd
        kd.use_virtual_devices(2)
        mesh = kd.DeviceMesh((2,), ("fsdp",))
        distribution = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp")
        keras.distribution.set_distribution(distribution)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model.compile("adam", "mse")
        model.fit(np.ones((4, 4)), np.ones((4, 2)), verbose=0)
        axes = kd.get_layout(model.weights[0]).axes
        print(kd.__file__.startswith(site), keras.backend.backend(), axes)
    """
    printed = run_python(script, tmp_path / "site", "tensorflow" if ON_JAX else "jax")
    assert printed.strip() == f"True {keras.backend.backend()} ('fsdp', None)"
