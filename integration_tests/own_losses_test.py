"""`keras_dist.ops` and Keras's cross-entropy in users' own losses, against plain formulas."""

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
    in_context,
    integers,
    mesh_of,
    normal,
    twins,
)
from integration_tests.programs import shapes_in_step, shapes_of_gradients, with_gradients
from keras_dist.training.fused_loss import fusion

CLASSES, ROWS, LENGTH, WIDTH = 4100, 4, 18, 6
TOKENS, LABELS = (integers(CLASSES, ROWS, LENGTH, seed=seed).astype("int32") for seed in (0, 1))
DISTRIBUTIONS = {
    "fsdp": fsdp,
    "2d": fsdp_2d,
    "context": lambda: in_context(2, fsdp=2),
    "data": lambda: kd.DataParallel(mesh_of(batch=2)),
    "microbatches": lambda: kd.DataParallel(mesh_of(batch=2), microbatches=2),
    "auto": lambda: kd.AutoParallel(mesh_of(batch=2, model=2), batch_dim_name="batch"),
}


@pytest.fixture(autouse=True)
def _few_logits_are_many(monkeypatch):
    monkeypatch.setattr(fusion, "FEWEST_LOGITS", 1)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


@pytest.mark.versions
def test_functions_equal_their_definitions():
    teacher, student, labels = normal(3, 5, 7) * 9, normal(3, 5, 7, seed=1), integers(7, 3, 5)
    teacher[..., 2], labels[0, 0] = -np.inf, -100
    expected = np.take_along_axis(log_softmax(student), labels[..., None] % 7, -1)[..., 0] * (
        labels >= 0
    )
    assert_close(kd.ops.token_log_probs(student, labels), expected)
    assert ops.dtype(kd.ops.entropy(ops.cast(student, "bfloat16"))) == "float32"
    kept = np.delete(log_softmax(teacher), 2, -1)
    assert_close(kd.ops.entropy(teacher), -(np.exp(kept) * kept).sum(-1))
    target, own = (np.delete(log_softmax(x / 2), 2, -1) for x in (teacher, student))
    assert_close(
        kd.ops.kl_divergence(teacher, student, 2), (np.exp(target) * (target - own)).sum(-1)
    )
    assert np.isfinite(with_gradients(kd.ops.entropy, teacher)[1]).all()
    with pytest.raises(ValueError, match=r"labels of shape \(3, 4\)"):
        kd.ops.token_log_probs(student, labels[:, :4])
    with pytest.raises(ValueError, match="temperature must be positive"):
        kd.ops.kl_divergence(teacher, student, 0)


def language_model(tied=True):
    table = layers.ReversibleEmbedding(
        CLASSES, WIDTH, embeddings_initializer="he_normal", logit_soft_cap=9.0
    )
    x = layers.Dense(WIDTH, "tanh")(table(tokens := keras.Input((LENGTH,), dtype="int32")) * 30)
    return keras.Model(tokens, table(x * 9, reverse=True) if tied else layers.Dense(CLASSES)(x))


def preference(model, x, y, logits):
    def margins(own):
        scores = ops.sum(kd.ops.token_log_probs(own[:, :-1], y[:, 1:]), 1)
        return scores[::2] - scores[1::2]

    return -ops.mean(ops.log_sigmoid(0.1 * (margins(logits) - margins(model.teacher(x)))))


def distillation(model, x, y, logits):
    hard = keras.Model.compute_loss(model, x, y, logits)
    soft = kd.ops.kl_divergence(ops.stop_gradient(model.teacher(x)), logits, 2.0)
    return (
        hard
        + 4 * ops.mean(soft)
        - 0.1 * ops.mean(kd.ops.entropy(ops.cast(logits, "float32") / 0.7))
    )


class Tuned(keras.Model):
    def __init__(self, objective):
        super().__init__()
        self.student, self.teacher, self.objective = (
            language_model(),
            language_model(False),
            objective,
        )
        self.teacher.trainable, self.built = False, True
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss, metrics=["accuracy"])

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return self.objective(self, x, y, y_pred)


def whole_logits(shapes, rows=ROWS):
    sizes = {rows * LENGTH * CLASSES, rows * (LENGTH - 1) * CLASSES}
    return {shape for shape in shapes if np.prod(shape) in sizes}


@pytest.mark.versions(only=["distillation-fsdp"], on="jax")
@pytest.mark.slow(but=["distillation-fsdp", "preference-microbatches"], on="jax")
@pytest.mark.slow(but=["distillation-fsdp"], on="tensorflow")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("objective", [preference, distillation])
def test_own_compute_loss_has_no_logits(objective, distribution):
    reference, model = twins(lambda: Tuned(objective), DISTRIBUTIONS[distribution]())
    assert_fits_alike(
        reference,
        model,
        TOKENS,
        LABELS,
        epochs=2,
        tolerance=1e-4,
        replicated=distribution == "auto",
    )
    rows = ROWS // 2 if distribution == "microbatches" else ROWS
    assert not whole_logits(shapes_in_step(model, (TOKENS, LABELS)), rows)


class OwnStep(keras.Sequential):
    def train_step(self, *given):
        return super().train_step(*given)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 2 * self.loss(y, y_pred)


@pytest.mark.slow(but=["fsdp"])
@pytest.mark.parametrize("distribution", ["fsdp", "2d"])
def test_keras_loss_in_an_own_step_has_no_logits_with_lora_on_the_head(distribution):
    def build():
        model = OwnStep([keras.Input((LENGTH, WIDTH)), layers.Dense(WIDTH), layers.Dense(CLASSES)])
        model.layers[1].enable_lora(2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss)
        return model

    (reference, model), x = twins(build, DISTRIBUTIONS[distribution]()), normal(ROWS, LENGTH, WIDTH)
    assert_fits_alike(reference, model, x, LABELS, epochs=2, tolerance=1e-4)
    assert not whole_logits(shapes_in_step(model, (x, LABELS)))


def test_functions_of_the_same_logits_share_both_passes():
    def one(model, x, y, logits):
        return ops.mean(kd.ops.token_log_probs(logits, y))

    def three(model, x, y, logits):
        first = ops.mean(kd.ops.entropy(logits))
        return first + one(model, x, y, logits) + keras.Model.compute_loss(model, x, y, logits)

    def flops(objective):
        return kd.dry_run(
            lambda: Tuned(objective), TOKENS, LABELS, distribution=fsdp(), verbose=False
        ).model_flops

    passes = [
        flops(objective) / (2 * ROWS * LENGTH * WIDTH * CLASSES) for objective in (one, three)
    ]
    assert passes[0] == pytest.approx(passes[1], rel=0.02)
    assert passes[1] < 4.5  # One matmul forward, and three backward.


class Sharpened(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return kd.ops.entropy(y_pred) - kd.ops.token_log_probs(y_pred, y_true)


@pytest.mark.keras_hub
@pytest.mark.slow(but=["perplexity"], on="tensorflow")
@pytest.mark.parametrize("name", ["subclass", "perplexity"])
def test_compiled_loss_and_metric_have_no_logits(name):
    from keras_hub.metrics import Perplexity

    def build():
        model, stock = (
            language_model(False),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
        metric = Perplexity(from_logits=True, mask_token_id=LABELS[0, 0])
        model.compile("sgd", Sharpened() if name == "subclass" else stock, metrics=[metric])
        return model

    reference, model = twins(build, fsdp())
    assert_fits_alike(reference, model, TOKENS, LABELS, tolerance=1e-4)
    assert not whole_logits(shapes_in_step(model, (TOKENS, LABELS)))


def test_own_loop_has_no_logits_and_rematerializes():
    def build():
        x = layers.Embedding(9, WIDTH)(tokens := keras.Input((LENGTH,), dtype="int32"))
        for _ in range(2):
            x = keras.Sequential([layers.Dense(50, "tanh"), layers.Dense(WIDTH)])(x)
        return keras.Model(tokens, layers.Dense(CLASSES)(x))

    def loss(logits):
        return ops.sum(kd.ops.token_log_probs(logits, LABELS) * kd.ops.entropy(logits))

    reference, model = twins(build, fsdp(remat="full"))
    (expected, before), (actual, after) = (
        shapes_of_gradients(m, TOKENS % 9, loss) for m in (reference, model)
    )
    assert_close(actual, expected, 1e-4)
    assert whole_logits(shape for _, shape in before)
    assert not whole_logits(shape for _, shape in after)
    counts = [sum(x == ("tanh", (ROWS, LENGTH, 50)) for x in ops_) for ops_ in (before, after)]
    assert counts == [2, 4]
