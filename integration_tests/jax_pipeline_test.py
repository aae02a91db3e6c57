"""Blocks as pipeline stages, against the same model on one device."""

import re

import jax
import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_dist as kd
from integration_tests import language_models, packed_test
from integration_tests.language_models import causal_lm
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    in_stages,
    integers,
    mlp,
    normal,
    rows,
    twins,
)
from integration_tests.programs import shapes_in_step
from keras_dist.model.records import layer_record
from keras_dist.planner.pipelines import PipelineEstimator
from keras_dist.tools.search import Ranking

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")


class Block(layers.Layer):
    def __init__(self, rate=0.0, activation="tanh", **kwargs):
        super().__init__(**kwargs)
        self.up, self.down = layers.Dense(16, activation), layers.Dense(8)
        self.dropout, self.supports_masking = layers.Dropout(rate), True

    def build(self, shape):
        self.up.build(shape)
        self.down.build((*shape[:-1], 16))

    def call(self, x, training=None):
        return x + self.down(self.dropout(self.up(x), training=training))


class Regularized(Block):
    """None of its losses is a mean of the microbatches' losses."""

    def call(self, x, mask=None, training=None):
        hidden, real = self.up(x), ops.cast(mask, x.dtype)[..., None]
        self.add_loss(ops.sum(ops.mean(hidden, (0, 1)) * ops.max(hidden, (0, 1))))
        self.add_loss(0.01 * ops.sum(ops.square(hidden) * real / ops.sum(real)))
        self.add_loss(0.1 * ops.mean(ops.var(hidden, 0)))
        first = hidden[:, 0]
        self.add_loss(ops.mean(ops.square(first @ first.T)) + ops.mean(first * ops.flip(first, 0)))
        return x + self.down(hidden * real)


class Stack(keras.Model):
    def __init__(self, blocks, run=None, classes=12):
        super().__init__(name="stack")
        self.embedding, self.blocks = layers.Embedding(12, 8, mask_zero=True), blocks
        self.head, self.run = layers.Dense(classes), run or in_turn
        self(keras.Input((6,), 4, dtype="int32"))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss)

    def call(self, ids):
        return self.head(self.run(self.blocks, self.embedding(ids)))


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def tokens(count, length=6):
    ids = (1 + integers(11, count, length)) * (
        np.arange(length) <= integers(length, count, 1, seed=1)
    )
    return ids.astype("int32"), integers(12, count, length, seed=2)


def blocks_in_stages(model):
    lines = layer_record(model).pipelines
    return [int(re.search(r"(\d+) blocks on", line)[1]) for line in lines if "stages" in line]


@pytest.mark.versions(only=["rounds"])
@pytest.mark.slow(but=["rounds", "replicas"])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        pytest.param(7, {"stages": 2, "microbatches": 2, "fsdp": 2}, id="rounds"),
        pytest.param(3, {"microbatches": 2, "data": 2, "remat": "full"}, id="replicas"),
        pytest.param(8, {"stages": 4, "microbatches": 6, "tensor": 2}, id="tensor"),
        pytest.param(6, {"stages": 3, "microbatches": 12, "remat": None}, id="single rows"),
        pytest.param(4, {"context": 2, "fsdp": 2, "offload": "all"}, id="context and offload"),
    ],
)
def test_numbers_are_one_devices(count, options):
    """Each block drops at its own rate, and the first is frozen."""

    def build():
        blocks = [Block(0.1 + 0.05 * n, trainable=n > 0) for n in range(count)]
        return Stack(blocks)

    reference, model = twins(build, in_stages(**options))
    assert_fits_alike(reference, model, *tokens(19), batch_size=12)  # The last 7 rows are padded.
    assert blocks_in_stages(model) == [count]
    assert_close(*(m.evaluate(*tokens(8), verbose=0) for m in (model, reference)))
    assert_close(*(m.predict(tokens(1)[0], verbose=0) for m in (model, reference)))


@pytest.mark.slow(but=["8"])
@pytest.mark.parametrize("count", [8, 7, 1])
def test_added_losses_are_the_whole_batchs(count):
    def build():
        return Stack([Regularized(activity_regularizer="l2") for _ in range(3)])

    reference, model = twins(build, in_stages(fsdp=2, microbatches=2))
    assert_fits_alike(reference, model, *tokens(count))
    assert blocks_in_stages(model) == [3]


def with_sums(blocks, x):
    for block in blocks:
        x = ops.tanh(x + 0.5 * block(x))
    return x


def with_own_inputs(blocks, x):
    start = ops.sin(x)
    for number, block in enumerate(blocks):
        x = block(x, start * (number + 1), start)
    return x


def with_all_outputs(blocks, x):
    return sum([x := block(x) for block in blocks])


def with_groups(blocks, x):
    """The blocks get a row for each token, and the code after them needs four examples."""
    groups = ops.reshape(in_turn(blocks, ops.reshape(x, (-1, 8))), (-1, 4, 6, 8))
    return ops.reshape(groups - ops.mean(groups, 1, keepdims=True), x.shape)


class Conditioned(Block):
    def call(self, x, own, shared):
        return x + self.down(self.up(x * own + shared))


class Reversed(Block):
    """Its factor is only in the gradient's rule."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        @ops.custom_gradient
        def scaled(x):
            return x, lambda upstream: upstream * self.factor

        return x + self.down(scaled(self.up(x)))


def flat_graph():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(12, 8)(ids)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 4, dropout=0.2)(normed, normed, use_causal_mask=True)
    model = keras.Model(ids, layers.Dense(12, "softmax")(x))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "sparse_categorical_crossentropy")
    return model


MODELS = {
    "ops between blocks": (lambda: Stack([Block() for _ in range(4)], with_sums), [4]),
    "inputs for each block": (
        lambda: Stack([Conditioned() for _ in range(5)], with_own_inputs),
        [5],
    ),
    "all outputs": (lambda: Stack([Block() for _ in range(4)], with_all_outputs), [4]),
    "two kinds": (lambda: Stack([Block(0, ("tanh", "gelu")[n % 2]) for n in range(5)]), [5]),
    "one of each": (lambda: Stack([Block(0, "tanh"), Block(0, "gelu")]), [2]),
    "two runs": (lambda: Stack([Block(0, ("tanh", "gelu")[n > 2]) for n in range(6)]), [3, 3]),
    "shared blocks": (lambda: Stack([Block(0.1), Block(0.1)] * 2), [4]),
    "own gradients": (lambda: Stack([Reversed(x) for x in (2.0, -1.0, 2.0, -1.0)]), [4]),
    "models": (
        lambda: Stack([keras.Sequential([layers.Dense(16), layers.Dense(8)]) for _ in range(2)]),
        [2],
    ),
    "groups of rows": (lambda: Stack([Block(), Block()], with_groups), [2]),
    "a flat graph": (flat_graph, [4]),
}


@pytest.mark.slow(
    but=["ops between blocks", "inputs for each block", "own gradients", "groups of rows"]
)
@pytest.mark.parametrize("name", MODELS)
def test_ways_to_chain_blocks(name):
    build, expected = MODELS[name]
    reference, model = twins(build, in_stages(microbatches=2))
    assert_fits_alike(reference, model, *tokens(4))
    assert blocks_in_stages(model) == expected


@pytest.mark.slow(but=["4"])
@pytest.mark.parametrize("count", [4, 2])
def test_dropout_in_tiles_of_attention(short_is_long, count):
    def build():
        ids = keras.Input((32,), dtype="int32")
        x = layers.Embedding(12, 8)(ids)
        for _ in range(2):
            x = x + layers.MultiHeadAttention(2, 4, dropout=0.3)(x, x, use_causal_mask=True)
        model = keras.Model(ids, layers.Dense(12, "softmax")(x))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    reference, model = twins(build, in_stages(microbatches=2, context=2))
    assert_fits_alike(reference, model, *tokens(count, 32))
    assert "tiles" in layer_record(model.layers[2]).attention


def test_loss_stays_fused_and_stages_hold_one_microbatch(monkeypatch):
    monkeypatch.setattr("keras_dist.training.fused_loss.fusion.FEWEST_LOGITS", 1)
    reference, model = twins(
        lambda: Stack([Block() for _ in range(4)], classes=4096), in_stages(fsdp=2, microbatches=5)
    )
    assert_fits_alike(reference, model, *tokens(10))
    shapes = shapes_in_step(model, tokens(10))
    assert (10, 6, 4096) not in shapes and (10, 6, 16) not in shapes and (2, 2, 6, 16) in shapes


def test_stages_exchange_only_activations_in_their_loop(compiled):
    with in_stages(stages=4, microbatches=8).scope():
        model = Stack([Block() for _ in range(4)])
    model.fit(*tokens(16), verbose=0)
    text = compiled["train_step"][-1].hlo_modules()[0].to_string()
    lines = [x for x in text.splitlines() if "/while/body" in x]
    found = {
        x for line in lines for x in re.findall(r"(\S+) (all-\w+|collective-permute)\S*\(", line)
    }
    assert {kind for _, kind in found} == {"collective-permute"}
    assert all("[1,2,6" in shape for shape, _ in found)


def lora(name, **options):
    model = causal_lm(name, **options)
    model.backbone.enable_lora(2)
    return language_models.compiled(model)


def mixtral():
    from keras_hub import models

    backbone = models.MixtralBackbone(64, 2, 4, 16, 32, 2, num_experts=4, router_aux_loss_coef=1.0)
    return language_models.compiled(models.MixtralCausalLM(backbone, preprocessor=None))


HUB_MODELS = {
    "Gemma": (
        lambda: causal_lm("Gemma", 5, use_sliding_window_attention=True, sliding_window_size=3),
        {"tensor": 2},
    ),
    "GPT-2": (lambda: causal_lm("GPT2", 3, dropout=0.1), {"fsdp": 2, "context": 2}),
    "LoRA": (lambda: lora("Llama", layers=4), {"fsdp": 2, "remat": "full"}),
    "experts": (mixtral, {"expert": 2, "fsdp": 2}),
}


@pytest.mark.keras_hub
@pytest.mark.slow(but=["experts"])
@pytest.mark.parametrize("name", HUB_MODELS)
def test_language_models(name):
    build, options = HUB_MODELS[name]
    reference, model = twins(build, in_stages(microbatches=2, **options))
    assert_fits_alike(reference, model, *language_models.batch(8))
    assert blocks_in_stages(model) == [model.backbone.num_layers]


@pytest.mark.keras_hub
@pytest.mark.slow(but=["Qwen3Moe"])
@pytest.mark.parametrize("family", [x for x in packed_test.FAMILIES if " " not in x])
def test_families_with_packed_documents(family):
    options = {"num_layers": 4}
    if family in ("Gemma3n", "SmolLM3"):
        options |= {"layer_types": ["full_attention"] * 4, "rope_layer_enabled_list": [True] * 4}
    if family == "Gemma3n":
        options |= {"num_hidden_layers": 4, "intermediate_size": [48] * 4}

    def build():
        return kd.packed(packed_test.causal_lm(family, **options))

    reference, model = twins(build, in_stages(microbatches=2))
    x = kd.pack(packed_test.DOCUMENTS, 16)[0]
    assert_close(*(m.predict(x, verbose=0) for m in (model, reference)), 2e-4)
    assert blocks_in_stages(model) == [4]


@pytest.mark.keras_hub
def test_packed_documents_and_then_generation():
    reference, model = twins(lambda: causal_lm("Llama"), in_stages(microbatches=2))
    x, y, weights = kd.pack([integers(64, 3 + n % 5, seed=n) for n in range(10)], 12)
    pair = [kd.packed(each) for each in (reference, model)]
    for each in pair:
        each.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert_fits_alike(*pair, x, y, sample_weight=weights)
    assert blocks_in_stages(pair[1]) == [2]
    prompts = language_models.batch(4)[0]
    assert_close(*(m.generate(prompts, stop_token_ids=None) for m in (model, reference)))


def test_float8_scales_follow_the_whole_batch():
    def build():
        blocks = [Block(), Block()]
        for block in blocks:  # Keras would round a bias, and its gradient, to bfloat16.
            block.up = layers.Dense(16, use_bias=False, dtype="float8_from_float32")
        return Stack(blocks)

    reference, model = twins(build, in_stages(data=2, microbatches=2))
    assert_fits_alike(reference, model, *tokens(8), batch_size=4)


@pytest.mark.slow(but=["mixup"])
@pytest.mark.parametrize(
    "mix",
    [
        pytest.param(lambda x: ops.roll(x, 1, 0), id="mixup"),
        pytest.param(lambda x: ops.einsum("atd,btd,bte->ate", x, x, x), id="pairs"),
        pytest.param(lambda x: x / x.shape[0], id="size"),
    ],
)
def test_blocks_that_mix_rows_are_named(mix):
    class Mixing(Block):
        def call(self, x):
            return super().call(mix(x))

    with in_stages(microbatches=2).scope():
        model = Stack([Mixing(name=f"b{n}") for n in range(2)])
    with pytest.warns(kd.LayoutWarning, match="(?s)mix the rows.*b1"):
        model.predict(tokens(4)[0], verbose=0)


def test_remat_selects_the_blocks():
    def build():
        return Stack([layers.Dense(8, "tanh") for _ in range(3)])

    distribution = in_stages(remat=lambda x: getattr(x, "units", 0) == 8)
    reference, model = twins(build, distribution)
    assert_fits_alike(reference, model, *tokens(4))
    assert blocks_in_stages(model) == [3]


def test_own_train_step():
    class Own(Stack):
        def train_step(self, state, data):
            weights, fixed, slots, metrics = state

            def loss_of(weights):
                logits, new = self.stateless_call(weights, fixed, data[0])
                return ops.square(ops.mean(ops.abs(logits))), new

            (loss, fixed), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {"own": loss}, (weights, fixed, slots, metrics)

    reference, model = twins(lambda: Own([Block(0.1), Block(0.1)]), in_stages(microbatches=2))
    assert_fits_alike(reference, model, *tokens(4))
    assert blocks_in_stages(model) == [2]


def test_checkpoint_moves_to_another_mesh(tmp_path):
    def build():
        return Stack([Block(), Block()])

    reference, model = twins(build, in_stages(fsdp=2, microbatches=2))
    assert_fits_alike(reference, model, *tokens(4))
    model.save_weights(tmp_path / "a.weights.h5")
    with fsdp().scope():
        other = build()
        other.optimizer.build(other.trainable_variables)
    other.load_weights(tmp_path / "a.weights.h5")
    assert_fits_alike(reference, other, *tokens(4))


def with_skips(blocks, x):
    earlier = [ops.sin(x), x]
    for block in blocks:
        earlier.append(block(earlier[-1], earlier[-2], ops.cos(x)))
    return earlier[-1]


class Summing(Block):
    def call(self, x, total):
        return x + self.down(self.up(x)), total + ops.mean(x)


def with_total(blocks, x):
    total = ops.zeros(())
    for block in blocks:
        x, total = block(x, total)
    return x * total


def side_by_side(blocks, x):
    return sum(block(x) for block in blocks)


@pytest.mark.parametrize(
    ("kind", "run", "message"),
    [
        (Conditioned, with_skips, "'b2' cannot run in a pipeline: it takes a result of 'b0'"),
        (Summing, with_total, r"'b2' cannot run in a pipeline: its input of shape \(\) from 'b1'"),
        (Block, side_by_side, "(?s)'stack' has no run of blocks.*b0.*batch_dim_name"),
    ],
)
def test_what_a_stage_cannot_carry_is_an_error_that_loses_nothing(kind, run, message):
    with in_stages().scope():
        model = Stack([kind(name=f"b{n}") for n in range(4)], run)
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(*tokens(8), verbose=0)
    assert_close(model.get_weights(), before, 0)


def test_model_without_blocks_or_a_compiled_step_is_an_error():
    with in_stages().scope():
        plain, eager = mlp(), Stack([Block(), Block()])
    with pytest.raises(ValueError, match=r"(?s)'mlp' has no run of blocks.*d1"):
        plain.predict(rows(4)[0], verbose=0)
    eager.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(ValueError, match="needs a compiled step"):
        eager.fit(tokens(4)[0], normal(4, 6, 12), verbose=0)


def test_bubble_and_mixed_rows_are_said(capsys):
    class Centered(Block):
        def call(self, x):
            return super().call(x - ops.mean(x, 0))

    with in_stages(stages=4, microbatches=2).scope():
        model = Stack([Centered(name=f"b{n}") for n in range(4)])
    kd.summary(model)
    assert "expected to be 4 blocks on 4 stages" in capsys.readouterr().out
    with pytest.warns(kd.LayoutWarning) as caught:
        model.predict(tokens(4)[0], verbose=0)
    bubble, mixing = (str(x.message) for x in caught)
    assert "idle for 60%" in bubble and "mix the rows" in mixing and "b3" in mixing
    kd.summary(model)
    assert "'b0' on, 4 blocks on 4 stages, for 2 microbatches; the bubble is 60%" in " ".join(
        capsys.readouterr().out.split()
    )


def deep():
    inputs = keras.Input((1024,))
    x = layers.Dense(1024)(inputs)
    for _ in range(16):
        x = x + layers.Dense(1024)(layers.Dense(8192, "gelu")(x))
    model = keras.Model(inputs, x)
    model.compile("adam", "mse")
    return model


def test_search_picks_a_pipeline_only_where_the_links_are_slow():
    x, devices = np.zeros((8192, 1024), "float32"), kd.gpu_devices("h100-2", 4)
    fast = Ranking(deep, lambda _: (x, x, None), devices, None, node_bandwidth="1000TB/s")
    assert not fast.configurations[0].has_stages
    slow = Ranking(deep, lambda _: (x, x, None), devices, None, node_bandwidth="1Gbps")
    best = slow.configurations[0]
    assert best.arrangement.across.pipeline == 4 and "pipeline_axis" in best.code
    options = {"distribution": best.distribution, "node_bandwidth": "1Gbps", "verbose": False}
    report = kd.dry_run(deep, x, x, **options)
    assert "16 blocks on 4 stages" in str(report) and "bubble" in report.to_dict()["pipeline"][0]
    assert 0.7 < best.predicted_step_seconds / report.step_seconds < 1.3
    crossing = {
        each.axes for each in report.collectives if each.crosses_slices and each.bytes > 2**20
    }
    assert crossing == {("pipeline",)}


def test_search_goes_on_without_pipelines_that_the_model_refuses(monkeypatch):
    def estimate(self, original=PipelineEstimator.estimate):
        return original(self)._replace(seconds=0)

    def build():
        return Stack([Summing() for _ in range(4)], with_total)

    monkeypatch.setattr(PipelineEstimator, "estimate", estimate)
    found = kd.search(build, *tokens(8), devices=kd.gpu_devices("l4-2"), verbose=False)
    assert found[0].report.fits and "Pipelines are left out" in str(found)
