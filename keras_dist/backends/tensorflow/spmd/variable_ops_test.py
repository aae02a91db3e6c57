"""Updates of a sharded variable equal those of an ordinary one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dist as kd
from integration_tests.parity import assert_close, normal, shards, with_rules
from keras_dist.backends.tensorflow.spmd.variable_ops import SCATTERS

ROWS = np.array([[5, 0], [2, 7]])
UPDATES = np.abs(normal(2, 2, 4, seed=1)) + 0.5


def pair(axes, mesh):
    with with_rules({}, mesh).scope():
        sharded = keras.Variable(normal(8, 4), layout=kd.TensorLayout(axes, mesh)).value
    return tf.Variable(normal(8, 4)), sharded


@pytest.mark.parametrize("axes", [(), ("model",), (None, "model"), (("model", "batch"),)])
def test_updates(axes, mesh):
    def update(variable, values):
        for name in sorted(SCATTERS):
            for updates in (values, 1.5):
                getattr(tf.raw_ops, name)(resource=variable.handle, indices=ROWS, updates=updates)
            yield variable.read_value()
        variable.assign_add(variable * 2)
        variable.assign_sub(tf.ones((8, 4)))
        # These have no rule.
        variable[1:6, ::2].assign(tf.zeros((5, 2)))
        variable.scatter_nd_add([[7, 3], [0, 1]], [1.0, 2.0])
        yield variable.gather_nd([[7, 3]])
        yield variable.sparse_read(ROWS)

    plain, sharded = pair(axes, mesh)
    values = kd.distribute_tensor(UPDATES, kd.TensorLayout(("batch", "model"), mesh))
    assert_close(tf.function(lambda: list(update(sharded, values)))(), list(update(plain, UPDATES)))
    assert_close(list(update(sharded, values)), list(update(plain, UPDATES)))
    expected = shards(kd.distribute_tensor(plain, kd.TensorLayout(axes, mesh)))
    assert_close(shards(sharded), expected)


def test_row_out_of_range_and_wrong_shape_are_errors(mesh):
    plain, sharded = pair(("model",), mesh)
    with pytest.raises(tf.errors.InvalidArgumentError):
        sharded.scatter_add(tf.IndexedSlices(tf.ones((1, 4)), [8]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.raw_ops.AssignVariableOp(resource=sharded.handle, value=tf.ones((4, 4)))
    assert_close(sharded, plain, 0)


def test_reads_in_nested_functions_see_the_writes_between_them(mesh):
    def run(variable):
        read = tf.function(lambda: variable + 0)

        def steps():
            results = [variable * 1]
            for _ in range(2):
                results.append(read())
                variable.assign_add(tf.ones((8, 4)))
            return [*results, read()]

        return tf.function(steps)()

    assert_close(*map(run, pair(("model",), mesh)), 0)
