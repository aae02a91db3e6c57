"""Writes the files beside it. Run it with the release that they stand for: commit 9286016."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import keras_dist as kd

X = np.linspace(-1, 1, 32, dtype="float32").reshape(8, 4)


def distribution():
    mesh = kd.DeviceMesh((2, 2), ("batch", "model"), kd.list_devices()[:4])
    layout_map = kd.LayoutMap(mesh)
    layout_map[".*wide/kernel"] = (None, "model")
    return kd.ModelParallel(mesh, layout_map, batch_dim_name="batch")


def with_region():
    inputs = keras.Input((4,))
    local = kd.enable_manual_sharding(
        keras.layers.Dense(4, name="wide")(inputs), ("batch", "model")
    )
    total = kd.collectives.all_reduce(local, "model")
    model = keras.Model(inputs, kd.disable_manual_sharding(total, ("batch", None), (None, 2)))
    model.compile("adam", "mse")
    return model


def fit(model, *callbacks):
    options = {"epochs": 2, "shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    model.fit(X, X[:, :2], batch_size=4, **options)


def main(folder):
    kd.use_virtual_devices(4)
    keras.distribution.set_distribution(own := distribution())
    model = with_region()

    def stop(epoch, _):
        if epoch == 1:
            raise InterruptedError

    try:
        backup = keras.callbacks.BackupAndRestore(str(folder / "backup"))
        fit(model, backup, keras.callbacks.LambdaCallback(on_epoch_begin=stop))
    except InterruptedError:
        model.fit(X, X[:, :2], batch_size=4, shuffle=False, verbose=0)
    model.save(folder / "region.keras")
    np.save(folder / "predictions.npy", model.predict(X, verbose=0))
    own.layout_map.save(folder / "layouts.json")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
