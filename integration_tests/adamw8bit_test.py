"""`AdamW8bit` against `AdamW`, and against itself on one device."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    fsdp,
    fsdp_2d,
    integers,
    normal,
    shard_shape,
    twins,
)

X, Y = integers(50, 8, 3), normal(8, 3, 7)


def network(kind=None, dense=False, **options):
    # On TensorFlow, Keras's own Adam treats a lookup's sparse gradient in another way.
    first = (
        [layers.CategoryEncoding(50, "one_hot"), layers.Dense(128)]
        if dense
        else [layers.Embedding(50, 128)]
    )
    stack = [*first, layers.Dense(256, "tanh"), layers.Dense(7)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    model.compile((kind or kd.optimizers.AdamW8bit)(0.001, weight_decay=0.1, **options), "mse")
    return model


def state_bytes(model):
    return sum(v.numpy().nbytes for v in model.optimizer.variables)


@pytest.mark.versions(only=["False"])
@pytest.mark.slow(but=["False"])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_follows_adamw_in_less_than_a_third_of_its_bytes(amsgrad):
    keras.utils.set_random_seed(7)
    exact, small = (network(kind, True, amsgrad=amsgrad) for kind in (keras.optimizers.AdamW, None))
    small.set_weights(start := exact.get_weights())
    for model in (exact, small):
        for _ in range(40):
            model.train_on_batch(X, Y)
    for before, a, b in zip(start, exact.get_weights(), small.get_weights(), strict=True):
        assert np.linalg.norm(a - b) < 0.03 * np.linalg.norm(a - before)
    assert state_bytes(small) < 0.3 * state_bytes(exact)


@pytest.mark.slow(but=[".keras-fsdp"])
@pytest.mark.parametrize("distribution", [fsdp, fsdp_2d])
@pytest.mark.parametrize("kind", [".keras", ".weights.h5", "orbax", "backup"])
def test_it_is_sharded_and_resumes(kind, distribution, tmp_path):
    (reference, model), path = twins(network, distribution()), str(tmp_path / f"saved{kind}")
    savers = {
        "orbax": lambda: keras.callbacks.OrbaxCheckpoint(path, save_on_background=False),
        "backup": lambda: keras.callbacks.BackupAndRestore(path, delete_checkpoint=False),
    }
    saver = savers.get(
        kind, lambda: keras.callbacks.ModelCheckpoint(path, save_weights_only="h5" in kind)
    )
    reference.fit(X, Y, 4, shuffle=False, verbose=0)
    model.fit(X, Y, 4, shuffle=False, verbose=0, callbacks=[saver()])
    assert_close(model.get_weights(), reference.get_weights(), 2e-5)
    for own, theirs in zip(model.optimizer.variables, reference.optimizer.variables, strict=True):
        if "int8" in own.dtype:  # Rounding may tip a code either way.
            assert np.mean(own.numpy() != theirs.numpy()) < 0.01
        if own.ndim == 2 and own.shape[0] == 128:
            assert 4 * np.prod(shard_shape(own)) == np.prod(own.shape)
    with fsdp().scope():
        other = keras.saving.load_model(path) if kind == ".keras" else network()
    if kind == "backup":
        other.fit(X, Y, 4, verbose=0, callbacks=[saver()])
    elif kind != ".keras":
        other.optimizer.build(other.trainable_variables)
        other.load_weights(path)
    assert_close(list(other.optimizer.variables), list(model.optimizer.variables), 0)
