"""Every call that writes a model's files: on a full disk, and beside files with similar names."""

import contextlib
import resource
import signal

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.language_models import causal_lm
from integration_tests.parity import assert_close, fsdp, mlp, rows, run_python
from integration_tests.variants import slow


def archive(model, path):
    exported = keras.export.ExportArchive()
    exported.track_and_add_endpoint("serve", model, [keras.InputSpec("float32", (None, 8))])
    exported.write_out(path, verbose=False)


def tuned():
    model = causal_lm("Llama", 1, 32)
    model.backbone.enable_lora(8)
    return model


def classifier():
    from keras_hub import models

    return models.BertTextClassifier(models.BertBackbone(64, 1, 2, 16, 16), 4, preprocessor=None)


def gemma():
    return causal_lm("Gemma", 1, 32)


WRITERS = {
    "m.keras": (mlp, lambda model, path: model.save(path)),
    "m.h5": (mlp, lambda model, path: model.save(path)),
    "unzipped": (mlp, lambda model, path: model.save(path, zipped=False)),
    "m.weights.h5": (mlp, lambda model, path: model.save_weights(path)),
    "m.weights.json": (mlp, lambda model, path: model.save_weights(path, max_shard_size=6e-7)),
    "exported": (mlp, lambda model, path: model.export(filepath=path)),
    "archive": (mlp, archive),
    "task.weights.h5": (classifier, lambda model, path: model.save_task_weights(path)),
    "m.lora.h5": (tuned, lambda model, path: model.backbone.save_lora_weights(path)),
    "preset.v2": (tuned, lambda model, path: model.save_to_preset(preset_dir=path)),
    "shards": (tuned, lambda model, path: model.backbone.save_to_preset(path, 3e-5)),
    "safetensors": (gemma, lambda model, path: model.backbone.export_to_transformers(path)),
}
_SLOW = ("m.h5", "unzipped", "archive", "task.weights.h5", "shards", "safetensors")
CASES = [
    pytest.param(x, marks=[*[pytest.mark.keras_hub] * (build is not mlp), *[slow] * (x in _SLOW)])
    for x, (build, _) in WRITERS.items()
]


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past that many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize("name", CASES)
def test_writer_keeps_the_old_files_on_a_full_disk_and_others_always(name, tmp_path, capsys):
    (build, write), path = WRITERS[name], tmp_path / name
    with fsdp().scope():
        model = build()
    write(model, str(path))
    folder = path if path.is_dir() else tmp_path
    others = [folder / x for x in ("m_00500.weights.h5", "model_00500.weights.h5", f"{name}.bak")]
    for other in others:
        other.write_text("someone else's")
    before = contents(tmp_path)
    largest = max(len(x) for x in before.values() if x)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    with pytest.raises(OSError, match=r"too large|space"), full_disk(largest // 2):
        write(model, str(path))
    assert contents(tmp_path) == before
    write(model, str(path))
    after = contents(tmp_path)
    assert after.keys() == before.keys() and after != before
    assert all(other.read_text() == "someone else's" for other in others)
    assert "keras-dist-writing" not in capsys.readouterr().out


@pytest.mark.versions
@pytest.mark.parametrize("background", [True, pytest.param(False, marks=slow)])
def test_orbax_checkpoint_opens_on_one_device_without_keras_dist(background, tmp_path):
    x, y = rows(8)
    with fsdp().scope():
        model = mlp()
    saver = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=background)
    model.fit(x, y, epochs=2, verbose=0, callbacks=[saver])
    script = """
        import sys
        sys.modules["keras_dist"] = None
        import keras
        from numpy.random import default_rng
        x, y = (default_rng(n).normal(size=(8, width)) for n, width in ((1, 8), (2, 4)))
        print(*keras.saving.load_model(sys.argv[1]).fit(x, y, epochs=2, verbose=0).history["loss"])
    """
    found = np.array(run_python(script, tmp_path).split()[-2:], float)
    assert_close(found, np.array(model.fit(x, y, epochs=2, verbose=0).history["loss"]))


class WithoutConfig(keras.layers.Dense):
    def get_config(self):
        raise AttributeError("forgotten")


def repeating():
    return keras.Sequential([keras.layers.Dense(16, name="d")])


@pytest.mark.parametrize(
    ("between", "said"),
    [
        (lambda: [WithoutConfig(16)], "it has no config.*forgotten"),
        (lambda: [keras.Sequential([keras.Input((16,)), repeating()])], None),
    ],
    ids=["no config", "nested"],
)
def test_orbax_says_when_load_model_cannot_open_it_and_keeps_the_weights(between, said, tmp_path):
    with fsdp().scope():
        model, other = mlp("adam", *between()), mlp("adam", *between())
    with pytest.warns(UserWarning, match=said or "would leave out weights"):
        model.fit(*rows(8), verbose=0, callbacks=[keras.callbacks.OrbaxCheckpoint(str(tmp_path))])
    other.load_weights(str(tmp_path))
    assert_close(other.get_weights(), model.get_weights(), 0)


@pytest.mark.backend("tensorflow")
def test_pipeline_that_would_use_stale_weights_is_refused():
    import tensorflow as tf

    model, (x, y) = mlp(), rows(8)
    scaling = keras.layers.Normalization()
    scaling.adapt(x)
    stale, fine = (tf.data.Dataset.from_tensors(x).map(layer) for layer in (model, scaling))
    expected = next(iter(fine))
    kd.distribute(model, fsdp())
    kd.distribute(keras.Sequential([keras.Input((8,)), scaling]), fsdp())
    model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match=r"pipeline uses 'mlp/d.*Make the pipeline again"):
        next(iter(stale))
    assert_close(next(iter(fine)), expected)
