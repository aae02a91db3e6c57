"""What JAX's compiled steps really hold and send."""

import math
import re

import jax
import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests import parity
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import (
    MLP_RULES,
    assert_close,
    fsdp,
    fsdp_2d,
    mesh_of,
    mlp,
    normal,
    rows,
    twins,
    with_rules,
)


def text_of(executable):
    return executable.hlo_modules()[0].to_string()


def collectives(executable, kind):
    """The shapes of the results of each collective of one kind."""
    results = re.findall(rf"= (.*?) {kind}(?:-start)?\(", text_of(executable))
    shapes = (dims for result in results for dims in re.findall(r"\w\[([\d,]*)\]", result))
    return [tuple(map(int, filter(None, dims.split(",")))) for dims in shapes]


@pytest.mark.parametrize("size", [1, 2])
def test_step_is_compiled_once_per_batch_shape(size, compiled):
    with with_rules(MLP_RULES if size > 1 else {}, mesh_of(batch=size, model=size)).scope():
        model = mlp("adam", keras.layers.Dropout(0.1), metrics=["mae"])
    x, y = rows(21)
    for _ in range(2):
        model.fit(x, y, 8, epochs=2, validation_data=(x, y), verbose=0)
        model.predict(x, 8, verbose=0)
        model.train_on_batch(x[:8], y[:8], sample_weight=None)
    steps = {name: len(compiled[f"{name}_step"]) for name in ("train", "test", "predict")}
    # A batch from `train_on_batch` has another structure: it has a third entry.
    assert steps == {"train": 3, "test": 2, "predict": 2}


@pytest.mark.slow(but=["fsdp"])
@pytest.mark.parametrize("distribution", [kd.DataParallel, fsdp])
def test_short_batch_needs_no_more_memory(distribution, compiled):
    with distribution().scope():
        dense = [keras.layers.Dense(256, "tanh") for _ in range(12)]
        model = mlp("adam", *dense)
    model.fit(*rows(2048 + 2047), batch_size=2048, verbose=0)
    full, short = (e.get_compiled_memory_stats().temp_size_in_bytes for e in compiled["train_step"])
    # The padding of uneven shards is masked in a copy, of one activation at a time.
    assert short - full < 1.5 * 4 * 256 * 2048 / model.weights[0].value.sharding.num_devices


def test_evaluating_does_not_copy_the_weights(compiled):
    with fsdp().scope():
        model = mlp("adam", keras.layers.Dense(512), keras.layers.Dense(512))
    model.evaluate(*rows(8), verbose=0)
    assert compiled["test_step"][0].get_compiled_memory_stats().output_size_in_bytes < 1024


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal", "zeros"])
def test_no_device_holds_a_variable_whole_while_it_is_made(name, compiled):
    with fsdp().scope():
        keras.layers.Layer().add_weight((520, 500), name)
    sizes = [
        math.prod(map(int, dims.split(",")))
        for executables in compiled.values()
        for executable in executables
        for dims in re.findall(r"[fu]32\[([\d,]+)\]", text_of(executable))
    ]
    assert max(sizes) == 520 * 500 // 4


def test_fsdp_never_holds_all_weights_at_once(compiled):
    with kd.FullyShardedDataParallel(mesh_of(fsdp=8), batch_dim_name="fsdp").scope():
        model = keras.Sequential(
            [keras.Input((256,))] + [keras.layers.Dense(256, "tanh") for _ in range(16)]
        )
    model.compile("sgd", "mse")
    model.fit(normal(64, 256), normal(64, 256), batch_size=64, verbose=0)
    (step,) = compiled["train_step"]
    assert step.get_compiled_memory_stats().temp_size_in_bytes < 0.5 * 16 * 256 * 256 * 4


@pytest.mark.slow(but=["1"])
@pytest.mark.keras_hub
@pytest.mark.filterwarnings("ignore:FSDP's axes")
@pytest.mark.parametrize("key_value_heads", [2, 1])
def test_llama_block_has_two_all_reduces_forward(key_value_heads, compiled):
    mesh = mesh_of(fsdp=1, tensor=2)
    counts = []
    for blocks in (1, 2):
        with kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", tensor_axis="tensor").scope():
            model = causal_lm("Llama", blocks, width=32, num_key_value_heads=key_value_heads)
        model.predict(batch(6, 10)[0], verbose=0)
        step = compiled["predict_step"][-1]
        counts.append(len(collectives(step, "all-reduce") + collectives(step, "reduce-scatter")))
        if key_value_heads == 2:
            assert collectives(step, "all-gather") == collectives(step, "all-to-all") == []
    assert counts[1] - counts[0] == 2


@pytest.mark.slow(but=["GPT2"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma"])
def test_key_value_cache_is_sharded_over_batch_and_heads(name, compiled):
    with fsdp_2d().scope():
        model = causal_lm(name, layers=3, width=20 if name == "GPT2" else 24)
    model.generate(batch(6, 10)[0], stop_token_ids=None)
    (program,) = compiled["compiled_generate_function"]
    caches = set(re.findall(r"f32\[(\d+),3,2,10,(\d+),\d+\]", text_of(program)))
    assert caches == {("3", "2" if name == "GPT2" else "1")}


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_own_loop_with_a_batch_that_does_not_divide(wrap):
    results = []
    for twin in twins(mlp, fsdp_2d()):

        def loss(weights, x, twin=twin):
            return jax.numpy.sum(twin.stateless_call(weights, [], x)[0] ** 2)

        weights = [weight.value for weight in twin.trainable_variables]
        results.append(wrap(jax.grad(loss))(weights, jax.numpy.asarray(normal(3, 8))))
    assert_close(*results)
    assert np.abs(results[0][0]).max() > 0


def test_manual_region_has_the_collectives_that_were_written(compiled):
    def region(x, weight):
        local = kd.enable_manual_sharding(x, ("batch", "model"))
        part = keras.ops.tanh(local) @ kd.enable_manual_sharding(weight, ("model",))
        shifted = kd.collectives.permute(part, "batch", [(0, 1), (1, 0)])
        total = kd.collectives.all_reduce(shifted * 2, "model")
        return [kd.disable_manual_sharding(y, ("batch",), (8, 6)) for y in (total, total + 1)]

    with with_rules({}).scope():
        x = kd.distribute_tensor(normal(8, 4), ("batch", "model"))
        jax.jit(region)(x, kd.distribute_tensor(normal(4, 6), ("model",)))
    kinds = ("all-reduce", "collective-permute", "all-gather", "all-to-all", "reduce-scatter")
    found = [collectives(compiled["region"][0], kind) for kind in kinds]
    assert found == [[(4, 6)], [(4, 6)], [], [], []]


@pytest.mark.parametrize("rules", [None, {".*embeddings": (("batch", "model"), None)}])
def test_lookup_moves_only_the_rows_asked_for(rules):
    def build():
        model = keras.Sequential(
            [keras.Input((4,), dtype="int32"), keras.layers.Embedding(4096, 8)]
        )
        model.compile("adam", "mse")
        return model

    x, y = parity.integers(4096, 8, 4) - 9, parity.normal(8, 4, 8)
    x[0] = -1, 0, 0, 4095
    distribution = parity.with_rules(rules) if rules else parity.in_context(2, 2)
    parity.assert_fits_alike(*parity.twins(build, distribution), x, y, epochs=2)
    report = kd.dry_run(build, x, y, distribution=distribution)
    assert sum(each.bytes for each in report.collectives) < 4096 * 8
