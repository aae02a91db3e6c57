"""AutoParallel: one device's numbers, and the answers that are known."""

import functools
import itertools
import re

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.language_models import batch, causal_lm
from integration_tests.manual_test import with_block
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    shard_shape,
    twins,
)

# Links so fast that sharding pays even for models of a test's size.
SLOW_CHIP = kd.Hardware("1GiB", memory_bandwidth=1e6, flops=1e6, link_bandwidth=1e7)


def automatic(**options):
    return kd.AutoParallel(mesh_of(batch=2, model=2), batch_dim_name="batch", **options)


def dense(width, depth=2):
    hidden = [keras.layers.Dense(width, "tanh", name=f"d{index}") for index in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *hidden], name="net")
    model.compile("adam", "mse")
    return model


def stepped(distribution, width, count, depth=2):
    with distribution.scope():
        model = dense(width, depth)
    assert shard_shape(model.weights[0]) == (width // 4, width)
    model.train_on_batch(normal(count, width), normal(count, width))
    return model


def resnet():
    layers, images = keras.layers, keras.Input((8, 8, 3))
    x = layers.Conv2D(8, 3, padding="same")(images)
    y = layers.ReLU()(
        layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", use_bias=False)(x))
    )
    x = layers.MaxPool2D()(x + layers.DepthwiseConv2D(3, padding="same")(y))
    model = keras.Model(images, layers.Dense(4)(layers.Flatten()(x)))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def recurrent():
    stack = [keras.layers.Embedding(12, 8), keras.layers.GRU(8), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, keras.layers.Dense(4)])
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def masked():
    """This layer sets its mask in its call."""
    embedding = keras.layers.ReversibleEmbedding(4, 8, mask_zero=True)
    stack = [embedding, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    model.compile("sgd", "mse")
    return model


@keras.ops.custom_gradient
def halved_gradient(x):
    return keras.ops.tanh(x), lambda *args, upstream=None: (args[0] if args else upstream) / 2


def nested():
    """Rematerialization, a custom gradient, and the branch of gradient accumulation."""
    with keras.RematScope("list_of_layers", layer_names=["again"]):
        between = keras.layers.LayerNormalization(name="again")
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    return mlp(optimizer, between, keras.layers.Lambda(halved_gradient, output_shape=(16,)))


@pytest.mark.slow(but=["mlp"])
@pytest.mark.versions(only=["mlp"])
@pytest.mark.parametrize(
    ("build", "data"),
    [
        (mlp, rows(11)),
        (resnet, (normal(8, 8, 8, 3), normal(8, 4))),
        (recurrent, (integers(12, 8, 3), normal(8, 4))),
        (lambda: with_block("pair"), rows(8)),
        (masked, (integers(4, 8, 3) | np.int32([1, 0, 0]), normal(8, 4))),
        (nested, rows(8)),
        *(
            pytest.param(
                lambda name=name: causal_lm(name, 1), batch(8), marks=pytest.mark.keras_hub
            )
            for name in ("GPT2", "Llama")
        ),
    ],
    ids=["mlp", "resnet", "recurrent", "manual region", "masked", "nested", "gpt2", "llama"],
)
def test_trains_to_one_devices_numbers(build, data):
    reference, model = twins(build, distribution := automatic(hardware=SLOW_CHIP))
    assert distribution.plan is distribution.plan_for(model) is None
    assert_fits_alike(reference, model, *data, batch_size=4, tolerance=1e-4)
    plan = distribution.plan_for(model)
    assert not any("seed" in rule for rule in plan.layout_map)
    assert plan.replicated_ops.keys() <= {"Unique", "Range", "StatelessRandomGetKeyCounter"}
    assert plan.predicted.seconds < plan.baselines["Data parallel"].seconds
    for key, variable in kd.get_variable_map(model).items():
        counts = [2 ** len(axes) for axes in plan.variables.get(key, ())]
        assert not counts or shard_shape(variable) == tuple(np.array(variable.shape) // counts)


def test_later_steps_keep_the_plan_and_its_rules_run_elsewhere(tmp_path):
    reference, model = twins(mlp, distribution := automatic(hardware=SLOW_CHIP))
    x, y = rows(11)
    assert_close(model.predict(x, 4, verbose=0), reference.predict(x, 4, verbose=0))
    assert distribution.plan.kind == "predict"
    assert_fits_alike(reference, model, x[:4], y[:4], validation_data=(x, y))
    plan = distribution.plan
    assert_fits_alike(reference, model, x, y, batch_size=4)
    assert distribution.plan is plan and plan.kind == "train"
    assert re.search("mlp/d1/kernel.*This plan.*Data parallel.*FSDP.*Pruned", str(plan), re.S)

    plan.layout_map.save(tmp_path / "plan.json")
    rules = kd.LayoutMap.load(tmp_path / "plan.json", mesh_of(batch=2, model=2))
    reference, other = twins(mlp, kd.ModelParallel(None, rules, batch_dim_name="batch"))
    assert_fits_alike(reference, other, x[:4], y[:4])
    layouts = [
        {k: kd.get_layout(v) for k, v in kd.get_variable_map(m).items()} for m in (model, other)
    ]
    assert layouts[0] == layouts[1]


def test_callbacks_may_evaluate_first_and_predict_with_a_part_of_the_model():
    reference, model = twins(mlp, automatic(hardware=SLOW_CHIP))
    x, y = rows(8)
    part = keras.Model(model.inputs[0], model.get_layer("d1").output)
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.evaluate(x, y, verbose=0),
        on_epoch_end=lambda *_: part.predict(x[:1], verbose=0),
    )
    model.fit(x, y, epochs=2, shuffle=False, verbose=0, callbacks=[callback])
    reference.fit(x, y, epochs=2, shuffle=False, verbose=0)
    assert_close(model.get_weights(), reference.get_weights())


def test_batch_that_outgrows_the_plan_in_the_middle_of_fit_gets_a_new_one():
    reference, model = twins(lambda: dense(128), distribution := automatic())
    plans = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: plans.append(distribution.plan_for(model))
    )
    for each, callbacks in ((reference, []), (model, [note])):
        batches = ((normal(count, 128), normal(count, 128)) for count in (4, 6, 4096, 6))
        each.fit(batches, steps_per_epoch=4, shuffle=False, verbose=0, callbacks=callbacks)
    assert_close(model.variables, reference.variables)
    assert_close(model.optimizer.variables, reference.optimizer.variables)
    assert plans[0] is plans[1] is not plans[2] is plans[3]
    assert plans[0].variables != plans[2].variables and shard_shape(model.weights[0]) == (128, 128)


def test_predict_plans_again_too_and_slots_that_no_plan_counted_are_created_sharded():
    with (distribution := automatic()).scope():
        model = dense(32)
    first = model.predict(normal(1, 32), verbose=0), distribution.plan
    assert_close(model.predict(normal(4096, 32), 4096, verbose=0)[:1], first[0])
    assert distribution.plan_for(model.layers[0]) is distribution.plan is not first[1]
    slot = kd.get_variable_map(model)["optimizer/net/d0/kernel/momentum"]
    assert (shard_shape(model.weights[0]), shard_shape(slot)) == ((32, 32), (8, 32))


@pytest.mark.backend("tensorflow")
def test_own_train_step_may_update_a_part_of_the_weights():
    import tensorflow as tf

    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = dense(8, 1), dense(8, 1)
            self.compile("adam")

        def call(self, x):
            return self.student(x) - self.teacher(x)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = keras.ops.mean(self(data) ** 2)
            weights = self.student.trainable_variables
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"error": loss}

    reference, model = twins(Distiller, distribution := automatic(hardware=SLOW_CHIP))
    assert_fits_alike(reference, model, normal(8, 8), batch_size=4)
    assert sum(key.endswith("momentum") for key in distribution.plan.variables) == 2


@pytest.mark.backend("jax")
@pytest.mark.parametrize("is_traceable", [True, False])
def test_layer_that_turns_jit_off_is_named(is_traceable):
    class Eager(keras.layers.Layer):
        def call(self, x, training=False):
            return np.asarray(x) * 1 if training and not is_traceable else x

    def build():
        (layer := Eager(name="eager")).supports_jit = False
        model = keras.Sequential([keras.Input((8,)), layer, keras.layers.Dense(4)])
        model.compile("sgd", "mse")
        return model

    reference, model = twins(build, distribution := automatic())
    with pytest.warns(kd.LayoutWarning, match="'eager' .* supports_jit=False"):
        assert_fits_alike(reference, model, *rows(4), replicated=True)
    assert (distribution.plan is not None) == is_traceable


@pytest.mark.backend("jax")
def test_batch_that_takes_another_path_gets_constraints_of_its_own(monkeypatch):
    from keras_dist.backends.jax import plan_constraints

    def build():
        return mlp("sgd", keras.layers.Lambda(lambda x: x if x.shape[0] == 8 else x * x))

    applied, apply = [], plan_constraints._with_constraints
    monkeypatch.setattr(
        plan_constraints,
        "_with_constraints",
        lambda *given: applied.append(given[2]) or apply(*given),
    )
    reference, model = twins(build, distribution := automatic(hardware=SLOW_CHIP))
    assert_fits_alike(reference, model, *rows(12), batch_size=8)
    assert len(applied) == 2 and applied[0] is distribution.plan.constraints
    assert applied[0] and applied[1] and applied[1] != applied[0]


@pytest.mark.backend("jax")
def test_step_that_changes_with_every_trace_is_reported():
    traces = itertools.count()

    def restless(x):
        return functools.reduce(lambda x, _: x * 1.0, range(next(traces)), x)

    with automatic().scope():
        model = mlp("sgd", keras.layers.Lambda(restless))
    with pytest.warns(kd.LayoutWarning, match="not the planned one.*one trace to the next"):
        model.fit(*rows(8), verbose=0)


@pytest.mark.parametrize("hardware", [None, "v5e"])
def test_small_model_with_a_large_batch_is_data_parallel(hardware):
    model = stepped(distribution := automatic(hardware=hardware), width=32, count=4096)
    assert [shard_shape(weight) for weight in model.weights] == [(32, 32), (32,)] * 2
    assert distribution.plan.outputs["net/d0/output"] == (("batch", "model"), ())
    # Each gradient is summed once, and so are a few scalars.
    assert 0 <= distribution.plan.predicted.collective_bytes - 4 * model.count_params() <= 16


def test_wide_layers_with_a_tiny_batch_are_tensor_parallel():
    model = stepped(distribution := automatic(hardware="v5e"), width=2048, count=2)
    assert all(np.prod(shard_shape(weight)) == 2048**2 // 4 for weight in model.weights[::2])
    assert distribution.plan.predicted.collective_bytes < 2048**2 // 20


def test_weights_are_sharded_as_the_limit_falls_until_nothing_fits():
    def held(model):
        return sum(np.prod(shard_shape(weight)) for weight in model.weights)

    slow_links = kd.Hardware("1GiB", 1e12, 1e9, 1e8)
    roomy = stepped(automatic(hardware=slow_links), 64, 256, depth=3)
    with automatic(hardware=slow_links, memory_limit="1KiB").scope():
        model = dense(64, 3)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"least that would do is (\d+) bytes") as refusal:
        model.fit(normal(256, 64), normal(256, 64), 256, verbose=0)
    assert_close(model.get_weights(), before, 0)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    tight = stepped(distribution := automatic(hardware=slow_links, memory_limit=least), 64, 256, 3)
    assert distribution.plan.predicted.peak_bytes == least
    assert held(tight) < held(roomy) / 2


def test_rules_pin_variables_and_outputs():
    layout_map = kd.LayoutMap(mesh_of(batch=2, model=2))
    layout_map.update({"net/d0/kernel": ("model", None), ".*d1/output": (None, "model")})
    with (distribution := automatic(layout_map=layout_map)).scope():
        model = dense(32)
    model.train_on_batch(normal(512, 32), normal(512, 32))
    assert shard_shape(model.weights[0]) == shard_shape(model.optimizer.variables[2]) == (16, 32)
    assert distribution.plan.layout_map["net/d1/output"].axes == (None, "model")


def test_op_without_a_rule_is_named():
    def whitened(x):
        factor = keras.ops.cholesky(keras.ops.transpose(x) @ x + keras.ops.eye(16))
        return x @ keras.ops.stop_gradient(factor)

    layer = keras.layers.Lambda(whitened)
    reference, model = twins(lambda: mlp("sgd", layer), distribution := automatic())
    assert_fits_alike(reference, model, *rows(4), replicated=True)
    assert re.search("lack of a rule:.*(cholesky|CheckNumerics)", str(distribution.plan))


@pytest.mark.backend("jax")
def test_no_weight_is_gathered_across_slices_and_the_plan_repeats():
    mesh = kd.HybridMesh.from_parallelism(devices=kd.gpu_devices("h100-4", 2))
    x, plans = np.zeros((2**15, 256), "float32"), []
    for _ in range(2):
        distribution = kd.AutoParallel(mesh, batch_dim_name=("data", "fsdp"), memory_limit="150MiB")
        report = kd.dry_run(lambda: dense(256, 2), x, x, distribution=distribution)
        plans.append(str(report.plan))
    assert report.fits and plans[0] == plans[1]
    assert {each.kind for each in report.collectives if each.crosses_slices} == {"all-reduce"}


@pytest.mark.backend("jax")
def test_repeated_layers_share_decisions_and_a_time_limit_still_gives_a_plan():
    x, plans = keras.KerasTensor((64, 64)), []
    for depth, seconds in ((24, 60), (48, 1e-6)):
        distribution = automatic(time_limit=seconds, memory_limit=1)
        refused = kd.dry_run(lambda d=depth: dense(64, d), x, x, distribution=distribution)
        assert not refused.fits and refused.compiled is None and refused.advice
        distribution.memory_limit = 2 * refused.peak_bytes
        plans.append(kd.dry_run(lambda d=depth: dense(64, d), x, x, distribution=distribution).plan)
    assert plans[0].decisions == plans[1].decisions
    assert plans[0].gap <= 0.01 < plans[1].gap
    assert plans[1].predicted.peak_bytes <= distribution.memory_limit


@pytest.mark.backend("jax")
@pytest.mark.tpu_compiler
def test_predictions_for_narrow_convolutions_agree_with_the_tpu_compiler():
    """A TPU pads their 64 channels to 128, and data parallelism sums each gradient once."""

    def build():
        options = {"padding": "same", "activation": "tanh", "dtype": "mixed_bfloat16"}
        stack = [keras.layers.Conv2D(64, 3, use_bias=False, **options) for _ in range(3)]
        pooling = keras.layers.GlobalAveragePooling2D(dtype="mixed_bfloat16")
        model = keras.Sequential([keras.Input((160, 160, 3)), *stack, pooling])
        model.compile("adam", "mse")
        return model

    mesh = kd.DeviceMesh((4,), ("batch",), kd.tpu_devices("v4-8"))
    x, y = keras.KerasTensor((128, 160, 160, 3)), keras.KerasTensor((128, 64))
    report = kd.dry_run(build, x, y, distribution=kd.AutoParallel(mesh, batch_dim_name="batch"))
    predicted, traffic = report.plan.predicted, sum(each.bytes for each in report.collectives)
    assert {each.kind for each in report.collectives} == {"all-reduce"}
    assert predicted.collective_bytes == pytest.approx(traffic, rel=0.01)
    # The compiler saves one activation, which the prediction does not count on.
    assert 0 <= predicted.peak_bytes - report.peak_bytes <= 32 * 160 * 160 * 128 * 2


@pytest.mark.parametrize(
    "options",
    [
        {"memory_limit": "14 apples"},
        {"memory_limit": -1},
        {"hardware": "v9"},
        {"hardware": {"flops": 1}},
    ],
)
def test_bad_option_is_refused(options):
    with pytest.raises(ValueError, match=r"memory_limit|'v5e'|memory_bandwidth"):
        automatic(**options)
