"""A context axis, against one device and the shards that devices really hold."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import keras_dist as kd
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import (
    ON_JAX,
    assert_close,
    assert_fits_alike,
    in_context,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    shards,
    twins,
)
from integration_tests.programs import squares_in_step
from keras_dist.core import scores
from keras_dist.model.records import layer_record

pytestmark = [
    pytest.mark.usefixtures("short_is_long"),
    pytest.mark.filterwarnings("error::keras_dist.LayoutWarning", "ignore:The mesh .* not divide"),
]


def transformer(words=12, blocks=1):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(words, 8)(tokens)
    for _ in range(blocks):
        x = x + layers.GroupQueryAttention(4, 4, 2)(x, x, use_causal_mask=True)
        x = x + layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(tokens, layers.Dense(words)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss, weighted_metrics=["accuracy"])
    return model


def text(count, length, words=12):
    weights = np.abs(normal(count, length))
    return integers(words, count, length), integers(words, count, length, seed=1), weights


def automatic():
    return kd.AutoParallel(
        mesh_of(batch=2, context=2), batch_dim_name="batch", context_axis="context"
    )


DISTRIBUTIONS = {
    "alone": lambda: in_context(4),
    "three": lambda: in_context(3, 2),
    "3d": lambda: in_context(2, 2, 2),
    "data": lambda: kd.FullyShardedDataParallel(
        kd.HybridMesh.from_parallelism(ici_data_parallelism=2, ici_context_parallelism=2),
        batch_dim_name="fsdp",
        extra_data_axis="data",
        context_axis="context",
    ),
    "automatic": automatic,
}


@pytest.mark.slow(but=["3d"], on="jax")
@pytest.mark.slow(but=["alone"], on="tensorflow")
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_context_combines_with_other_axes(name):
    reference, model = twins(transformer, DISTRIBUTIONS[name]())
    x, y, weights = text(4, 24)
    options = {"sample_weight": weights, "batch_size": 4, "replicated": name == "automatic"}
    assert_fits_alike(reference, model, x, y, epochs=2, **options)
    assert_close(model.predict(x[:1], verbose=0), reference.predict(x[:1], verbose=0))


@pytest.mark.slow(on="tensorflow")
def test_context_with_remat_and_the_fused_loss():
    reference, model = twins(lambda: transformer(4096, 2), in_context(2, remat="full"))
    x, y, weights = text(1, 520, 4096)
    assert_fits_alike(reference, model, x, y, sample_weight=weights, epochs=2, tolerance=1e-4)
    record = layer_record(model)
    assert record.loss_paths["train"].startswith("fused") and "4 save only" in record.remat_choice
    assert not squares_in_step(model, (x, y, weights), 520)


def flattening():
    """As KerasHub's routers of experts do."""
    tokens = keras.Input((512,), dtype="int32")
    x = keras.ops.reshape(layers.Embedding(16, 64)(tokens), (-1, 64))
    model = keras.Model(tokens, keras.ops.reshape(layers.Dense(16, "softmax")(x), (-1, 512, 16)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.mark.slow(but=["flattening"])
@pytest.mark.parametrize("build", [transformer, flattening])
def test_short_scores_and_flattened_batches_stay_split(build, monkeypatch):
    monkeypatch.setattr(scores, "LONG_SCORES", 2**30)
    few, many = (
        kd.dry_run(build, *text(2, 512), distribution=in_context(n), verbose=False) for n in (2, 8)
    )
    assert many.peak_bytes < 0.35 * few.peak_bytes
    x, y, weights = text(2, 512)
    assert_fits_alike(*twins(build, in_context(4)), x, y, sample_weight=weights)


def test_devices_hold_only_their_tokens():
    x = text(2, 24)[0]
    with in_context(4, 2).scope():
        model = transformer()
        layout = keras.distribution.distribution().get_data_layout(x.shape)
        held = shards(kd.distribute_tensor(x, layout))
        outputs = shards(model(x))
    np.testing.assert_array_equal(held[6], x[1:, 12:18])
    assert {part.shape for part in outputs.values()} == {(1, 6, 12)}


@pytest.mark.slow(on="tensorflow")
def test_lengths_that_vary_and_do_not_divide():
    reference, model = twins(transformer, in_context(4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kd.LayoutWarning)
        for length in (24, 19, 3):
            data = text(2, length)
            assert_close(model.train_on_batch(*data), reference.train_on_batch(*data))
    assert_close(model.get_weights(), reference.get_weights())
    said = [str(x.message) for x in caught if x.category is kd.LayoutWarning]
    assert len(said) == (not ON_JAX) and all("19 tokens" in x for x in said)


def test_inputs_with_no_sequence():
    reference, model = twins(mlp, in_context(2, 2))
    assert_fits_alike(reference, model, *rows(10), batch_size=4)


ALONG = {
    "lstm": (lambda: layers.LSTM(8, return_sequences=True, name="along"), True),
    "convolution": (lambda: layers.Conv1D(8, 3, padding="causal", name="along"), not ON_JAX),
    "pooling": (lambda: layers.MaxPool1D(3, 2, name="along"), not ON_JAX),
}


@pytest.mark.slow(but=["convolution"])
@pytest.mark.parametrize("name", ALONG)
def test_layer_along_the_sequence_is_named_once_if_it_gathers(name):
    layer, gathers = ALONG[name]

    def build():
        head = [layers.GlobalAveragePooling1D(), layers.Dense(4)]
        model = keras.Sequential([keras.Input((24, 8)), layers.Dense(8), layer(), *head])
        model.compile("adam", "mse")
        return model

    reference, model = twins(build, in_context(4))
    data = normal(2, 24, 8), normal(2, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kd.LayoutWarning)
        assert_fits_alike(reference, model, *data, epochs=2)
        assert_close(model.evaluate(*data, verbose=0), reference.evaluate(*data, verbose=0))
    said = [str(x.message) for x in caught if x.category is kd.LayoutWarning]
    assert len(said) == gathers and all("/along: " in x for x in said), said


@pytest.mark.slow(but=["Llama"], on="jax")
@pytest.mark.slow(but=["GPT2"], on="tensorflow")
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_generate_under_a_context_axis(name):
    reference, model = twins(lambda: causal_lm(name, 1), in_context(2, 2))
    prompt = batch(2, 20)[0]
    assert_close(*(each.generate(prompt, stop_token_ids=None) for each in (model, reference)))


def test_context_axis_exists_only_when_asked_for():
    assert "context" not in kd.HybridMesh.from_parallelism().axis_names
    mesh = kd.HybridMesh.from_parallelism(ici_context_parallelism=4)
    assert dict(zip(mesh.axis_names, mesh.shape, strict=True))["context"] == 4
    with pytest.raises(ValueError, match="both batch_dim_name and context_axis"):
        kd.FullyShardedDataParallel(mesh, batch_dim_name="context", context_axis="context")
