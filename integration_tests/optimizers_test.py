"""Slots take their weight's layout, under keys that rules can name."""

import inspect

import keras
import pytest

import keras_dist as kd
from integration_tests.parity import (
    KERNEL_RULES,
    MLP_RULES,
    assert_fits_alike,
    mlp,
    rows,
    shard_shape,
    shards,
    twins,
    with_rules,
)

O = keras.optimizers  # noqa: E741
WRAPPERS = {
    "LossScaleOptimizer": lambda: O.LossScaleOptimizer(O.Adam()),
    "MultiOptimizer": lambda: O.MultiOptimizer(O.OptimizerMap(O.Adam(), {".*d2.*": O.Nadam()})),
}
EVERY_OPTIMIZER = {
    name: WRAPPERS.get(name, cls)
    for name, cls in inspect.getmembers(O, inspect.isclass)
    if issubclass(cls, O.Optimizer) and cls is not O.Optimizer
}
EVERY_OPTIMIZER["SGD"] = lambda: O.SGD(momentum=0.9)
# Ftrl divides a difference of close roots by its rate, so the default magnifies their rounding.
EVERY_OPTIMIZER["Ftrl"] = lambda: O.Ftrl(learning_rate=0.1)
EVERY_OPTIMIZER["options"] = lambda: O.AdamW(
    use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=2, global_clipnorm=0.1
)


def assert_slots_follow(model):
    variables = kd.get_variable_map(model)
    assert {id(v) for v in model.optimizer.variables} <= {id(v) for v in variables.values()}
    expected = {(8, 16): (8, 8), (16, 4): (8, 4)}
    matrices = [v for v in model.optimizer.variables if v.ndim == 2]
    assert matrices
    assert all(shard_shape(slot) == expected[tuple(slot.shape)] for slot in matrices)
    for key, variable in variables.items():
        assert len(shards(variable)) == 4, key
        if key.startswith("optimizer/") and variable.ndim:
            assert key.removeprefix("optimizer/").rpartition("/")[0] in variables


@pytest.mark.slow(
    but=["Adafactor", "Adam", "LossScaleOptimizer", "MultiOptimizer", "Muon", "options"], on="jax"
)
@pytest.mark.slow(but=["Adam", "LossScaleOptimizer", "SGD"], on="tensorflow")
@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_every_optimizer(name, capsys):
    reference, model = twins(lambda: mlp(EVERY_OPTIMIZER[name]()), with_rules(KERNEL_RULES))
    kd.summary(model, expand=True)
    assert not model.optimizer.built
    listed = capsys.readouterr().out.split()
    assert_fits_alike(reference, model, *rows(32), batch_size=8)
    assert_slots_follow(model)
    assert set(kd.get_variable_map(model)) <= set(listed)

    kd.distribute(reference, with_rules(KERNEL_RULES))
    assert_slots_follow(reference)
    assert list(kd.get_variable_map(reference)) == list(kd.get_variable_map(model))


def test_keys_and_their_order():
    with with_rules(MLP_RULES).scope():
        model = mlp(O.LossScaleOptimizer(O.SGD(momentum=0.5)))
    model.critic_optimizer = O.SGD(momentum=0.5)
    model.critic_optimizer.build(model.weights[:1])
    weights = ["mlp/d1/kernel", "mlp/d1/bias", "mlp/d2/kernel", "mlp/d2/bias"]
    metrics = ["metrics/loss/total", "metrics/loss/count"]
    assert list(kd.get_variable_map(model, include_optimizer=False)) == weights + metrics
    assert not model.optimizer.built
    assert list(kd.get_variable_map(model)) == [
        *weights,
        "optimizer/iteration",
        "optimizer/learning_rate",
        "optimizer/step_counter",
        "optimizer/dynamic_scale",
        "optimizer/inner/iteration",
        "optimizer/inner/learning_rate",
        *(f"optimizer/{key}/momentum" for key in weights),
        "critic_optimizer/iteration",
        "critic_optimizer/learning_rate",
        "critic_optimizer/mlp/d1/kernel/momentum",
        *metrics,
    ]


@pytest.mark.slow(but=["True"], on="tensorflow")
@pytest.mark.parametrize("distributed", [True, False])
def test_optimizer_built_for_the_map_is_rebuilt_for_other_weights(distributed):
    reference, model = twins(mlp, with_rules(MLP_RULES))
    model = model if distributed else keras.models.clone_model(reference)
    model.set_weights(reference.get_weights())
    model.compile("adam", "mse")
    assert "optimizer/mlp/d2/kernel/momentum" in kd.get_variable_map(model)
    for twin in (reference, model):
        keras.utils.set_random_seed(1)
        twin.layers[0].enable_lora(2)
        twin.layers[1].trainable = False
    assert_fits_alike(reference, model, *rows(24), batch_size=8)
    assert len(model.optimizer.variables) == len(reference.optimizer.variables)
    assert "optimizer/mlp/d2/kernel/momentum" not in kd.get_variable_map(model)


def test_rule_that_also_matches_the_weight_does_not_override_its_slots():
    rules = {".*d1.kernel.*": ("batch", "model"), "optimizer/.*d1/kernel/velocity": (None, None)}
    with with_rules(rules).scope():
        variables = kd.get_variable_map(mlp("adafactor"))
    assert shard_shape(variables["optimizer/mlp/d1/kernel/row"]) == (4,)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/column"]) == (8,)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/velocity"]) == (8, 16)


def test_zero_one_shards_only_the_slots():
    reference, model = twins(mlp, kd.DataParallel(shard_optimizer=True))
    assert_fits_alike(reference, model, *rows(48), batch_size=16)
    variables = kd.get_variable_map(model)
    assert shard_shape(variables["mlp/d1/kernel"]) == (8, 16)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/momentum"]) == (8, 2)
    assert shard_shape(variables["optimizer/mlp/d1/bias/velocity"]) == (2,)
