"""Writes the pickles beside it. Run it with each released commit, as in `pickles.py 9286016`.

Each backend writes one file, since those releases cannot pickle a distribution on JAX.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np

import keras_dist as kd

X = np.linspace(-1, 1, 32, dtype="float32").reshape(8, 4)


def build():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, name="wide")])
    model.compile("adam", "mse")
    return model


def layouts():
    mesh = kd.DeviceMesh((2, 2), ("batch", "model"), kd.list_devices()[:4])
    rules = kd.LayoutMap(mesh)
    rules[".*wide/kernel"] = (None, "model")
    with (auto := kd.AutoParallel(mesh, batch_dim_name="batch", layout_map=rules)).scope():
        build().fit(X, X, verbose=0)
    distributions = [
        kd.ModelParallel(mesh, rules, batch_dim_name="batch"),
        kd.FullyShardedDataParallel(
            mesh, batch_dim_name="batch", tensor_axis="model", layout_map=rules
        ),
        auto,
    ]
    hybrid = kd.HybridMesh((2, 2), (1, 1), ("batch", "model"), kd.list_devices()[:4])
    return {"distributions": distributions, "hybrid": hybrid, "warning": kd.LayoutWarning("Text.")}


def others():
    """Those of a dry run need JAX in the first release, which has no experts."""
    found = {"collectives": kd.dry_run(build, X, X, distribution=kd.DataParallel()).collectives}
    if hasattr(kd, "layers"):
        layer = kd.layers.MixtureOfExperts(4, 2, 3)
        found |= {"result": np.asarray(layer(X)), "experts": layer, "load": kd.metrics.ExpertLoad()}
    return found


if __name__ == "__main__":
    kd.use_virtual_devices(4)
    write = layouts if keras.backend.backend() == "tensorflow" else others
    Path(__file__).with_name(f"{write.__name__}_{sys.argv[1]}.pickle").write_bytes(
        pickle.dumps(write())
    )
