"""The loss in tiles, against the same model on one device."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, ops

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
    with_rules,
)
from keras_dist.training.fused_loss import fusion

WORDS = 4096


@pytest.fixture(autouse=True)
def _small_logits_are_large(monkeypatch):
    monkeypatch.setattr(fusion, "FEWEST_LOGITS", 1)


def from_logits(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def dense(words=WORDS, **options):
    return lambda _, x: layers.Dense(words, bias_initializer="normal", name="head", **options)(x)


def reverse(embedding, x):
    return embedding(x, reverse=True)


def language_model(head, loss=None, optimizer="adam", embedding=None, prepare=None, **options):
    tokens = keras.Input((None,), dtype="int32")
    table = layers.ReversibleEmbedding(
        WORDS, 8, embeddings_initializer="he_normal", **embedding or {}
    )
    model = keras.Model(tokens, head(table, layers.Dense(8, "tanh")(table(tokens))))
    if prepare:
        prepare(model)
    options = {"weighted_metrics": ["accuracy"], **options}
    model.compile(optimizer, loss or from_logits(), **options)
    return model


def path_of(model, capsys):
    capsys.readouterr()
    kd.summary(model)
    return " ".join(capsys.readouterr().out.split()).partition("Loss: ")[2]


def check(build, distribution, capsys, *, rows=8, length=7, path="fused with '", **options):
    reference, model = twins(build, distribution)
    x = integers(9, rows, length)
    # Labels that the model predicts, so that an accuracy of zero cannot pass for the right one.
    y = np.where(
        x > 4, reference.predict(x, verbose=0).argmax(-1), integers(4, rows, length, seed=1)
    )
    weights = np.abs(normal(rows, length))
    options = {"batch_size": rows, "epochs": 2, "validation_data": (x, y, weights), **options}
    assert_fits_alike(reference, model, x, y, sample_weight=weights, **options)
    assert path in path_of(model, capsys)
    return model


def add_lora(model):
    model.get_layer("head").enable_lora(2, b_initializer="normal")


def freeze(model):
    model.get_layer("head").trainable = False


def quantize(model):
    model.get_layer("head").quantize("int8")
    add_lora(model)


def capped(table, x):
    return layers.Lambda(lambda z: ops.tanh(z / 0.5))(ops.multiply(dense()(table, x), 3.0)) * 2


CASES = {
    "tied": {"head": reverse, "embedding": {"logit_soft_cap": 0.7, "mask_zero": True}},
    "untied": {"head": reverse, "embedding": {"tie_weights": False}},
    "dense": {"head": dense(), "embedding": {"mask_zero": True}, "loss_weights": 0.3},
    "odd": {"head": dense(4099), "loss": from_logits(ignore_class=2, reduction="sum")},
    "einsum": {
        "head": lambda _, x: layers.EinsumDense("abc,dc->abd", (None, WORDS), bias_axes="d")(x),
        "loss": from_logits(reduction="mean_with_sample_weight", ignore_class=0),
        "metrics": [metrics.sparse_top_k_categorical_accuracy, "sparse_categorical_crossentropy"],
    },
    "softmax": {"head": dense(activation="softmax"), "loss": "sparse_categorical_crossentropy"},
    "capped": {"head": capped},
    "lora": {"head": dense(), "prepare": add_lora},
    "frozen": {"head": dense(), "prepare": freeze},
    "quantized": {"head": dense(), "prepare": quantize, "weighted_metrics": []},
}


@pytest.mark.slow(but=["tied"])
@pytest.mark.versions(only=["tied"])
@pytest.mark.parametrize("name", CASES)
def test_head_gives_one_devices_numbers(name, capsys):
    check(lambda: language_model(**CASES[name]), fsdp_2d(), capsys, tolerance=1e-4)


DISTRIBUTIONS = {
    "data parallel": lambda: kd.DataParallel(mesh_of(batch=4)),
    "replicas": lambda: kd.FullyShardedDataParallel(
        mesh_of(data=2, fsdp=2), batch_dim_name="fsdp", extra_data_axis="data"
    ),
    "rules": lambda: with_rules({".*head/kernel": (None, "model")}),
    "automatic": lambda: kd.AutoParallel(mesh_of(a=2, b=2), batch_dim_name="a"),
}


@pytest.mark.slow(but=["rules"], on="jax")
@pytest.mark.slow(but=["data parallel"], on="tensorflow")
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_under_every_distribution_with_rows_that_do_not_divide(name, capsys):
    check(lambda: language_model(dense()), DISTRIBUTIONS[name](), capsys, rows=5, replicated=True)


def test_loss_scaling_in_half_precision(capsys):
    def head(table, x):
        return layers.Activation("linear")(dense(dtype="mixed_float16")(table, x))

    def build():
        inner = keras.optimizers.SGD(0.1, momentum=0.9)
        return language_model(head, optimizer=keras.optimizers.LossScaleOptimizer(inner, 2.0**12))

    check(build, fsdp(), capsys, tolerance=1e-3)


def test_one_of_two_outputs_and_labels_with_a_last_dimension(capsys):
    def build():
        x = keras.Input((8,))
        model = keras.Model(x, {"b": dense()(None, x), "a": layers.Dense(2)(x)})
        model.compile("adam", {"b": from_logits(), "a": "mse"}, metrics={"b": "acc", "a": "mae"})
        return model

    reference, model = twins(build, fsdp())
    x = normal(12, 8)
    y = {"a": normal(12, 2), "b": reference.predict(x, verbose=0)["b"].argmax(-1)[:, None]}
    assert_fits_alike(reference, model, x, y, batch_size=8)
    assert "fused with 'head'" in path_of(model, capsys)


def test_loss_with_no_reduction(capsys):
    reference, model = twins(lambda: language_model(dense(), from_logits(reduction=None)), fsdp())
    x = integers(9, 8, 3)
    step = "test_on_batch" if keras.backend.backend() == "jax" else "train_on_batch"
    assert_close(getattr(model, step)(x, x), getattr(reference, step)(x, x))
    assert_close(model.get_weights(), reference.get_weights())
    assert "fused with 'head'" in path_of(model, capsys)


class Distilled(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(y_pred**2)


def distilled():
    inner = language_model(dense())
    model = Distilled(inner.input, inner.output)
    model.compile("adam", from_logits())
    return model


def test_own_compute_loss_may_read_the_logits_beside_the_fused_loss(capsys):
    check(distilled, fsdp(), capsys, validation_data=None, epochs=1)


def largest(labels, logits):
    return ops.max(logits, -1)


PLAIN = {
    "metric 'largest' reads": lambda: language_model(dense(), metrics=[largest]),
    "what follows the head": lambda: language_model(lambda t, x: ops.cumsum(dense()(t, x), 1)),
}


@pytest.mark.slow(but=["metric 'largest' reads"])
@pytest.mark.parametrize("cause", PLAIN)
def test_whatever_else_reads_the_logits_gets_the_plain_path(cause, capsys):
    check(PLAIN[cause], fsdp(), capsys, path=cause, validation_data=None)


def test_summary_says_the_path_before_the_first_step(capsys):
    for options, build, path in [
        ({}, lambda: language_model(capped), "fused"),
        ({"fused_loss": False}, lambda: language_model(dense()), "plain, because fused_loss=False"),
        ({}, lambda: language_model(dense(64)), "plain, because the output does not"),
        ({}, lambda: language_model(dense(), "mse"), "plain, because the loss is not"),
        ({}, PLAIN["metric 'largest' reads"], "plain, because the metric 'largest'"),
    ]:
        with fsdp(**options).scope():
            assert path_of(build(), capsys).startswith(path)


@pytest.mark.slow(but=["Gemma"], on="jax")
@pytest.mark.slow(but=["Llama"], on="tensorflow")
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["Llama", "Gemma", "GPT2"])
def test_causal_lm_with_its_default_metric(name, capsys):
    from integration_tests.language_models import causal_lm

    def build():
        model = causal_lm(name, 1, vocabulary=WORDS)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
        return model

    reference, model = twins(build, fsdp_2d())
    x = {"token_ids": integers(WORDS, 4, 6), "padding_mask": np.ones((4, 6), "int32")}
    y = reference.predict(x, verbose=0).argmax(-1)
    assert_fits_alike(reference, model, x, y, batch_size=4, tolerance=1e-4)
    assert "fused with 'token_embedding'" in path_of(model, capsys)


@pytest.mark.slow(but=["fsdp_2d"])
@pytest.mark.backend("jax")
@pytest.mark.parametrize("distribution", [fsdp, fsdp_2d])
def test_compiled_step_holds_no_logits(distribution):
    x = integers(9, 16, 512)
    plain, fused = (
        kd.dry_run(lambda: language_model(reverse), x, x, distribution=distribution(fused_loss=f))
        for f in (False, True)
    )
    logits = 4 * x.size * WORDS // 4
    assert fused.temporary_bytes < logits < plain.temporary_bytes
    assert fused.model_flops == plain.model_flops
    assert "Loss: fused" in str(fused) and "Loss: plain" in str(plain)
