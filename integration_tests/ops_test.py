"""The sharded functions against their formulas, with nothing of Keras patched."""

import functools

import keras
import numpy as np
import pytest
from keras import ops

from integration_tests.parity import ON_JAX, assert_close, integers, mesh_of, normal
from integration_tests.programs import with_gradients
from keras_dist.backends import backend
from keras_dist.backends.kernels import AttentionOptions
from keras_dist.compat.patch import unwrapped
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.ops.attention import op as attention
from keras_dist.ops.experts import shards as experts
from keras_dist.ops.experts.formulas import Plain
from keras_dist.ops.lookup import lookup
from keras_dist.ops.loss.tiles import Measure, Projection, TiledHead, Weight
from keras_dist.ops.loss.tiling import tiling_for
from keras_dist.ops.remat.recompute import recomputed
from keras_dist.patches import dispatcher, table
from keras_dist.runtime.activation import patches


@pytest.fixture
def roles(monkeypatch):
    """TensorFlow keeps its own rows, without which nothing runs on a mesh there."""
    own = [row for row in backend().patches if str(row.targets).startswith("tensorflow")]
    dispatcher.uninstall()
    monkeypatch.setattr(patches, "install", functools.partial(dispatcher.install, own))
    patches.install()
    yield AxisRoles(mesh_of(rows=2, width=2).abstract_mesh, ("rows",), ("rows",), ("width",))
    assert unwrapped(keras.Layer.__call__) is keras.Layer.__call__
    table.install()


def assert_same_function(ours, formula, *operands):
    assert_close(with_gradients(ours, *operands), with_gradients(formula, *operands), 1e-4)


@pytest.mark.parametrize("axes", [(("rows",), (), ("width",)), None], ids=["mesh", "one device"])
def test_attention(roles, axes, short_is_long):
    sees = np.tri(19, dtype=bool) & (np.arange(19) < np.reshape([19, 11], (2, 1, 1, 1)))

    def tiled(*operands):
        mask, split = ops.array(sees[:, :, -1:]), attention.Split(roles.mesh, axes)
        options = AttentionOptions(is_causal=True, soft_cap=3.0)
        result, path, _ = attention.dot_product_attention(operands, None, mask, 0.5, options, split)
        assert path.startswith("a loop over tiles")
        return result

    def formula(query, key, value):
        key, value = ops.repeat(key, 2, 2), ops.repeat(value, 2, 2)
        scores = 3 * ops.tanh(ops.einsum("bthd,bshd->bhts", query, key) / 6)
        return ops.einsum("bhts,bshd->bthd", ops.softmax(ops.where(sees, scores, -1e9)), value)

    assert_same_function(
        tiled, formula, *(normal(2, 19, n, 4, seed=i) for i, n in enumerate((4, 2, 2)))
    )


@pytest.mark.parametrize("splits_head", [False, True])
def test_tiled_loss(roles, splits_head):
    hidden, kernel, labels = normal(4, 9, 6), normal(6, 20, seed=1), integers(20, 4, 9)
    entropy = functools.partial(ops.sparse_categorical_crossentropy, from_logits=True)
    tiling = tiling_for(roles, 36, 6, 20, on_cpus=True, splits_head=splits_head, padded_axes=())
    assert tiling.tiles > 1

    def tiled(hidden, kernel):
        weights = [Weight(kernel, None, True)]
        head = Projection(hidden, weights, 20, lambda x, own: ops.matmul(x, own[0]))
        found = TiledHead([head], (4, 9), tiling, True).run(
            [Measure(entropy, labels)], [normal(4, 9, seed=9)]
        )
        return ops.concatenate([ops.ravel(x) for x in (*found.values, *found.gradients)])

    expected = with_gradients(lambda x, w: entropy(labels, ops.matmul(x, w)), hidden, kernel)
    flat = np.concatenate([x.ravel() for x in keras.tree.flatten(expected)])
    actual, _ = with_gradients(
        lambda x: ops.stop_gradient(tiled(hidden + x, kernel + x)) + x, np.float32(0)
    )
    assert_close(actual, flat, 1e-4)


def test_grouped_matmuls(roles):
    chosen = np.argsort(normal(4, 6, 4, seed=3)) < 2

    def sparse(x, gates, up, down):
        split = experts.Split(roles, ("rows",), [(("rows",), (), ())] * 2, lambda _: False)
        return experts.mix(Plain(ops.tanh), x, ops.exp(gates) * chosen, 2, [up, down], split)

    def dense(x, gates, up, down):
        each = ops.einsum("btei,eiw->btew", ops.tanh(ops.einsum("btw,ewi->btei", x, up)), down)
        return ops.sum(each * (ops.exp(gates) * chosen)[..., None], 2)

    chosen, shapes = chosen.astype("float32"), [(4, 6, 5), (4, 6, 4), (4, 5, 3), (4, 3, 5)]
    assert_same_function(sparse, dense, *(normal(*x, seed=i) for i, x in enumerate(shapes)))


def test_lookup(roles):
    ids = integers(12, 4, 5).astype("int32")

    def sharded(rows):
        return lookup(
            rows * 2, ops.array(ids), "float32", roles.mesh, ("rows", "width"), (("rows",), ())
        )

    assert_same_function(sharded, lambda rows: ops.take(rows * 2, ids, axis=0), normal(12, 3))


def test_rematerialization(roles):
    calls = []

    def block(x, given):
        calls.append(x)
        return {"y": ops.tanh(ops.matmul(ops.sin(x), given["kernel"])), "note": given["note"]}

    def saved(x, kernel):
        result = recomputed(
            backend().autodiff.checkpoint, block, ((x, {"kernel": kernel, "note": "kept"}), {})
        )
        assert (result["note"], len(calls)) == ("kept", 1)
        return result["y"]

    def plain(x, kernel):
        return ops.tanh(ops.matmul(ops.sin(x), kernel))

    assert_same_function(saved, plain, x := normal(4, 3), kernel := normal(3, 5))
    if ON_JAX:
        import jax

        calls.clear()
        assert str(jax.make_jaxpr(jax.grad(lambda x: saved(x, kernel).sum()))(x)).count("tanh") == 2
