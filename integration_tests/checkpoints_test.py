"""Files that survive a fault, and training that goes on from them, in one process."""

import contextlib
import itertools
import json
import os
import resource
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.hosts.scenarios import Batches, X, Y, tf_data
from integration_tests.parity import (
    MLP_RULES,
    ON_JAX,
    assert_close,
    assert_fits_alike,
    fsdp,
    mesh_of,
    mlp,
    rows,
    run_python,
    shard_shape,
    twins,
    with_rules,
)
from keras_dist.checkpoint import staging


@contextlib.contextmanager
def full_disk():
    """The kernel refuses to let any file grow past this size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def large(last=64):
    with fsdp().scope():
        return keras.Sequential(
            [keras.Input((8,)), keras.layers.Dense(512), keras.layers.Dense(last)]
        )


@pytest.mark.slow(but=["m.weights.h5"], on="tensorflow")
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_bad_file_or_full_disk_changes_nothing(name, tmp_path):
    saved, path = large(), tmp_path / name
    save = saved.save_weights if "weights" in name else saved.save
    save(path)
    whole = path.read_bytes()
    with pytest.raises(OSError, match="too large"), full_disk():
        save(path)
    assert path.read_bytes() == whole and os.listdir(tmp_path) == [name]
    for model, data in ((large(last=32), whole), (large(), whole[: len(whole) // 2])):
        before = model.get_weights()
        path.write_bytes(data)
        with pytest.raises((ValueError, OSError)):
            model.load_weights(path)
        assert_close(model.get_weights(), before, 0)


@pytest.mark.versions
def test_weights_in_several_files(tmp_path):
    saved, model, path = large(), large(), tmp_path / "größe.weights.json"
    saved.save_weights(path, max_shard_size=2**17 / 2**30)
    with pytest.raises(OSError, match="too large"), full_disk():
        model.save_weights(path, max_shard_size=2**17 / 2**30)
    model.load_weights(path)
    assert_close(model.get_weights(), saved.get_weights(), 0)
    assert len(os.listdir(tmp_path)) > 2


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_save_in_several_files_that_stops_at_any_rename_is_the_old_or_the_new(
    scheme, tmp_path, monkeypatch
):
    old, new, loaded, path = large(), large(), large(), tmp_path / "m.weights.json"
    owner, name = (staging, "move") if scheme else (os, "replace")
    rename, seen = getattr(owner, name), set()
    for allowed in itertools.count():
        old.save_weights(f"{scheme}{path}", max_shard_size=2**17 / 2**30)
        renames = itertools.count()

        def failing(*paths, allowed=allowed, renames=renames):
            if next(renames) >= allowed:
                raise KeyboardInterrupt
            rename(*paths)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(owner, name, failing)
            new.save_weights(f"{scheme}{path}", max_shard_size=2**17 / 2**30)
        loaded.load_weights(path)
        is_new = np.array_equal(loaded.get_weights()[0], new.get_weights()[0])
        assert_close(loaded.get_weights(), (new if is_new else old).get_weights(), 0)
        seen.add(is_new)
        if next(renames) <= allowed:
            break
    assert seen == {False, True}
    assert not list(tmp_path.glob("m_*.*.weights.h5"))


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_save_in_shards_touches_only_the_files_of_its_own_index(scheme, tmp_path):
    """The first of the others has the very name that Keras gives to a shard."""
    others = {f"m_{name}.weights.h5" for name in ("00001", "00500", "00002.0123abcd", "best")}
    for name in others:
        (tmp_path / name).write_text(name)
    loaded, path = large(), tmp_path / "m.weights.json"
    for size in (2**17, 2**17, 2**18, 2**17):
        (saved := large()).save_weights(f"{scheme}{path}", max_shard_size=size / 2**30)
        loaded.load_weights(path)
        assert_close(loaded.get_weights(), saved.get_weights(), 0)
        named = set(keras.tree.flatten(json.loads(path.read_text())["weight_map"]))
        assert set(os.listdir(tmp_path)) == {path.name, *named, *others}
        assert (len(named) > 1) == (size == 2**17)
        assert all((tmp_path / name).read_text() == name for name in others)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_remote_path(name, tmp_path):
    saved, model, path = large(), large(), f"file://{tmp_path}/{name}"
    (saved.save if name == "m.keras" else saved.save_weights)(path)
    model.load_weights(path)
    assert_close(model.get_weights(), saved.get_weights(), 0)
    assert os.listdir(tmp_path) == [name]


class Towers(keras.Model):
    """Its weights repeat a path, as CLIP's do."""

    def __init__(self, width=4):
        super().__init__()
        self.towers = [keras.layers.Dense(width, name="same") for _ in range(2)]
        for tower in self.towers:
            tower.build((None, 8))
        self.built = True
        self.compile("adam", "mse")

    def call(self, x):
        return self.towers[0](x) - 2 * self.towers[1](x)


def unnamed():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(4)])
    model.compile("adam", "mse")
    return model


@pytest.mark.slow(but=["Towers"], on="tensorflow")
@pytest.mark.parametrize("build", [Towers, unnamed])
def test_orbax_restores_repeated_paths_and_other_automatic_names(build, tmp_path):
    reference, model = twins(build, fsdp())
    callbacks = [keras.callbacks.OrbaxCheckpoint(str(tmp_path))]
    model.fit(X[:8], Y[:8], shuffle=False, verbose=0, callbacks=callbacks)
    reference.fit(X[:8], Y[:8], shuffle=False, verbose=0)
    with with_rules({".*kernel": (None, "model")}).scope():
        restored, other = build(), Towers(width=6)
    assert restored.optimizer.name != model.optimizer.name
    restored.load_weights(str(tmp_path))
    assert shard_shape(restored.weights[0])[1] == restored.weights[0].shape[1] // 2
    assert_fits_alike(reference, restored, X[:8], Y[:8])
    before = other.get_weights()
    with pytest.raises(ValueError, match="does not fit the model"):
        other.load_weights(str(tmp_path))
    assert_close(other.get_weights(), before, 0)


@pytest.mark.versions
def test_orbax_gives_a_whole_model_and_reads_no_slots_for_an_uncompiled_one(tmp_path, monkeypatch):
    reference, model = twins(mlp, fsdp())
    callbacks = [keras.callbacks.OrbaxCheckpoint(str(tmp_path))]
    model.fit(X[:8], Y[:8], shuffle=False, verbose=0, callbacks=callbacks)
    reference.fit(X[:8], Y[:8], shuffle=False, verbose=0)
    read, restore = [], keras.Model.set_state_tree
    monkeypatch.setattr(keras.Model, "set_state_tree", lambda m, s: read.append(s) or restore(m, s))
    with with_rules(MLP_RULES).scope():
        bare, whole = (keras.saving.load_model(str(tmp_path), compile=c) for c in (False, True))
    assert_close(bare.get_weights(), reference.get_weights())
    assert_fits_alike(reference, whole, X[:8], Y[:8])
    slots = keras.tree.flatten(read[0]["optimizer_variables"])
    assert any(hasattr(slot, "shape") for slot in slots) != ON_JAX


def test_orbax_ignores_a_save_that_was_killed_and_refuses_a_truncated_one(tmp_path):
    script = """
        import os, sys, keras, keras_dist
        keras_dist.use_virtual_devices(4)
        from integration_tests.parity import fsdp, mlp, rows, twins

        def die_at_the_commit(event, arguments):
            if event == "os.rename" and os.path.basename(arguments[1]) == "1":
                os._exit(0)

        sys.addaudithook(die_at_the_commit)
        callbacks = [keras.callbacks.OrbaxCheckpoint(sys.argv[1])]
        twins(mlp, fsdp())[1].fit(*rows(8), epochs=2, shuffle=False, callbacks=callbacks)
        sys.exit("it was not killed")
    """
    run_python(script, tmp_path)
    reference, model = twins(mlp, with_rules(MLP_RULES))
    reference.fit(*rows(8), shuffle=False, verbose=0)
    model.load_weights(str(tmp_path))
    assert_fits_alike(reference, model, *rows(8))
    for file in filter(Path.is_file, tmp_path.glob("0/pytree/**/d/*")):
        os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(ValueError, match="truncated or damaged"):
        model.load_weights(str(tmp_path))
    assert_close(model.get_weights(), reference.get_weights())


class Interrupted(Exception):
    pass


def stream():
    return (batch for _ in range(9) for batch in Batches(X[:16], Y[:16]))


class Reshuffled(Batches):
    def on_epoch_end(self):
        order = np.random.permutation(len(self.x))
        self.x, self.y = self.x[order], self.y[order]

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.normal(size=x.shape).astype(x.dtype), y


SOURCES = {
    "arrays": lambda: {"x": X[:18], "y": Y[:18], "batch_size": 6},
    "tf.data": lambda: {"x": tf_data().shuffle(19, seed=1).batch(6, True), "shuffle": False},
    "unknown length": lambda: {
        "x": tf_data().batch(6, True).filter(lambda *_: True),
        "shuffle": False,
    },
    "PyDataset": lambda: {"x": Reshuffled(X[:18], Y[:18], 6)},
    "workers": lambda: {"x": Batches(X[:18], Y[:18], 6, workers=2)},
    "pass across epochs": lambda: {"x": X[:18], "y": Y[:18], "batch_size": 2, "steps_per_epoch": 3},
    "pass ends epoch": lambda: {"x": X[:16], "y": Y[:16], "batch_size": 4, "steps_per_epoch": 3},
    "steps across passes": lambda: {"x": stream(), "steps_per_epoch": 3, "shuffle": False},
}


def losses(source, folder, freq, stop=None):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)
    with with_rules(MLP_RULES).scope():
        model = mlp("adam", keras.layers.Dropout(0.3))
    found = {}

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            step = int(self.model.optimizer.iterations.numpy())
            if step == stop:
                raise Interrupted
            found[step] = logs["loss"]

    backups = [keras.callbacks.BackupAndRestore(str(folder), freq)] if folder else []
    with pytest.raises(Interrupted) if stop else contextlib.nullcontext():
        model.fit(**SOURCES[source](), epochs=3, verbose=0, callbacks=[Record(), *backups])
    return found


@pytest.mark.slow(
    only=["arrays-epoch-4", "tf.data-4-5", "steps across passes-4-5", "workers-epoch-4"], on="jax"
)
@pytest.mark.slow(but=["arrays-4-5", "tf.data-4-5"], on="tensorflow")
@pytest.mark.versions(only=["arrays-4-5", "arrays-epoch-4"])
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("source", "freq", "first"),
    [
        ("arrays", 4, 5),
        ("arrays", "epoch", 4),
        ("tf.data", 4, 5),
        ("unknown length", 3, 4),
        ("PyDataset", 4, 5),
        ("steps across passes", 4, 5),
        ("pass across epochs", 4, 5),
        ("pass ends epoch", 4, 5),
        ("workers", "epoch", 4),
    ],
)
def test_restart_continues_an_uninterrupted_run(source, freq, first, tmp_path):
    # With workers, stock Keras on JAX repeats the batches that it read ahead to build the model.
    expected = losses(source, tmp_path / "whole" if source == "workers" else None, freq)
    losses(source, tmp_path / "backup", freq, stop=6)
    assert_close(
        losses(source, tmp_path / "backup", freq), {s: expected[s] for s in expected if s >= first}
    )
    assert not (tmp_path / "backup").exists()


@pytest.mark.slow(but=["1"], on="tensorflow")
@pytest.mark.parametrize("epochs", [1, 2])
def test_sigterm_in_an_epochs_last_step_lets_every_callback_end_it(epochs, tmp_path):
    reference, model = twins(mlp, fsdp())
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    saving = keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras"))
    preempt = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
    )
    options = {"x": X[:8], "y": Y[:8], "epochs": epochs, "shuffle": False, "verbose": 0}
    with pytest.raises(SystemExit, match="143"):
        model.fit(**options, callbacks=[preempt, backup, saving])
    assert sorted(os.listdir(tmp_path)) == ["1.keras", "backup"]
    model.fit(**options, callbacks=[backup])
    reference.fit(**options)
    assert_close(model.get_weights(), reference.get_weights())


def test_backup_survives_a_full_disk_and_its_spare_a_damaged_file(tmp_path):
    def fit(epochs):
        keras.utils.set_random_seed(0)
        (model := large(4)).compile("adam", "mse")
        options = {"double_checkpoint": True, "delete_checkpoint": False}
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), **options)
        history = model.fit(X[:8], Y[:8], epochs=epochs, verbose=0, callbacks=[backup])
        return dict(zip(history.epoch, history.history["loss"], strict=True))

    fit(1)
    with pytest.raises(OSError, match="too large"), full_disk():
        fit(2)
    assert list(second := fit(2)) == [1]
    os.truncate(tmp_path / "latest.weights.h5", 1000)
    assert fit(2) == second


def test_saving_removes_what_a_killed_writer_left(tmp_path):
    script = """
        import os, sys
        from keras_dist.runtime.atomic_write import replacing
        with replacing(sys.argv[1]) as staged:
            staged.write_text("half")
            os._exit(0)
    """
    run_python(script, tmp_path / "m.keras")
    assert len(os.listdir(tmp_path)) == 1
    large().save(tmp_path / "m.keras")
    large().save(tmp_path / "new" / "m.h5")
    assert sorted(os.listdir(tmp_path)) == ["m.keras", "new"]


def test_model_and_plan_go_on_training_on_the_other_backend(tmp_path):
    chip = kd.Hardware("1GiB", 1e6, 1e6, 1e7)
    automatic = kd.AutoParallel(mesh_of(batch=2, model=2), batch_dim_name="batch", hardware=chip)
    reference, model = twins(mlp, automatic)
    assert_fits_alike(reference, model, *rows(8))
    model.save(tmp_path / "m.keras")
    automatic.plan.layout_map.save(tmp_path / "plan.json")
    script = """
        import sys, keras, numpy as np, keras_dist as kd
        kd.use_virtual_devices(4)
        from integration_tests.parity import mesh_of, mlp, rows, shard_shape
        folder = sys.argv[1]
        rules = kd.LayoutMap.load(f"{folder}/plan.json", mesh_of(batch=2, model=2))
        with kd.ModelParallel(None, rules, batch_dim_name="batch", strict=True).scope():
            model = mlp()
        kd.get_variable_map(model)  # Builds the optimizer.
        model.load_weights(f"{folder}/m.keras")
        model.fit(*rows(8), shuffle=False, verbose=0)
        np.savez(f"{folder}/weights.npz", *model.get_weights())
        print(list(map(shard_shape, model.weights)))
    """
    printed = run_python(script, tmp_path, KERAS_BACKEND="tensorflow" if ON_JAX else "jax")
    assert printed.strip() == str(list(map(shard_shape, model.weights)))
    reference.fit(*rows(8), shuffle=False, verbose=0)
    assert_close(list(np.load(tmp_path / "weights.npz").values()), reference.get_weights())


def test_backup_of_a_newer_version_is_refused(tmp_path):
    (tmp_path / "keras_dist_state.json").write_text(json.dumps({"version": 2}))
    with fsdp().scope():
        model = mlp()
    before = model.get_weights()
    with pytest.raises(ValueError, match="version 2 is newer"):
        model.fit(X, Y, verbose=0, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))])
    assert all(map(np.array_equal, model.get_weights(), before))
