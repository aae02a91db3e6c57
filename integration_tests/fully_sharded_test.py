"""`FullyShardedDataParallel` shards a model with no rules."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    fsdp_2d,
    in_stages,
    integers,
    mesh_of,
    mlp,
    normal,
    rows,
    shard_shape,
    shards,
    twins,
)


def layouts(model):
    return {weight.path: kd.get_layout(weight).axes for weight in model.weights if weight.ndim > 1}


def test_largest_dimension_that_divides():
    with fsdp().scope():
        layer = layers.Layer(name="w")
        shapes = [(8, 16), (18, 4), (3, 3, 12, 8), (16,)]
        weights = [layer.add_weight(shape) for shape in shapes]
    assert list(map(shard_shape, weights)) == [(8, 4), (18, 1), (3, 3, 3, 8), (16,)]


def test_matrix_that_would_be_much_padding_is_reported():
    def build():
        return keras.Sequential([keras.Input((5,)), layers.Dense(2, name="odd")])

    with fsdp().scope(), pytest.warns(kd.LayoutWarning, match=r"odd/kernel' of shape \(5, 2\)"):
        build().predict(normal(4, 5), verbose=0)
    with fsdp(strict=True).scope(), pytest.raises(ValueError, match="odd/kernel"):
        build()


@pytest.mark.slow(but=["options1-kernel1"], on="jax")
@pytest.mark.slow(but=["options0-kernel0"], on="tensorflow")
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"batch_dim_name": "fsdp", "extra_data_axis": "data"}, (8, 8)),
        ({"batch_dim_name": ("data", "fsdp")}, (8, 4)),
    ],
)
def test_several_slices(options, kernel):
    distribution = kd.FullyShardedDataParallel(mesh_of(data=2, fsdp=2), **options)
    reference, model = twins(mlp, distribution)
    x, y = rows(22)
    assert_fits_alike(reference, model, x, y, batch_size=8)
    assert shard_shape(model.weights[0]) == shard_shape(model.optimizer.variables[2]) == kernel
    tiles = shards(model(x[:8]))
    assert_close([tiles[device] for device in range(4)], np.split(np.asarray(reference(x[:8])), 4))
    assert distribution.get_data_layout((8, 8)).axes == (("data", "fsdp"), None)


class Pair(layers.Layer):
    def call(self, x):
        whole = kd.TensorLayout((None, None))
        return {"x": (kd.distribute_tensor(x, whole), kd.distribute_tensor(x * 2, whole))}


def test_policy_selects_the_layers_whose_nested_outputs_are_held():
    for policy, shape in ((lambda layer: isinstance(layer, Pair), (2, 8)), (None, (8, 8))):
        with fsdp(auto_wrap_policy=policy).scope():
            outputs = Pair()(keras.ops.ones((8, 8)))
        assert list(map(shard_shape, outputs["x"])) == [shape] * 2


def test_shard_output_replaces_the_rule():
    def by_feature(output, mesh):
        return kd.distribute_tensor(output, kd.TensorLayout((None, "fsdp"), mesh))

    reference, model = twins(mlp, fsdp(shard_output=by_feature))
    assert_fits_alike(reference, model, *rows(16), batch_size=8)
    assert shard_shape(model(rows(8)[0])) == (8, 1)


class Experts(layers.Layer):
    def build(self, shape):
        self.bank = self.add_weight((4, 16, 16), name="bank")

    def call(self, x):
        return keras.ops.mean(keras.ops.einsum("btd,edf->ebtf", x, self.bank), axis=0)


def transformer(key_value_heads, vocabulary):
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(vocabulary, 16, name="words")(tokens)
    x += layers.GroupQueryAttention(4, 4, key_value_heads, name="att")(x, x, use_causal_mask=True)
    y = layers.LayerNormalization()(x)
    y = layers.Dense(32, "silu", name="gate")(y) * layers.Dense(32, name="up")(y)
    x = Experts(name="moe")(x + layers.Dense(16, name="down")(y))
    model = keras.Model(tokens, layers.Dense(vocabulary, name="head")(x))
    model.compile(
        keras.optimizers.Adam(epsilon=1e-4), keras.losses.SparseCategoricalCrossentropy(True)
    )
    return model


@pytest.mark.slow(but=["1-23"], on="jax")
@pytest.mark.slow(but=["2-24"], on="tensorflow")
@pytest.mark.parametrize(("key_value_heads", "vocabulary"), [(2, 24), (1, 23)])
def test_tensor_axis_follows_types_equations_and_shapes(key_value_heads, vocabulary):
    reference, model = twins(lambda: transformer(key_value_heads, vocabulary), fsdp_2d())
    f, t, even = "fsdp", "tensor", key_value_heads == 2
    expected = {
        "words/embeddings": (t, f) if even else (None, (f, t)),
        "att/query/kernel": (f, t, None),
        "att/key/kernel": (f, t, None) if even else (f, None, t),
        "att/attention_output/kernel": (t, None, f),
        "gate/kernel": (f, t),
        "up/kernel": (f, t),
        "down/kernel": (t, f),
        "moe/bank": (t, f, None),
        "head/kernel": (f, t) if even else ((f, t), None),
    }
    assert {path: layouts(model)[path] for path in expected} == expected
    data = integers(vocabulary, 24, 6), integers(vocabulary, 24, 6, seed=1)
    assert_fits_alike(reference, model, *data, batch_size=8)
    assert layouts(kd.distribute(reference, fsdp_2d())) == layouts(model)


def test_convolutions_pair_up_through_normalization():
    with fsdp_2d().scope():
        model = keras.Sequential(
            [
                keras.Input((6, 6, 4)),
                layers.Conv2D(8, 3, name="a"),
                layers.BatchNormalization(),
                layers.Conv2D(8, 3, name="b"),
                layers.Conv2DTranspose(6, 3, name="c"),
            ],
            name="m",
        )
    assert [axes[2:] for axes in layouts(model).values()] == [
        ("fsdp", "tensor"),
        ("tensor", "fsdp"),
        ("tensor", "fsdp"),
    ]


@pytest.mark.slow(but=["sizes2"])
@pytest.mark.parametrize("sizes", [(1, 4, 1), (1, 1, 4), (1, 1, 1), (2, 2, 2)])
def test_axes_of_size_one_are_harmless(sizes):
    mesh = mesh_of(**dict(zip(("data", "fsdp", "tensor"), sizes, strict=True)))
    distribution = kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", tensor_axis="tensor", strict=True
    )
    reference, model = twins(mlp, distribution)
    assert_fits_alike(reference, model, *rows(18), batch_size=8, replicated=sizes[1:] == (1, 1))
    assert np.prod(shard_shape(model.weights[0])) == 8 * 16 // (sizes[1] * sizes[2])


def test_layout_map_overrides_single_variables():
    mesh = mesh_of(fsdp=2, tensor=2)
    layout_map = kd.LayoutMap(mesh)
    layout_map[".*d1/kernel"] = (None, None)
    reference, model = twins(mlp, fsdp_2d(layout_map=layout_map))
    assert_fits_alike(reference, model, *rows(16), batch_size=8)
    assert (shard_shape(model.weights[0]), shard_shape(model.weights[2])) == ((8, 16), (8, 2))


@pytest.mark.slow(but=["int8"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantized_weights_with_lora(mode):
    reference, model = twins(lambda: transformer(2, 24), fsdp_2d())
    for twin in (reference, model):
        twin.quantize(mode, filters=["up", "down", "query", "words"])
        keras.utils.set_random_seed(0)
        twin.get_layer("up").enable_lora(4)
    for weight in model.weights:
        if weight.ndim > 1 and min(weight.shape) > 1:
            assert np.prod(shard_shape(weight)) == np.prod(weight.shape) // 4, weight.path
    tokens = integers(24, 8, 6)
    # A difference in the last bit can round an activation to another of its 255 levels.
    assert_fits_alike(reference, model, tokens, tokens[::-1], batch_size=4, tolerance=1e-3)


def test_no_option_silently_cancels_another():
    mesh = mesh_of(a=2, b=2)
    for options in ({"tensor_axis": "a"}, {"extra_data_axis": "a"}):
        with pytest.raises(ValueError, match="'a' is both batch_dim_name and"):
            kd.FullyShardedDataParallel(mesh, batch_dim_name=("a", "b"), **options)
    with pytest.warns(kd.LayoutWarning, match=r"\['b'\]"):
        kd.FullyShardedDataParallel(mesh, batch_dim_name="a")
    with pytest.raises(TypeError, match="auto_wrap_policy"):
        fsdp(auto_wrap_policy={layers.Dense})


@pytest.mark.backend("tensorflow")
def test_tensorflow_refuses_a_pipeline_by_name():
    with pytest.raises(ValueError, match="pipeline_axis='pipeline' needs JAX"):
        in_stages()
