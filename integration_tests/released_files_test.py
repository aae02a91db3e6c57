"""What users stored with release 0.1.0 opens whole."""

import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import assert_close, shard_shape
from integration_tests.released import write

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
