"""The user's code runs as written: subclasses, wrappers and auxiliary losses beside one device."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests import awkward_models
from integration_tests.attention_test import formula
from integration_tests.awkward_models import LENGTH, QUIRKS, ROWS, TECHNIQUES, WORDS, Block, draw
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    fsdp,
    integers,
    normal,
    twins,
)
from integration_tests.programs import with_gradients
from integration_tests.variants import commit_seed, slow
from keras_dist.training.remat.blocks import repeated_blocks

pytestmark = pytest.mark.usefixtures("short_is_long")


def assert_same_updates(drawn):
    """Returns the model, and our warnings."""
    reference, model = twins(drawn.build, drawn.distribution())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kd.LayoutWarning)
        assert_fits_alike(reference, model, *drawn.batch(), batch_size=ROWS, tolerance=1e-4)
    return model, "\n".join(str(x.message) for x in caught if x.category is kd.LayoutWarning)


def summary_of(model, capsys):
    capsys.readouterr()
    kd.summary(model)
    return " ".join(capsys.readouterr().out.split())


QUICK = [("remat", "global"), ("remat", "object"), ("attention", "losses"), ("lora", "override")]
QUICK += [("after the head", "attribute")]
PAIRS = [
    pytest.param(
        *pair,
        marks=[*[pytest.mark.keras_hub] * (pair[0] == "experts"), *[slow] * (pair not in QUICK)],
    )
    for pair in ((technique, quirk) for technique in TECHNIQUES for quirk in QUIRKS)
]


@pytest.mark.versions(only=["remat-global", "after the head-attribute"])
@pytest.mark.slow(only=["attention-losses"], on="tensorflow")
@pytest.mark.parametrize(("technique", "quirk"), PAIRS)
def test_awkward_model_has_one_devices_updates(technique, quirk, capsys):
    model, warned = assert_same_updates(draw(0, technique, quirk))
    said, is_changed = summary_of(model, capsys), quirk in ("override", "attribute")
    if technique in ("lookup", "lora"):
        assert ("A plain path" in said and "overrides `" in said) == is_changed
    if technique == "after the head":
        assert "Loss: fused" in said
    if technique == "head":
        assert "Loss: plain, because in the head" in said
    if technique == "remat":
        assert ("is not rematerialized" in warned) == (quirk == "global" and ON_JAX)
    if technique == "experts":
        assert "every expert on every token" in warned and "A plain path" in said


@pytest.mark.slow(but=["0"])
@pytest.mark.parametrize("number", range(8))
def test_drawn_awkward_model_has_one_devices_updates(number):
    assert_same_updates(draw(commit_seed() + number))


class Wrapped(layers.Layer):
    def __init__(self, how):
        super().__init__()
        self.how, self.table = how, layers.Embedding(WORDS, 8)
        self.head = layers.Dense(WORDS, self.capped if how == "activation" else None)
        self.head.build((None, 8))
        self.cap = 1.0

    def capped(self, x):
        return self.cap * ops.tanh(x / self.cap)

    def call(self, ids):
        x, kernel = 20 * self.table(ids), self.head._kernel
        swapped = {
            "normalized": lambda: kernel / ops.norm(kernel, axis=0),
            "tied": lambda: ops.transpose(self.table.embeddings),
            "activation": lambda: kernel,
        }
        vars(self.head)["_kernel"], self.cap = swapped[self.how](), 0.1
        logits = self.head(x)
        vars(self.head)["_kernel"], self.cap = kernel, 1.0
        return logits


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("how", ["normalized", pytest.param("tied", marks=slow), "activation"])
def test_head_whose_wrapper_changes_it_during_the_call(how, capsys):
    def build():
        model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), Wrapped(how)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss)
        return model

    reference, model = twins(build, fsdp())
    assert_fits_alike(reference, model, *draw(0).batch(), batch_size=ROWS, tolerance=1e-4)
    expected = "Loss: fused" if how == "activation" else "its `_kernel` is a tensor"
    assert expected in summary_of(model, capsys)


def test_subclass_that_changes_nothing_we_rely_on_keeps_the_lean_path():
    class Described(layers.Dense):
        def get_config(self):
            return super().get_config() | {"note": 1}

    def build():
        model = keras.Sequential([keras.Input((LENGTH, 8)), Described(WORDS)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    x, y = normal(ROWS, LENGTH, 8), integers(WORDS, ROWS, LENGTH)
    report = kd.dry_run(build, x, y, distribution=fsdp(), verbose=False)
    assert report.loss.startswith("fused") and not report.plain_paths


def test_dry_run_names_the_layers_that_take_a_plain_path():
    drawn = draw(0, "lookup", "override")
    report = kd.dry_run(drawn.build, *drawn.batch(), distribution=fsdp(), verbose=False)
    expected = "a lookup in the whole table, because AwkwardEmbedding overrides `embeddings`"
    assert list(report.to_dict()["plain_paths"].values()) == [expected] * 2
    assert f"and 1 more: {expected}" in str(report)


@pytest.mark.backend("jax")
def test_dry_run_leaves_alone_a_block_that_lets_a_tensor_escape():
    drawn = draw(0, "remat", "global")
    with pytest.warns(kd.LayoutWarning, match="not rematerialized: it leaves a tensor in a global"):
        report = kd.dry_run(drawn.build, *drawn.batch(), distribution=drawn.distribution())
    assert len(report.plain_paths) == 2


def test_low_bias_is_no_mask_where_scores_are_larger():
    query, key, value = (normal(4, 64, 2, 8, seed=n) for n in range(3))
    key[:, 32:] *= 1e4
    bias = np.where(np.arange(64) < 32, 0, -1e4).astype("float32")
    expected = formula(query, key, value, bias)
    with fsdp().scope():
        actual = with_gradients(lambda *x: ops.dot_product_attention(*x, bias), query, key, value)
    assert_close(keras.tree.flatten(actual)[0], expected, 2e-2)


@pytest.mark.backend("tensorflow")  # On JAX, Keras itself refuses it.
def test_block_with_unseeded_dropout_is_rematerialized():
    class Dropping(Block):
        def call(self, x, training=False):
            return keras.random.dropout(super().call(x), 0.5) if training else super().call(x)

    def build():
        model = keras.Sequential([keras.Input((8,)), Dropping(), Dropping()])
        model.compile("sgd", "mse")
        return model

    x, weights = normal(8, 8), []
    for model in twins(build, fsdp(remat="full")):
        keras.utils.set_random_seed(1)  # Both draw from Keras's one global generator.
        model.fit(x, x, epochs=2, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights)


@pytest.mark.backend("tensorflow")
def test_block_inside_a_branch_is_named_and_keeps_its_numbers():
    class Branching(layers.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = keras.Sequential([keras.Input((8,)), Block(), Block()])

        def call(self, x):
            return ops.cond(ops.max(x) > 0, lambda: self.blocks(x), lambda: x)

    def build():
        model = keras.Sequential([keras.Input((8,)), Branching()])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return model

    with pytest.warns(kd.LayoutWarning, match="inside a loop, a branch"):
        assert_fits_alike(*twins(build, fsdp(remat="full")), normal(8, 8), normal(8, 8, seed=1))


def test_blocks_of_a_policy_and_its_reference_are_their_decoders():
    def language_model():
        return keras.Sequential([keras.Input((8,)), *(Block() for _ in range(3)), layers.Dense(8)])

    x = keras.Input((8,))
    blocks = repeated_blocks(keras.Model(x, language_model()(x) - language_model()(x)))
    assert [type(layer) for block in blocks for layer in block.layers] == [Block] * 6


@pytest.mark.keras_hub
def test_keras_hub_attention_with_its_own_softmax(capsys):
    from keras_hub.src.models.mixtral.mixtral_attention import CachedMixtralAttention

    class Halved(CachedMixtralAttention):
        def _masked_softmax(self, scores, mask=None):
            return super()._masked_softmax(scores, mask) / 2

    def build():
        x = keras.Input((LENGTH, 8))
        model = keras.Model(x, Halved(2, 1, sliding_window=None)(x))
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return model

    reference, model = twins(build, fsdp())
    assert_fits_alike(reference, model, *[normal(ROWS, LENGTH, 8)] * 2)
    assert "a loop over tiles" in summary_of(model, capsys)  # The override's ops run in each tile.


@pytest.mark.versions(only=["int8-True"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("mode", ["int8", pytest.param("int4", marks=slow)])
def test_quantized_head_passes_on_the_float_models_gradient(mode, fused, capsys):
    class Tied(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.mixing = layers.ReversibleEmbedding(WORDS, 32), layers.Dense(32)

        def call(self, ids):
            return self.table(self.mixing(20 * self.table(ids)), reverse=True)

    def build():
        return keras.Sequential([keras.Input((LENGTH,), dtype="int32"), Tied()])

    gradients = []
    for model in twins(build, fsdp(fused_loss=fused)):
        model.layers[0].table.trainable = False
        if gradients:
            model.layers[0].table.quantize(mode)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(1.0, momentum=0.9), loss)
        model.train_on_batch(*awkward_models.draw(0).batch())
        gradients.append(model.optimizer.momentums[0].numpy().ravel())
    assert np.dot(*(x / np.linalg.norm(x) for x in gradients)) > 0.95
    assert ("Loss: fused" in summary_of(model, capsys)) == fused
