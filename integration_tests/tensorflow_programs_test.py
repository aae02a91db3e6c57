"""What TensorFlow's partitioned steps really hold and send."""

import keras
import pytest

import keras_dist as kd
from integration_tests.language_models import batch, causal_lm
from integration_tests.parity import fsdp, fsdp_2d, integers, mesh_of, normal, with_rules
from keras_dist.backends.tensorflow.execution import observed

MEGATRON = {
    ".*token_embedding/embeddings": ("model", None),
    ".*(query|key|value)/kernel": (None, "model", None),
    ".*attention_output/kernel": ("model", None, None),
    ".*(intermediate|gate)_dense/kernel": (None, "model"),
    ".*output_dense/kernel": ("model", None),
}


def step_of(model, *data):
    with observed.set(programs := []):
        model.train_on_batch(*data)
    return max(programs, key=lambda program: len(program.definition.node_def))


@pytest.mark.slow(but=["Llama"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_tensor_parallel_step_gathers_no_weight(name):
    extra = {".*reverse_embeddings": (None, "model")} if name == "Llama" else {}
    with with_rules(MEGATRON | extra).scope():
        model = causal_lm(name, width=32)
    step = step_of(model, *batch(6, 10))
    assert {"BatchMatMulV2", "GatherV2"} <= step.sharded_op_types
    assert [gather for gather in step.gathers if gather.from_variables] == []
    # Nor is a gradient or an update of one ever whole.
    sharded = {tuple(w.shape) for w in model.weights if any(kd.get_layout(w).axes)}
    assert [shape for shape, spec in step.layouts if shape in sharded and not any(spec)] == []


def test_data_parallel_resnet_gathers_nothing():
    with kd.DataParallel(mesh_of(batch=4)).scope():
        model = keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                keras.layers.Conv2D(4, 3, dilation_rate=2),
                keras.layers.BatchNormalization(),
                keras.layers.UpSampling2D(),
                keras.layers.Conv2DTranspose(4, 2),
                keras.layers.Dropout(0.1),
                keras.layers.Reshape((9, 36)),
                keras.layers.LSTM(4, activation="softmax"),
            ]
        )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert step_of(model, normal(8, 8, 8, 3), integers(4, 8)).gathers == []


def test_fsdp_gathers_each_weight_at_its_use(monkeypatch):
    monkeypatch.setenv("KERAS_DIST_CPU_SHORTCUTS", "0")
    with fsdp().scope():
        model = keras.Sequential(
            [keras.Input((64,))] + [keras.layers.Dense(64, "tanh") for _ in range(4)]
        )
    model.compile(keras.optimizers.Adam(global_clipnorm=1.0), "mse")
    step = step_of(model, normal(4, 64), normal(4, 64))
    # Forward for all four layers, and again backward for all but the first.
    assert [(g.from_variables, g.shape) for g in step.gathers] == [(True, (64, 64))] * 7
    sent = [node for node in step.definition.node_def if node.op == "CollectiveGatherV2"]
    assert len(sent) == 7 * 4
    # All but the first wait for an activation, and not only for the collective before them.
    assert all(sum(name.startswith("^") for name in node.input) > 1 for node in sent[4:])


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal", "zeros"])
def test_no_device_holds_a_variable_whole_while_it_is_made(name):
    with fsdp().scope(), observed.set(programs := []):
        keras.layers.Layer().add_weight((64, 128), name)
    (program,) = programs
    assert program.largest_replicated <= 16
    assert program.results[0].spec == ((), ("fsdp",))


@pytest.mark.slow(but=["GPT2"])
@pytest.mark.keras_hub
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma"])
def test_key_value_cache_is_sharded_over_batch_and_heads(name):
    with fsdp_2d().scope():
        model = causal_lm(name, layers=3, width=24)
    with observed.set(programs := []):
        model.generate(batch(6, 10)[0], stop_token_ids=None)
    program = max(programs, key=lambda program: len(program.definition.node_def))
    caches = {spec for shape, spec in program.layouts if shape[:4] == (6, 3, 2, 10)}
    assert caches == {(("fsdp",), (), (), (), ("tensor",), ())}
