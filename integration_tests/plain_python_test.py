"""What works with a model on one device works with a sharded one: pickles, threads and NaNs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    fsdp_2d,
    mesh_of,
    mlp,
    normal,
    on_host,
    rows,
    shard_shape,
    twins,
)

X, Y = rows(8)


@pytest.mark.versions
def test_pickles_of_variables_tensors_layouts_and_models():
    reference, model = twins(mlp, fsdp_2d())
    assert_fits_alike(reference, model, X, Y)
    for sharded in (model.weights[0], model.weights[0].value, model.optimizer.variables, model(X)):
        assert_close(pickle.loads(pickle.dumps(sharded)), sharded, 0)
    restored = pickle.loads(pickle.dumps(model.weights[0]))
    restored.assign(restored + 1)
    assert_close(restored, reference.weights[0] + 1)
    layout = kd.get_layout(model.weights[0])
    assert pickle.loads(pickle.dumps(layout)) == layout
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(twin(X), reference(X))


@pytest.mark.slow(but=["fsdp"], on="tensorflow")
@pytest.mark.versions
@pytest.mark.parametrize(
    "distribution",
    [fsdp, lambda: kd.AutoParallel(mesh_of(batch=2, model=2), batch_dim_name="batch")],
    ids=["fsdp", "auto"],
)
def test_threads_predict_with_one_model(distribution):
    reference, model = twins(mlp, distribution())
    inputs = [normal(16, 8, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.predict(x, 8, verbose=0), inputs))
    assert_close(results, list(map(reference, inputs)))


EXTREMES = {
    "max": lambda x: keras.ops.max(x, 0),
    "min": lambda x: keras.ops.min(x),
    "argmax": lambda x: keras.ops.argmax(x, 0),
    "logsumexp": lambda x: keras.ops.logsumexp(x, 0),
    "softmax": lambda x: keras.ops.softmax(x, 0),
    "bfloat16": lambda x: keras.ops.max(keras.ops.cast(x, "bfloat16"), 0),
    "segment_max": lambda x: keras.ops.segment_max(x, np.arange(8) % 2, 2),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", EXTREMES)
def test_nan_in_any_shard_gives_one_devices_result(name):
    layout = kd.TensorLayout(("all",), mesh_of(all=4))
    for row in range(0, 8, 2):
        x = normal(8, 3)
        x[row, 1], x[7 - row, 2] = np.nan, -np.inf
        both = (kd.distribute_tensor(x, layout), keras.ops.convert_to_tensor(x))
        assert_close(*map(EXTREMES[name], both))


def test_layout_follows_its_new_mesh():
    layout = kd.TensorLayout(("all",), mesh_of(all=2))
    first = layout.backend_layout
    layout.device_mesh = mesh_of(all=4)
    assert layout.backend_layout == kd.TensorLayout(("all",), mesh_of(all=4)).backend_layout
    assert layout.backend_layout != first
    assert shard_shape(keras.distribution.distribute_tensor(X, layout)) == (2, 8)


@pytest.mark.parametrize("name", ["ModelParallel", "FullyShardedDataParallel", "AutoParallel"])
def test_missing_batch_axis_is_explained(name, mesh):
    with pytest.raises(TypeError, match=r"axis that splits the batch.*'batch', 'model'"):
        getattr(kd, name)(mesh, layout_map=kd.LayoutMap(mesh))


def test_data_parallel_reports_an_axis_with_no_role(mesh):
    with pytest.raises(ValueError, match=r"'model'.*strict"):
        kd.DataParallel(mesh, batch_dim_name="batch", strict=True)
    with pytest.warns(kd.LayoutWarning, match="'model'"):
        kd.DataParallel(mesh, batch_dim_name="batch")


@pytest.mark.backend("tensorflow")
def test_function_traced_before_the_model_moved_uses_the_current_weights():
    import tensorflow as tf

    model = mlp()
    serve = tf.function(lambda x: model(x))
    concrete = serve.get_concrete_function(tf.TensorSpec((None, 8)))
    untrained = on_host(serve(X))
    for distribution in (fsdp(), fsdp_2d()):
        kd.distribute(model, distribution).fit(X, Y, verbose=0)
        assert np.abs(on_host(model(X)) - untrained).max() > 1e-3
        assert_close([serve(X), concrete(tf.constant(X))], [model(X)] * 2)
    gradients = []
    for function in (serve, model):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(function(X) ** 2)
        gradients.append(tape.gradient(total, model.trainable_variables))
    assert_close(*gradients)
