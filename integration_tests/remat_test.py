"""Rematerialized blocks, against the same model on one device."""

import logging

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    fsdp_2d,
    integers,
    mesh_of,
    normal,
    twins,
)
from keras_dist.core.errors import NoRoomError
from keras_dist.training.remat.blocks import repeated_blocks


class Residual(layers.Layer):
    def __init__(self, gain=1.0, width=16, is_busy=False):
        super().__init__()
        self.gain, self.is_busy, self.supports_masking = gain, is_busy, True
        self.up, self.down = layers.Dense(width, "gelu"), layers.Dense(8)
        if is_busy:
            self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3)

    def call(self, x, mask=None, training=False):
        y = self.up(x)
        if self.is_busy:
            y = self.dropout(self.norm(y, mask=mask))
            self.add_loss(0.1 * ops.mean(y**2) if training else ops.zeros(()))
        return x + self.gain * self.down(y)


def stack(blocks):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(12, 8, mask_zero=True)(tokens)
    for block in blocks:
        x = block(x)
    model = keras.Model(tokens, layers.Dense(2)(x))
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model


def busy():
    return stack([Residual(is_busy=True) for _ in range(3)])


def unlike():
    """The blocks have one class and one config, and compute differently."""
    return stack([Residual(gain) for gain in (1.0, 0.5, 1.0, 0.5, 0.25)])


def tuned():
    model = stack(blocks := [Residual() for _ in range(4)])
    model.layers[1].trainable = blocks[0].trainable = False
    for block in blocks[1:]:
        block.up.enable_lora(2, b_initializer="normal")
        block.down.trainable = False
    return model


def shared():
    return stack([Residual(), Residual()] * 2)


def flat():
    def block(x):
        y = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.1, use_bias=False)(y, y)])
        return x + layers.Dense(8)(layers.Dense(16, "relu")(x))

    return stack([block] * 3)


def chain():
    return stack(
        [layer for _ in range(4) for layer in (layers.Dense(8, "tanh"), layers.Dropout(0.2))]
    )


class Reversing(Residual):
    """Its forward pass is like its siblings', and its gradient is not."""

    def call(self, x):
        @ops.custom_gradient
        def scaled_back(z):
            return z, lambda upstream: upstream * self.gain

        self.inside = self.up(x)
        return x + scaled_back(self.down(self.inside))


class Peeking(layers.Layer):
    def __init__(self):
        super().__init__()
        self.blocks, self.supports_masking = [Reversing(gain) for gain in (1.0, -1.0, 0.5)], True

    def call(self, x):
        for block in self.blocks:
            x = block(x) + block.inside[..., :8]
        return x


class Summing(layers.Layer):
    """It has ops of its own between its blocks."""

    def __init__(self, depth):
        super().__init__()
        self.blocks, self.supports_masking = [Residual() for _ in range(depth)], True
        self.dropout = layers.Dropout(0.2)

    def call(self, first):
        x = first
        for block in self.blocks:
            x = (x + first) * 0.5 + ops.tanh(self.dropout(block(x)))
        return x


def summing(depth=5):
    return stack([Summing(depth)])


def nested(depth=5):
    blocks = [keras.Sequential([Residual(), layers.Dense(8)]) for _ in range(depth)]
    for block in blocks:
        block.supports_masking = True
    return stack(blocks)


def plain(depth):
    return stack([Residual() for _ in range(depth)])


MODELS = [busy, unlike, tuned, shared, flat, chain, summing, nested]
MODELS.append(pytest.param(lambda: stack([Peeking()]), id="peeking"))


def data(rows=10, length=5):
    return integers(12, rows, length), normal(rows, length, 2)


def choice_of(caplog):
    (line,) = (r.getMessage() for r in caplog.records if r.name == "keras_dist")
    return line


@pytest.mark.slow(but=["busy", "unlike"], on="jax")
@pytest.mark.slow(but=["busy"], on="tensorflow")
@pytest.mark.versions(only=["busy"])
@pytest.mark.parametrize("build", MODELS)
def test_full_remat_gives_one_devices_numbers(build, caplog):
    caplog.set_level(logging.INFO, "keras_dist")
    reference, model = twins(build, fsdp_2d(remat="full"))
    assert_fits_alike(reference, model, *data(), batch_size=10, epochs=2, tolerance=1e-4)
    assert "save only their inputs" in choice_of(caplog)


def test_function_selects_layers_of_a_built_model(caplog):
    caplog.set_level(logging.INFO, "keras_dist")
    reference, model = twins(busy, fsdp())
    kd.distribute(model, fsdp(remat=lambda layer: isinstance(layer, layers.Dense | layers.Dropout)))
    assert_fits_alike(reference, model, *data(8), batch_size=8, tolerance=1e-4)
    assert "of 10 blocks" in choice_of(caplog)


def test_blocks_are_found_from_the_structure():
    sizes = [[len(block.layers) for block in repeated_blocks(m())] for m in (unlike, flat, chain)]
    assert sizes == [[1] * 5, [3, 2] * 3, [2] * 4]


def deep():
    return stack([Residual(width=256) for _ in range(6)])


def least_peak(distribution, x, y):
    with distribution.scope(), pytest.raises(NoRoomError) as refusal:
        model = deep()
        before = model.get_weights()
        model.fit(x, y, batch_size=len(x), verbose=0)
    assert_close(model.get_weights(), before, 0)
    return refusal.value


def automatic(**options):
    return kd.AutoParallel(mesh_of(all=4), batch_dim_name="all", **options)


@pytest.mark.slow(but=["fsdp"])
@pytest.mark.parametrize("make", [fsdp, automatic])
@pytest.mark.slow(on="tensorflow")
def test_auto_computes_again_only_what_it_must(make, caplog):
    x, y = data(16, 128)
    kept, least = (least_peak(make(remat=r, memory_limit=1000), x, y) for r in (None, "auto"))
    assert least.needed < 0.7 * kept.needed and "memory_limit" in str(least)
    caplog.set_level(logging.INFO, "keras_dist")
    for limit, said in [
        (kept.needed + 1, ": nothing"),
        ((kept.needed + least.needed) // 2, "save"),
    ]:
        caplog.clear()
        reference, model = twins(deep, make(memory_limit=limit))
        assert_fits_alike(reference, model, x, y, batch_size=16, tolerance=1e-4, replicated=True)
        assert said in choice_of(caplog) and "6 save only" not in choice_of(caplog)


def test_larger_batch_is_fitted_again(caplog):
    limit = least_peak(fsdp(remat=None, memory_limit=1000), *data(16, 128)).needed - 1
    with fsdp(memory_limit=limit).scope():
        model = deep()
    model.train_on_batch(*data(16, 8))
    assert not [record for record in caplog.records if record.name == "keras_dist"]
    model.train_on_batch(*data(16, 128))
    assert "save" in choice_of(caplog)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"remat": "ful"}, ValueError),
        ({"remat": True}, TypeError),
        ({"memory_limit": "lots"}, ValueError),
        ({"fused_loss": "no"}, TypeError),
    ],
)
def test_bad_argument(options, error):
    with pytest.raises(error, match=next(iter(options))):
        kd.DataParallel(**options)


def test_asking_for_remat_that_finds_nothing_is_said():
    with fsdp(remat="full").scope():
        model = stack([])
    with pytest.warns(kd.LayoutWarning, match="no repeated blocks"):
        model.train_on_batch(*data(4))


def test_block_that_reads_a_tensor_that_is_not_among_its_arguments():
    class Closing(layers.Layer):
        def __init__(self):
            super().__init__()
            self.gate, self.blocks = layers.Dense(8), [Residual(), Residual()]

        def call(self, x):
            gains = [self.gate(x)]
            for block in self.blocks:
                vars(block)["gain"] = gains[0]
                x = block(x)
            return x

        def compute_mask(self, *_):
            return None

    reference, model = twins(lambda: stack([Closing()]), fsdp(remat="full"))
    assert_fits_alike(reference, model, *data(8), batch_size=8)


@pytest.mark.slow(only=["plain-3", "nested-5"])
@pytest.mark.versions(only=["summing-5"])
@pytest.mark.backend("jax")
@pytest.mark.parametrize(("build", "few"), [(plain, 3), (summing, 5), (nested, 5)])
def test_like_blocks_compile_as_one_and_the_step_only_once(build, few, compiled):
    def products(depth):
        with fsdp(remat="full", memory_limit="1GiB").scope():
            model = build(depth)
        model.fit(*data(8), batch_size=4, verbose=0)
        (executable,) = compiled.pop("train_step")
        return executable.hlo_modules()[0].to_string().count(" dot(")

    assert products(few) == products(9) > 0


@pytest.mark.backend("jax")
def test_dry_run_shows_the_choice_and_the_compilers_peak_falls():
    x, y = data(16, 512)

    def report(**options):
        return kd.dry_run(deep, x, y, distribution=fsdp(**options))

    kept, full = report(), report(remat="full")
    assert kept.remat.startswith("nothing") and "6 save only their inputs" in str(full)
    assert full.peak_bytes < 0.5 * kept.peak_bytes
    assert np.isclose(full.model_flops, kept.model_flops)
    refused = report(memory_limit=1000)
    assert not refused.fits and refused.advice and refused.peak_bytes == full.peak_bytes
