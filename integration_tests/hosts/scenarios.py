"""Runs the named scenarios in every process, each beside the same model with no distribution."""

import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import padding_test
from integration_tests.context_test import text, transformer
from integration_tests.experts_test import dense_and_sparse
from integration_tests.parity import (
    KERNEL_RULES,
    ON_JAX,
    assert_close,
    assert_fits_alike,
    assert_same_state,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    shard_shape,
    shards,
    twins,
    with_rules,
)
from keras_dist.backends import backend
from keras_dist.core import scores
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import is_offloaded

X, Y = rows(19)
FOLDER = Path(os.environ.get("SHARED_FOLDER", "."))


def model_parallel(**options):
    """The model axis spans the processes, and the batch axis is not the first."""
    return with_rules(KERNEL_RULES, mesh_of(model=2, batch=2), **options)


def fully_sharded(**options):
    mesh = kd.HybridMesh.from_parallelism()
    assert mesh.shape[0] == kd.num_processes()
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", **options
    )


def automatic(**options):
    layout_map = kd.LayoutMap(mesh := mesh_of(model=2, batch=2))
    layout_map[".*d1/kernel"] = (None, "model")
    return kd.AutoParallel(mesh, batch_dim_name="batch", layout_map=layout_map, **options)


DISTRIBUTIONS = {each.__name__: each for each in (model_parallel, fully_sharded, automatic)}


class Batches(keras.utils.PyDataset):
    def __init__(self, x=X, y=Y, size=8, **options):
        super().__init__(**options)
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, index):
        return tuple(a[index * self.size : (index + 1) * self.size] for a in (self.x, self.y))


def tf_data():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y))


def sources(distribution):
    reference, model = twins(lambda: mlp("adam", keras.layers.BatchNormalization()), distribution())
    assert_fits_alike(reference, model, X, Y, batch_size=8, validation_data=(X, Y))
    assert_fits_alike(reference, model, Batches())
    assert_fits_alike(reference, model, tf_data().batch(8))
    assert_close(model.predict(Batches(), verbose=0), reference.predict(X, 8, verbose=0))
    assert_close(model.train_on_batch(X[:8], Y[:8]), reference.train_on_batch(X[:8], Y[:8]))
    assert_close(model(X[:4]), reference(X[:4]))
    assert np.prod(shard_shape(model.weights[0])) < 8 * 16


def lean_step(distribution):
    def build():
        inner = [keras.layers.Dense(8, "tanh") for _ in range(4)]
        model = keras.Sequential([keras.Input((128, 8)), *inner, keras.layers.Dense(4096)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
        return model

    reference, model = twins(build, distribution(remat="full", memory_limit="1GiB"))
    x, y = normal(9, 128, 8), integers(4096, 9, 128)
    assert_fits_alike(reference, model, x, y, batch_size=9, epochs=2, tolerance=1e-4)
    record = layer_record(model)
    assert record.loss_paths["train"].startswith("fused") and "2 save only" in record.remat_choice


def post_training():
    from integration_tests import own_losses_test as own
    from integration_tests import packed_test

    distribution = fully_sharded(microbatches=2)
    reference, model = twins(lambda: own.Tuned(own.distillation), distribution)
    x, y = np.tile(own.TOKENS, (2, 1)), np.tile(own.LABELS, (2, 1))
    assert_fits_alike(reference, model, x, y, tolerance=1e-4)
    reference, model = twins(lambda: packed_test.packed_lm("Llama", lora=True), distribution)
    x, y, weights = kd.pack(packed_test.DOCUMENTS * 5, 16)
    assert_fits_alike(reference, model, x, y, 8, sample_weight=weights, tolerance=2e-4)


def microbatches():
    """The data axis spans the processes, so each keeps its own gradients through the loops."""
    from integration_tests import microbatch_traffic_test as own

    def build():
        inner = keras.layers.Dropout(0.2), keras.layers.SimpleRNN(32), own.Derived()
        return own.sequential((5, 7), *inner)

    x, y = normal(28, 5, 7), normal(28, 32, seed=1)
    assert_fits_alike(*twins(build, fully_sharded(microbatches=2)), x, y, batch_size=16)
    assert_fits_alike(*twins(mlp, automatic(microbatches=2)), X, Y, batch_size=16)
    clipping = twins(own.clipping, fully_sharded(microbatches=2))
    assert_fits_alike(*clipping, normal(28, 32), y, batch_size=16)


def generation():
    from keras_hub.samplers import TopKSampler

    from integration_tests import generation_test as own
    from integration_tests.language_models import batch

    reference, source = twins(own.sharp, fully_sharded())
    with kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all").scope():
        model = own.causal_lm("Llama")
    kd.copy_weights(source, model)
    own.assert_generates_alike(reference, model, batch(3)[0], lambda: TopKSampler(seed=1))
    with pytest.raises(ValueError, match="disagree on the prompts"):
        model.generate(batch(2 + kd.process_id())[0], stop_token_ids=None)


def pipeline():
    from integration_tests import jax_pipeline_test as own

    mesh = kd.HybridMesh.from_parallelism(dcn_data_parallelism=1, dcn_pipeline_parallelism=2)
    options = {"pipeline_axis": "pipeline", "microbatches": 2, "offload": "all"}
    distribution = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", **options)
    reference, model = twins(lambda: own.Stack([own.Block(0.1) for _ in range(3)]), distribution)
    assert_fits_alike(reference, model, *own.tokens(8))
    assert_close(*(m.predict(own.tokens(3)[0], verbose=0) for m in (model, reference)))


def small_gpus():
    """Every weight spans the processes."""
    from integration_tests import quantization_test as own

    offload = "optimizer" if ON_JAX else None
    fsdp = kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all", offload=offload)
    expected, model = twins(mlp, fsdp)
    expected.quantize("int4")
    with pytest.MonkeyPatch.context() as patch:
        assert own.quantized_columns(model, "int4", patch) == 2 * [(8, 4)] + 2 * [(16, 2)]
    own.assert_same_model(model, expected)
    (reference, model), (_, resumed) = twins(mlp, fsdp), twins(mlp, fsdp)
    assert_fits_alike(reference, model, X, Y, batch_size=8)
    model.save_weights(path := FOLDER / "offloaded.weights.h5")
    resumed.optimizer.build(resumed.trainable_variables)
    resumed.load_weights(path)
    assert_fits_alike(reference, resumed, X, Y, batch_size=8)
    assert all(is_offloaded(x) == ON_JAX for x in resumed.optimizer.variables if x.ndim)


def one_sequence():
    """The context axis spans the processes."""
    mesh = kd.HybridMesh.from_parallelism(dcn_data_parallelism=1, dcn_context_parallelism=2)
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", context_axis="context")
    reference, model = twins(transformer, fsdp)
    x, y, weights = text(2, 24)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scores, "LONG_SCORES", 256)
        assert_fits_alike(reference, model, x, y, sample_weight=weights, epochs=2)
        assert_close(model.predict(x, verbose=0), reference.predict(x, verbose=0))
    own = x[:, 12 * kd.process_id() :][:, :12]
    held = shards(kd.distribute_tensor(x, fsdp.get_data_layout(x.shape)))
    np.testing.assert_array_equal(np.concatenate([held[key] for key in sorted(held)]), own)


def kernel_wrong_in_one_process():
    from integration_tests import emulated_gpu, kernel_cases
    from keras_dist.backends.jax.kernels.attention import choice

    with pytest.MonkeyPatch.context() as patch:
        emulated_gpu.emulate(patch, "cudnn")
        if kd.process_id() == 1:
            broken = [emulated_gpu.Broken(*choice.kernels_for(None), "output")]
            patch.setattr(choice, "kernels_for", lambda _: broken)
        with pytest.warns(kd.LayoutWarning, match="in process 1, its output is off by"):
            path = kernel_cases.check_layer("padded", fully_sharded())
    assert path == "the plain formula, because cuDNN failed its check"


def experts_across():
    mesh = kd.HybridMesh.from_parallelism(dcn_data_parallelism=1, dcn_expert_parallelism=2)
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", expert_axis="expert")
    reference, model = dense_and_sparse(fsdp)
    x, y, _ = text(8, 6)
    x[:4] = 5
    assert_fits_alike(reference, model, x, y, batch_size=4)
    assert shard_shape(model.get_layer("moe_0").up_kernel)[0] == 4


def padded_table():
    mesh = kd.DeviceMesh((-1,), ("fsdp",))
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp")
    reference, model = twins(padding_test.table_model, fsdp)
    assert_fits_alike(reference, model, *padding_test.text(), epochs=2)
    assert shard_shape(model.weights[0]) == (26, 7)


def nested_loops():
    class Looping(keras.layers.Layer):
        def call(self, x):
            def inner(_, x):
                centered = x - keras.ops.mean(x, 0) / 2
                return keras.ops.cond(
                    keras.ops.max(x) > 0.9, lambda: centered / keras.ops.max(x), lambda: x * 2
                )

            fixed = keras.ops.stop_gradient(x)
            x += keras.ops.while_loop(lambda y: keras.ops.max(y) > 0.3, lambda y: y / 2, fixed)
            return keras.ops.fori_loop(0, 2, lambda _, x: keras.ops.fori_loop(0, 3, inner, x), x)

    distribution = kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all")
    assert_fits_alike(*twins(lambda: mlp("adam", Looping()), distribution), X[:8], Y[:8], epochs=2)


def failed_step():
    """TensorFlow's kernels refuse values. The row that fails is on one process's device."""
    import tensorflow as tf

    def with_table():
        table = keras.layers.Embedding(8, 8)
        model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(4)])
        model.compile("adam", "mse")
        return model

    reference, model = twins(with_table, fully_sharded())
    x, y = integers(8, 8), Y[:8]
    for row, method in ((0, model.train_on_batch), (7, model.fit), (7, model.test_on_batch)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="99"):
            method(np.where(np.arange(8) == row, 99, x), y)
        model.save_weights(FOLDER / "failed.weights.h5")
        assert_fits_alike(reference, model, x, y)


def shuffling(distribution):
    """With a rate of zero, the epoch's loss is that of all rows only if each is used once."""
    reference, model = twins(lambda: mlp(keras.optimizers.SGD(0.0)), distribution())
    expected = [reference.evaluate(X, Y, 8, verbose=0)] * 2
    np.random.random(kd.process_id() + 1)
    for data in ((X, Y, 8), (Batches(),), (Batches(workers=2),), (tf_data().shuffle(19).batch(8),)):
        options = {"shuffle": False} if hasattr(data[0], "element_spec") else {}
        assert_close(model.fit(*data, epochs=2, verbose=0, **options).history["loss"], expected)
    with pytest.raises(ValueError, match=r"different batches.*seed"):
        model.fit(tf_data().shuffle(19, seed=kd.process_id()).batch(8), shuffle=False, verbose=0)


def own_parts(distribution):
    reference, model = twins(mlp, distribution(auto_shard_dataset=False))
    own = np.r_[0:4, 8:12] if kd.process_id() == 0 else np.r_[4:8, 12:19]
    expected = reference.fit(X[:16], Y[:16], 8, 2, shuffle=False, verbose=0).history
    with pytest.warns(UserWarning, match=r"unequal numbers of batches \(\[2, 3\]\)"):
        history = model.fit(Batches(X[own], Y[own], 4), epochs=2, shuffle=False, verbose=0).history
    assert_close(history, expected)
    part = slice(0, 5) if kd.process_id() == 0 else slice(5, 8)
    stream = ((X[part], Y[part]) for _ in range(3 + kd.process_id()))
    with pytest.warns(UserWarning, match="unequal numbers|ran out of data"):
        loss = model.evaluate(stream, verbose=0)
    assert_close(loss, reference.evaluate(X[:8], Y[:8], verbose=0))


def files(distribution):
    reference, model = twins(mlp, distribution())
    folder = FOLDER / distribution.__name__
    callbacks = [
        keras.callbacks.ModelCheckpoint(str(folder / "{epoch}.keras")),
        keras.callbacks.CSVLogger(FOLDER / f"{distribution.__name__}.csv", append=True),
    ]
    model.fit(X[:8], Y[:8], shuffle=False, callbacks=callbacks, verbose=2)
    reference.fit(X[:8], Y[:8], shuffle=False, verbose=0)
    model.save_weights(folder / "w.weights.h5")
    assert sorted(os.listdir(folder)) == ["1.keras", "w.weights.h5"]
    assert len((FOLDER / f"{distribution.__name__}.csv").read_text().splitlines()) == 2
    plain = keras.saving.load_model(folder / "1.keras")
    assert_close(plain.optimizer.variables, reference.optimizer.variables)
    with kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all").scope():
        other = keras.saving.load_model(folder / "1.keras")
    other.load_weights(folder / "w.weights.h5")
    assert_fits_alike(reference, other, X[:8], Y[:8])


def presets_and_exports():
    from keras_hub.models import Backbone

    from integration_tests.language_models import batch, causal_lm

    reference, model = twins(lambda: causal_lm("Llama", 1).backbone, fully_sharded())
    model.save_to_preset(str(FOLDER / "preset"))
    assert_close(Backbone.from_preset(str(FOLDER / "preset")).get_weights(), model.get_weights(), 0)
    model.enable_lora(2)
    model.set_weights([x.numpy() + 0.1 * ("lora" in x.name) for x in model.weights])
    model.save_lora_weights(FOLDER / "tuned.lora.h5")
    reference.load_lora_weights(FOLDER / "tuned.lora.h5")
    assert_close(*(x.predict(batch(4)[0], verbose=0) for x in (model, reference)), 1e-4)
    reference, model = twins(mlp, fully_sharded())
    model.export(FOLDER / "served", verbose=False)
    assert (FOLDER / "served/saved_model.pb").stat().st_size
    assert_fits_alike(reference, model, X[:8], Y[:8])


def fit_options():
    reference, model = twins(lambda: mlp(steps_per_execution=2), fully_sharded())
    weights = np.linspace(0, 1, len(X))
    assert_fits_alike(reference, model, X, Y, 4, sample_weight=weights, validation_split=0.15)
    expected = reference.fit(
        iter(Batches(size=4)), steps_per_epoch=2, epochs=2, shuffle=False, verbose=0
    )
    history = model.fit(
        iter(Batches(size=4)),
        steps_per_epoch=2,
        epochs=2,
        shuffle=False,
        verbose=0,
        callbacks=[kd.callbacks.Throughput(1e9)],
    ).history
    assert_close(history["loss"], expected.history["loss"])
    print("rates", history["examples_per_second"], history["mfu"])


def only_own_rows_are_read():
    read = []

    class Watched(np.ndarray):
        def __getitem__(self, index):
            read.extend(np.arange(len(self))[index])
            return np.asarray(self)[index]

    reference, model = twins(mlp, fully_sharded())
    loss = model.evaluate(X[:16].view(Watched), Y[:16], 8, verbose=0)
    assert_close(loss, reference.evaluate(X[:16], Y[:16], 8, verbose=0))
    assert set(read) == set(np.r_[0:4, 8:12] + 4 * kd.process_id())


def loops_and_regions():
    def build():
        layers = keras.layers
        stack = [keras.Input((3,), dtype="int32"), layers.Embedding(8, 4), layers.LSTM(4)]
        model = keras.Sequential([*stack, layers.Dropout(0.3), layers.Dense(4)])
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
        return model

    distribution = kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all")
    assert_fits_alike(*twins(build, distribution), np.arange(24).reshape(8, 3) % 8, Y[:8], epochs=2)
    with distribution.scope():
        local = kd.enable_manual_sharding(keras.ops.cast(x := normal(4, 2), "bfloat16"), ("all",))
        moved = kd.collectives.permute(local, "all", [(i, (i + 1) % 4) for i in range(4)])
        assert_close(kd.disable_manual_sharding(moved, ("all",), (4, 2)), np.roll(x, 1, 0), 1e-2)


def orbax():
    distribution = kd.FullyShardedDataParallel(mesh_of(all=4), batch_dim_name="all")
    reference, model = twins(mlp, distribution)
    callback = keras.callbacks.OrbaxCheckpoint(str(FOLDER.resolve() / "orbax"))
    model.fit(X[:8], Y[:8], shuffle=False, callbacks=[callback], verbose=0)
    reference.fit(X[:8], Y[:8], shuffle=False, verbose=0)
    if ON_JAX:
        assert len(list(FOLDER.glob("orbax/0/pytree/ocdbt.process_*"))) == 2
    with model_parallel().scope():
        other = mlp()
    other.load_weights(str(FOLDER.resolve() / "orbax"))
    assert_fits_alike(reference, other, X[:8], Y[:8])


def backup_of_own_parts():
    def train(folder, stop=None):
        keras.utils.set_random_seed(0)
        with fully_sharded(auto_shard_dataset=False).scope():
            model = mlp("adam", keras.layers.Dropout(0.3))

        class Interrupt(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                if int(self.model.optimizer.iterations.numpy()) == stop:
                    raise InterruptedError

        callbacks = [Interrupt(), keras.callbacks.BackupAndRestore(str(FOLDER / folder), 3)]
        own = slice(8 * kd.process_id(), 8 * kd.process_id() + 8)
        model.fit(X[own], Y[own], 4, 3, verbose=0, callbacks=callbacks, validation_split=0.25)
        return model.get_weights()

    with pytest.raises(InterruptedError):
        train("interrupted", stop=4)
    assert_close(train("interrupted"), train("whole"))


def one_process_stops():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1 and kd.process_id() == 1:
                self.model.stop_training = True

    reference, model = twins(mlp, model_parallel())
    model.fit(X[:16], Y[:16], 4, 3, shuffle=False, verbose=0, callbacks=[Stop()])
    reference.fit(X[:8], Y[:8], 4, shuffle=False, verbose=0)
    assert_same_state(reference, model)


def caught_exit():
    """The launcher's status shows whether it was forgotten."""
    with pytest.raises(SystemExit) as caught:
        sys.exit(2)
    assert caught.value.code == 2


def pickles():
    reference, model = twins(mlp, model_parallel())
    assert_close(pickle.loads(pickle.dumps(model.weights)), reference.weights, 0)


def failed_save():
    _, model = twins(mlp, model_parallel())
    with pytest.raises((FileNotFoundError, RuntimeError), match="folder does not exist"):
        model.save(FOLDER / "missing" / "m.keras")
    model.save(FOLDER / "after a failure.keras")
    assert (FOLDER / "after a failure.keras").exists()


def disagreements():
    index = kd.process_id()
    with pytest.raises(ValueError, match=r"disagree on the mesh.*batch=1.*batch=2"):
        with_rules({}, mesh_of(batch=1 + index, model=4 // (1 + index)))
    with (
        model_parallel().scope(),
        pytest.raises(ValueError, match=r"the model.*\(8, 2\).*\(8, 4\)"),
    ):
        keras.layers.Dense(2 + 2 * index, name="d1").build((None, 8))
    with kd.DataParallel().scope():
        with pytest.raises(ValueError, match="disagree on the model"):
            mlp("adam", keras.layers.Activation(("relu", "gelu")[index])).fit(X, Y, verbose=0)
        with pytest.raises(ValueError, match=r"disagree on the data.*19.*18"):
            mlp().fit(X[index:], Y[index:], verbose=0)
        with pytest.raises(ValueError, match="gives the processes different batches"):
            mlp().train_on_batch(X[index:][:8], Y[:8])
        keras.utils.set_random_seed(index)
        (unbuilt := keras.Sequential([keras.layers.Dense(4, name="late")])).compile("sgd", "mse")
        with pytest.raises(ValueError, match=r"other values in '.*late/kernel'"):
            unbuilt.fit(X, Y, shuffle=False, verbose=0)
        keras.utils.set_random_seed(index)
        with pytest.raises(ValueError, match=r"other values in 'mlp/d1/kernel'.*seed"):
            mlp().fit(X, Y, verbose=0)


def lone_calls(distribution):
    """They fail where the first process lacks shards. With `extra_data_axis` it has them all."""
    reference, model = twins(mlp, distribution())
    path = FOLDER / f"lone {distribution.__name__}.keras"
    if distribution is fully_sharded:
        if kd.process_id() == 0:
            model.save(path)
            assert_close(model.get_weights(), reference.get_weights())
    else:
        fails_alone(lambda: model.save(path), path.with_suffix(".saving"))
        fails_alone(model.get_weights, path.with_suffix(".gathering"))
    assert_fits_alike(reference, model, X[:8], Y[:8])
    assert path.exists() == (distribution is fully_sharded)


def fails_alone(call, given_up):
    """The second process makes the call after the first has given up, and so is in step again."""
    kd.initialize(timeout=1)
    while kd.process_id() and not given_up.exists():
        time.sleep(0.1)
    with pytest.raises(RuntimeError, match=r"did not come within 1 s.*Every process must"):
        call()
    given_up.touch()
    kd.initialize(timeout=float(os.environ["KERAS_DIST_TIMEOUT"]))


def idle_watcher():
    """The store keeps every wait that has timed out, so a long job must make none."""
    store, answers = type(backend().processes), []

    def get(*arguments, original=store.get):
        answers.append(original(*arguments))
        return answers[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "get", get)
        while len(answers) < 2:
            time.sleep(0.1)
    assert None not in answers


def main():
    kd.initialize()
    warnings.simplefilter("error", kd.LayoutWarning)
    print("first draw", np.random.randint(2**30))
    for name in sys.argv[1:]:
        scenario, _, distribution = name.partition(":")
        start = time.monotonic()
        globals()[scenario](*[DISTRIBUTIONS[each] for each in [distribution] if each])
        print(f"passed {name} in {time.monotonic() - start:.0f} s")
        keras.backend.clear_session(free_memory=False)


if __name__ == "__main__":
    main()
