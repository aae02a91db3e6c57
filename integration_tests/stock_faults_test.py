"""What stock Keras gets wrong when it shards, and must be right here."""

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    KERNEL_RULES,
    MLP_RULES,
    assert_close,
    assert_fits_alike,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    shard_shape,
    twins,
    with_rules,
)


@pytest.mark.slow(but=["65"])
@pytest.mark.parametrize("count", [70, 65])
def test_batch_that_does_not_divide(count):
    def between():
        return keras.layers.BatchNormalization(), keras.layers.Lambda(keras.ops.sort)

    distribution = with_rules(MLP_RULES, mesh_of(batch=4, model=2))
    reference, model = twins(lambda: mlp("adam", *between()), distribution)
    x, y = rows(count)
    assert_fits_alike(reference, model, x, y, batch_size=32, epochs=2)
    assert_close(model.evaluate(x, y, verbose=0), reference.evaluate(x, y, verbose=0))
    assert_close(model.predict(x[:1], verbose=0), reference.predict(x[:1], verbose=0))


class FailingBatches(keras.utils.PyDataset):
    """Reading its later batches fails."""

    def __init__(self, good):
        super().__init__()
        self.good = good

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index >= self.good:
            raise OSError("the disk is gone")
        return rows(8)


class Raising(keras.callbacks.Callback):
    def on_test_batch_end(self, batch, logs=None):
        raise KeyboardInterrupt

    on_predict_batch_end = on_test_batch_end


@pytest.mark.slow(but=["predict"], on="tensorflow")
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_failure_in_a_pass_keeps_weights_and_optimizer_state(method):
    reference, model = twins(mlp, with_rules(MLP_RULES))
    x, y = rows(16)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    data = (x, y) if method == "evaluate" else (x,)
    run = getattr(model, method)
    with pytest.raises(ValueError, match="shape"):
        run(x[:, :5], *data[1:], verbose=0)
    with pytest.raises(Exception, match="the disk is gone"):
        run(FailingBatches(good=4), verbose=0)
    with pytest.raises(KeyboardInterrupt):
        run(*data, batch_size=8, verbose=0, callbacks=[Raising()])
    assert_fits_alike(reference, model, x, y, batch_size=8)


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_failure_in_fit_keeps_the_weights(steps_per_execution):
    with with_rules(MLP_RULES).scope():
        model = mlp(steps_per_execution=steps_per_execution)
    x, y = rows(16)
    if steps_per_execution == 1:
        model.train_on_batch(x, y)  # It leaves state behind in JAX's trainer.
    model.set_weights(before := [weight + 1 for weight in model.get_weights()])
    with pytest.raises(ValueError, match="shape"):
        model.fit(x[:, :5], y, verbose=0)
    assert_close(model.get_weights(), before, 0)
    with pytest.raises(Exception, match="the disk is gone"):
        model.fit(FailingBatches(good=4), shuffle=False, verbose=0)
    assert all(np.isfinite(v.numpy()).all() for v in kd.get_variable_map(model).values())


def test_model_built_and_trained_before_the_distribution_is_moved():
    reference, model = mlp(metrics=["mae"]), mlp(metrics=["mae"])
    model.set_weights(reference.get_weights())
    x, y = rows(16)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    expected = reference.fit(x, y, batch_size=8, shuffle=False, verbose=0).history
    keras.distribution.set_distribution(with_rules(MLP_RULES))
    assert_close(model.fit(x, y, batch_size=8, shuffle=False, verbose=0).history, expected)
    assert_close(model.get_weights(), reference.get_weights())
    variables = kd.get_variable_map(model)
    assert shard_shape(variables["mlp/d1/kernel"]) == (8, 8)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/velocity"]) == (8, 8)
    assert all(kd.get_layout(variable).device_mesh for variable in variables.values())


@pytest.mark.parametrize("rule", ["mlp/d1/kernal", "d1/kernel"])
def test_rule_that_matches_nothing(rule):
    with with_rules({rule: (None, "model")}).scope():
        model = mlp()
    with pytest.warns(kd.LayoutWarning, match=rf"'{rule}'; the nearest keys are \['mlp/d1/kernel'"):
        model.fit(*rows(8), verbose=0)
    model.fit(*rows(8), verbose=0)  # It is said once.


def test_many_unmatched_rules_are_all_named_and_the_first_get_hints():
    with with_rules({f"other_{n}/kernel": (None, "model") for n in range(40)}).scope():
        model = mlp()
    with pytest.warns(kd.LayoutWarning, match="other_39/kernel") as caught:
        model.train_on_batch(*rows(4))
    assert 0 < "".join(str(x.message) for x in caught).count("the nearest keys") < 10


def test_strict_refuses_an_unmatched_rule_before_any_step():
    with with_rules({"d1/kernal": (None, "model")}, strict=True).scope():
        model = mlp()
    before = model.get_weights()
    with pytest.raises(ValueError, match="d1/kernal"):
        model.fit(*rows(8), verbose=0)
    assert_close(model.get_weights(), before, 0)


def odd_model():
    tokens = keras.Input((4,), dtype="int32")
    x = keras.layers.Embedding(50257, 8, name="words")(tokens)
    model = keras.Model(tokens, keras.layers.GroupQueryAttention(4, 4, 1, name="gqa")(x, x))
    model.compile("sgd", "mse")
    return model


ODD_RULES = {"words/embeddings": ("model", "batch"), "gqa/(query|key)/kernel": (None, "model")}


def test_dimension_that_would_be_much_padding_stays_whole_with_one_warning():
    with pytest.warns(kd.LayoutWarning) as caught:
        reference, model = twins(odd_model, with_rules(ODD_RULES, mesh_of(batch=2, model=4)))
        assert_fits_alike(reference, model, integers(50257, 8, 4), normal(8, 4, 8))
    (message,) = [str(w.message) for w in caught if w.category is kd.LayoutWarning]
    assert "'gqa/key/kernel' of shape (8, 1, 4)" in message
    assert "128 B per device, not 32 B" in message
    assert "gqa/query/kernel" not in message and "words/embeddings" not in message
    variables = kd.get_variable_map(model)
    assert shard_shape(variables["words/embeddings"]) == (12565, 4)
    assert shard_shape(variables["gqa/query/kernel"]) == (8, 1, 4)


def test_strict_refuses_a_dimension_that_would_be_much_padding():
    with with_rules(ODD_RULES, strict=True).scope(), pytest.raises(ValueError, match="gqa/key"):
        odd_model()


def test_spec_longer_than_the_variable():
    message = r"'.*d1/kernel' gives 3 axes .*, but 'mlp/d1/kernel' has shape \(8, 16\)"
    distribution = with_rules({".*d1/kernel": ("batch", None, "model")})
    with distribution.scope(), pytest.raises(ValueError, match=message):
        mlp()
    model = mlp()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        kd.distribute(model, distribution)
    assert_close(model.get_weights(), before, 0)
    assert kd.get_layout(model.weights[-1]).device_mesh is None


def test_two_rules_on_one_key():
    with with_rules({".*d2/kernel": ("model", None), "mlp/d2/k.*": ["model"]}).scope():
        assert shard_shape(mlp().weights[2]) == (8, 4)
    distribution = with_rules({".*d2/kernel": ("model", None), "mlp/d2/k.*": (None, "model")})
    with distribution.scope(), pytest.raises(ValueError, match=r"'\.\*d2/kernel'.*'mlp/d2/k\.\*'"):
        mlp()


def test_lists_merged_axes_and_an_open_mesh_size():
    mesh = kd.DeviceMesh((2, -1, 2), ("batch", "fsdp", "model"))
    rules = {".*d1/kernel": [None, ["model", "fsdp"]], ".*d2/kernel": (("batch", "model"), "fsdp")}
    distribution = with_rules(rules, mesh, batch_dim_name=("fsdp", "batch"))
    reference, model = twins(lambda: mlp(steps_per_execution=2), distribution)
    assert_fits_alike(reference, model, *rows(42), batch_size=8, epochs=2)
    assert shard_shape(model.weights[0]) == (8, 4)
    assert shard_shape(model.weights[2]) == (4, 2)
    assert kd.get_layout(model.weights[0]).axes == (None, ("model", "fsdp"))


@pytest.mark.slow(but=["adam/mlp_d1_kernel_momentum"], on="tensorflow")
@pytest.mark.parametrize(
    "rule", ["adam/mlp_d1_kernel_momentum", "optimizer/mlp/d1/kernel/momentum"]
)
def test_rule_on_a_slot(rule):
    distribution = with_rules({**MLP_RULES, rule: ("batch", "model")})
    reference, model = twins(lambda: mlp(keras.optimizers.Adam(name="adam")), distribution)
    assert_fits_alike(reference, model, *rows(24), batch_size=8)
    variables = kd.get_variable_map(model)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/momentum"]) == (4, 8)
    assert shard_shape(variables["optimizer/mlp/d1/kernel/velocity"]) == (8, 8)


def test_adafactor_slots_follow_their_dimension():
    def build():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, name="d1")], name="m")
        model.compile("adafactor", "mse")
        return model

    reference, model = twins(build, with_rules({"m/d1/kernel": ("batch", "model")}))
    assert_fits_alike(reference, model, normal(24, 8), normal(24, 8, seed=1), batch_size=8)
    variables = kd.get_variable_map(model)
    assert kd.get_layout(variables["optimizer/m/d1/kernel/row"]).axes == ("batch",)
    assert kd.get_layout(variables["optimizer/m/d1/kernel/column"]).axes == ("model",)
    assert len(variables) == len({id(v) for v in variables.values()})
    assert {id(v) for v in model.optimizer.variables} <= {id(v) for v in variables.values()}


def test_repeated_paths_get_keys_of_their_own():
    def build():
        towers = [keras.Sequential([keras.layers.Dense(8, name="d")], name="t") for _ in range(2)]
        for tower in towers:
            tower.build((None, 8))
        towers[1].name = "other"
        x = keras.Input((8,))
        model = keras.Model(x, towers[1](towers[0](x)))
        model.compile("adam", "mse")
        return model

    rules = {"t/d/kernel": (None, "model"), "t/d/bias#2": ("model",)}
    reference, model = twins(build, with_rules(rules))
    assert_fits_alike(reference, model, normal(16, 8), normal(16, 8, seed=1), batch_size=8)
    shapes = {key: shard_shape(variable) for key, variable in kd.get_variable_map(model).items()}
    assert shapes["t/d/kernel"] == shapes["t/d/kernel#2"] == (8, 4)
    assert (shapes["t/d/bias"], shapes["t/d/bias#2"]) == ((8,), (4,))
    assert shapes["optimizer/t/d/bias#2/momentum"] == (4,)


def test_lora_factors_follow_their_kernel():
    reference, model = twins(mlp, with_rules(KERNEL_RULES))
    for twin in (reference, model):
        keras.utils.set_random_seed(3)
        for layer in twin.layers:
            layer.enable_lora(2)
    first, second = model.layers
    assert (shard_shape(first.lora_kernel_a), shard_shape(first.lora_kernel_b)) == ((8, 2), (2, 8))
    assert (shard_shape(second.lora_kernel_a), shard_shape(second.lora_kernel_b)) == (
        (8, 2),
        (2, 4),
    )
    assert_fits_alike(reference, model, *rows(24), batch_size=8)


def test_quantizing_outside_the_scope_keeps_the_shards():
    reference, model = twins(mlp, with_rules(KERNEL_RULES))
    reference.quantize("int8")
    model.quantize("int8")
    first, second = model.layers
    assert first._kernel.dtype == "int8"
    assert (shard_shape(first._kernel), shard_shape(first.kernel_scale)) == ((8, 8), (8,))
    assert (shard_shape(second._kernel), shard_shape(second.kernel_scale)) == ((8, 4), (4,))
    x, _ = rows(8)
    assert_close(model.predict(x, verbose=0), reference.predict(x, verbose=0))


def test_refused_layout_does_not_cost_a_quantized_layer_its_weights():
    rules = {".*d2/kernel": (None, ("batch", "model"))}
    reference, model = twins(mlp, with_rules(rules, strict=True))
    reference.quantize("int4")
    model.quantize("int4")
    with pytest.raises(ValueError, match=r"d2/kernel' of shape \(16, 2\)"):
        model.predict(normal(4, 8), verbose=0)
    assert_close(model.get_weights(), reference.get_weights(), 0)


def test_four_bit_packing_keeps_a_rule_written_for_heads():
    def build():
        heads = keras.layers.EinsumDense("bd,dhk->bhk", (4, 6), name="q")
        return keras.Sequential([keras.Input((8,)), heads], name="m")

    reference, model = twins(build, with_rules({"m/q/kernel": (None, "model", None)}))
    reference.quantize("int4")
    model.quantize("int4")
    assert shard_shape(model.layers[0]._kernel) == (8, 6)
    assert_close(model.predict(normal(4, 8), verbose=0), reference.predict(normal(4, 8), verbose=0))


class Several(keras.layers.Layer):
    def call(self, x):
        return {"wide": x * 2, "pair": (x + 1, keras.ops.sum(x, axis=1))}


def test_output_rule_on_nested_outputs():
    with with_rules({"several/output": ("batch", "model")}).scope():
        x = keras.Input((8,))
        outputs = Several(name="several")(x)
        model = keras.Model(x, [outputs["wide"], *outputs["pair"]])
    batch = normal(4, 8)
    expected = [batch * 2, batch + 1, batch.sum(axis=1)]
    assert [shard_shape(y) for y in model(batch)] == [(2, 4), (2, 4), (2,)]
    assert_close(model(batch), expected)
    assert_close(model.predict(batch, verbose=0), expected)


@pytest.mark.versions
def test_no_added_loss_is_taken_for_one_of_an_earlier_call():
    class Penalized(keras.layers.Layer):
        def call(self, x):
            for _ in range(50):
                self.add_loss(keras.ops.ones(()) * 2)
            return x

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [Penalized(), Penalized()]

        def call(self, x):
            self.parts.reverse()  # Each layer's losses get the addresses that the other's had.
            return self.parts[1](self.parts[0](x))

    with kd.DataParallel().scope():
        model = Pair()
    model(x := keras.ops.ones((8, 2)))
    counts = [len(model.stateless_call([], [], x, return_losses=True)[2]) for _ in range(4)]
    assert counts == [100] * 4
