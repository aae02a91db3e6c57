"""What users stored with a released commit opens whole."""

import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import assert_close, shard_shape
from integration_tests.released import pickles, write

FOLDER = Path(write.__file__).parent


def assert_is_the_stored(model):
    assert_close(model.predict(write.X, verbose=0), np.load(FOLDER / "predictions.npy"))
    assert int(model.optimizer.iterations.numpy()) == 4
    assert shard_shape(model.get_layer("wide").kernel) == (4, 2)


@pytest.mark.versions
def test_model_with_a_region():
    with write.distribution().scope():
        assert_is_the_stored(keras.saving.load_model(FOLDER / "region.keras"))


@pytest.mark.versions
def test_backup(tmp_path):
    with write.distribution().scope():
        model = write.with_region()
    backup = shutil.copytree(FOLDER / "backup", tmp_path / "backup")
    write.fit(model, keras.callbacks.BackupAndRestore(str(backup)))
    assert_is_the_stored(model)


@pytest.mark.versions
def test_layout_file(mesh):
    assert kd.LayoutMap.load(FOLDER / "layouts.json", mesh)["wide/kernel"].axes == (None, "model")


@pytest.mark.versions
def test_pickle():
    with write.distribution().scope():
        assert_is_the_stored(pickle.loads((FOLDER / "model.pickle").read_bytes()))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("commit", ["9286016", "91853c8"])
def test_pickled_meshes_and_distributions(commit, mesh):
    stored = pickle.loads((FOLDER / f"layouts_{commit}.pickle").read_bytes())
    assert (type(stored["hybrid"]), stored["hybrid"]) == (kd.HybridMesh, mesh)
    assert type(stored["warning"]) is kd.LayoutWarning
    for distribution in stored["distributions"]:
        assert distribution.abstract_mesh in {mesh.abstract_mesh}
        with pickle.loads(pickle.dumps(distribution)).scope(), distribution.scope():
            model = pickles.build()
        model.fit(pickles.X, pickles.X, verbose=0)
        assert shard_shape(model.weights[0]) == (4, 2)


@pytest.mark.parametrize("commit", ["9286016", "91853c8"])
def test_pickled_collectives_and_experts(commit):
    stored = pickle.loads((FOLDER / f"others_{commit}.pickle").read_bytes())
    assert [(x.kind, x.bytes) for x in stored["collectives"]] == [("all-reduce", 84)]
    if commit == "91853c8":
        assert_close(stored["experts"](pickles.X), stored["result"])
        assert type(stored["load"]) is kd.metrics.ExpertLoad
