"""Importing and installing the plugin, each in a process of its own."""

import re
import subprocess
import sys
import zipfile

import keras

import keras_dist as kd
from integration_tests.parity import ON_JAX, ROOT, run_python


def test_import_needs_no_keras():
    script = """
        import sys, keras_dist
        loaded = {"keras", "jax", "tensorflow"} & set(sys.modules)
        print(sorted(loaded), "summary" in dir(keras_dist))
    """
    assert run_python(script).strip() == "[] True"


def test_only_compat_imports_keras_internals():
    # import-linter sees another package only as a whole.
    sources = (ROOT / "keras_dist").rglob("*.py")
    users = [path.parent.name for path in sources if "keras.src" in path.read_text()]
    assert users == ["compat"]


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


def test_keras_that_does_not_fit_is_refused_and_left_untouched():
    script = """
        import keras, keras_dist as kd
        del keras.Model.export
        call = keras.layers.Layer.__call__
        try:
            kd.DataParallel()
        except ImportError as error:
            print(error, keras.layers.Layer.__call__ is call)
    """
    assert re.search(r"Model.export.*supports Keras 3\.15 and 3\.16.*True", run_python(script))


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
