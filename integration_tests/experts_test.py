"""Sparse experts, against NumPy, the stock model on one device, and the shards on the devices."""

import re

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
    mlp,
    normal,
    rows,
    run_python,
    shard_shape,
    twins,
    with_experts,
)
from integration_tests.programs import with_gradients
from keras_dist.model.records import layer_record

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")


class Dense(kd.layers.MixtureOfExperts):
    """The definition: every expert on every token."""

    def call(self, inputs, mask=None, training=None):
        shares = ops.softmax(self.router(inputs))
        is_chosen = ops.cast(shares >= ops.sort(shares)[..., -self.top_k, None], "float32")
        routing = shares * is_chosen
        routing /= ops.sum(routing, -1, keepdims=True) if self.top_k > 1 else 1
        if training and self.balance_loss:
            counts = ops.ones_like(inputs[..., 0]) if mask is None else ops.cast(mask, "float32")
            load, mean = (ops.einsum("bs,bse->e", counts, x) for x in (is_chosen, shares))
            factor = self.balance_loss * self.num_experts / self.top_k
            self.add_loss(factor * ops.sum(load * mean) / ops.sum(counts) ** 2)
        hidden = ops.einsum("...h,ehi->...ei", inputs, self.up_kernel)
        if self.gated:
            hidden *= self.activation(ops.einsum("...h,ehi->...ei", inputs, self.gate_kernel))
        else:
            hidden = self.activation(hidden)
        return ops.einsum("...ei,eih->...h", hidden * routing[..., None], self.down_kernel)


def mixture(kind=kd.layers.MixtureOfExperts, experts=8, words=16, blocks=1, metrics=None):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(words, 8, keras.initializers.RandomNormal(0, 1), mask_zero=True)(tokens)
    for block in range(blocks):
        x = layers.Add()([x, kind(experts, 2, 16, balance_loss=0.1, name=f"moe_{block}")(x)])
    model = keras.Model(tokens, layers.Dense(words)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss, metrics=metrics)
    return model


def dense_and_sparse(distribution, **options):
    kinds = iter([Dense, kd.layers.MixtureOfExperts])
    return twins(lambda: mixture(next(kinds), **options), distribution)


def text(count, length, words=16):
    return integers(words, count, length), integers(words, count, length, seed=1)


@pytest.mark.slow(but=["16-3-False-shape1-True"])
@pytest.mark.parametrize(
    ("experts", "top_k", "gated", "shape", "is_tilted"),
    [
        (16, 2, True, (3, 40), False),
        (16, 3, False, (90,), True),
        (3, 1, True, (2, 5, 3), True),
        (4, 4, True, (7,), False),
        (16, 2, True, (1,), False),
    ],
)
def test_layer_equals_the_definition_with_no_distribution(experts, top_k, gated, shape, is_tilted):
    x = normal(*shape, 8) + 9 * is_tilted  # All tokens then choose alike.
    results = []
    for kind in (Dense, kd.layers.MixtureOfExperts):
        layer = kind(experts, top_k, 12, gated=gated)
        layer.build(x.shape)
        weights = [normal(*w.shape, seed=n) / 6 for n, w in enumerate(layer.weights)]

        def call(x, *weights, layer=layer):
            return layer.stateless_call(list(weights), [], x)[0]

        results.append(with_gradients(call, x, *weights))
    assert_close(*results, tolerance=2e-4)


DISTRIBUTIONS = {
    "experts": lambda: with_experts(4),
    "all axes": lambda: with_experts(2, context=2, tensor=2),
    "experts and fsdp": lambda: with_experts(2, fsdp=2),
    "data": lambda: kd.DataParallel(mesh_of(batch=3)),
    "fsdp": fsdp,
    "tensor": fsdp_2d,
    "automatic": lambda: kd.AutoParallel(
        mesh_of(batch=2, expert=2), batch_dim_name="batch", expert_axis="expert"
    ),
}


@pytest.mark.slow(but=["experts"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_layer_trains_as_the_definition_does(name):
    reference, model = dense_and_sparse(DISTRIBUTIONS[name]())
    x, y = text(7, 12)
    x[:4] = 5  # In the first batch all tokens choose alike, and the second does not divide.
    assert_fits_alike(reference, model, x, y, batch_size=4, epochs=2)
    assert_close(model.predict(x[-1:, :2], verbose=0), reference.predict(x[-1:, :2], verbose=0))
    if name in ("experts", "experts and fsdp", "automatic"):
        held = shard_shape(model.get_layer("moe_0").up_kernel)
        assert held[0] == (2 if name == "experts" else 4)


def test_plan_chooses_to_split_large_experts():
    reference, model = dense_and_sparse(
        kd.AutoParallel(mesh_of(batch=4), batch_dim_name="batch"), experts=32
    )
    assert_fits_alike(reference, model, *text(4, 8))
    assert shard_shape(model.get_layer("moe_0").up_kernel) == (8, 8, 16)


def test_load_is_logged_through_remat_and_the_fused_loss():
    kinds = iter([(Dense, None), (kd.layers.MixtureOfExperts, [kd.metrics.ExpertLoad()])])

    def build():
        kind, metrics = next(kinds)
        return mixture(kind, words=4096, blocks=2, metrics=metrics)

    reference, model = twins(build, with_experts(2, remat="full"))
    x, y = text(2, 260, 4096)
    loads = []
    for name in ("moe_0", "moe_1"):
        layer = reference.get_layer(name)
        logits = layer.router(keras.Model(reference.input, layer.input[0])(x))
        counts = np.bincount(np.argsort(logits)[..., -2:].ravel())
        loads.append(counts.max() / counts.mean())
    logs = model.train_on_batch(x, y, return_dict=True)
    assert_close([logs["loss"], logs["expert_load"]], [reference.train_on_batch(x, y), max(loads)])
    assert_close(model.get_weights(), reference.get_weights())
    record = layer_record(model)
    assert record.loss_paths["train"].startswith("fused") and "save only" in record.remat_choice


def test_only_active_parameters_and_flops_are_counted(capsys):
    with with_experts(4).scope():
        model = mixture()
    x, y = text(4, 24)
    model.train_on_batch(x, y)
    per_token = 2 * 3 * 8 * 16 + 8 * 8 + 8 * 16  # Two experts, the router and the head.
    assert model.train_function.flops((x, y)) == pytest.approx(6 * x.size * per_token, rel=1e-3)
    kd.summary(model)
    total, active = re.search(
        r"([\d,]+) in total, ([\d,]+) active", capsys.readouterr().out
    ).groups()
    assert (total, active) == (f"{model.count_params():,}", f"{per_token + 16 * 8 + 16:,}")


def test_experts_that_do_not_divide_are_reported():
    with pytest.warns(kd.LayoutWarning, match="6 experts of .*moe_0.* 4 devices .* such as 2"):
        reference, model = dense_and_sparse(with_experts(4), experts=6)
        assert_fits_alike(reference, model, *text(4, 8))
    with with_experts(4, strict=True).scope(), pytest.raises(ValueError, match="no layer of exp"):
        mlp().train_on_batch(*rows(4))


def test_layer_saves_and_loads_in_mixed_precision(tmp_path):
    layer = kd.layers.MixtureOfExperts(4, 2, 8, "gelu", False, 0.5, dtype="mixed_bfloat16")
    model, x = keras.Sequential([keras.Input((6, 8)), layer]), normal(5, 6, 8)
    model.compile("sgd", "mse")
    model.fit(x, x, batch_size=3, verbose=0)
    assert ops.dtype(model(x)) == "bfloat16" and layer.up_kernel.dtype == "float32"
    model.save(tmp_path / "m.keras")
    source = """
        import sys, keras, keras_dist
        model = keras.saving.load_model(sys.argv[1])
        print(model.layers[0].balance_loss, float(keras.ops.sum(model(keras.ops.ones((1, 6, 8))))))
    """
    expected = f"0.5 {float(ops.sum(model(ops.ones((1, 6, 8)))))}"
    assert run_python(source, tmp_path / "m.keras").strip() == expected


@pytest.mark.parametrize(
    "arguments", [(4, 5, 8), (0, 1, 8), (4, 2.0, 8), (4, 2, 8, "silu", True, -1), (True, 1, 8)]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises((ValueError, TypeError), match=r"num_experts|top_k|balance_loss"):
        kd.layers.MixtureOfExperts(*arguments)


def test_expert_axis_exists_only_when_asked_for():
    assert "expert" not in kd.HybridMesh.from_parallelism().axis_names
    mesh = kd.HybridMesh.from_parallelism(ici_expert_parallelism=4)
    assert dict(zip(mesh.axis_names, mesh.shape, strict=True))["expert"] == 4
