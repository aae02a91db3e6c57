"""The kernels for experts on CPUs: the TPUs' in interpret mode, and the GPUs' by XLA's ops."""

import functools
import itertools

import hypothesis
import jax
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

from integration_tests.experts_test import Dense
from integration_tests.parity import assert_close, normal, with_experts
from integration_tests.programs import with_gradients
from keras_dist import layers
from keras_dist.backends import backend
from keras_dist.backends.jax.kernels import ragged_dot
from keras_dist.backends.jax.kernels.megablox import Megablox
from keras_dist.core import expert_sizes


@pytest.mark.slow(but=["tokamax-all alike"])
@pytest.mark.parametrize("tilt", [0, 9], ids=["even", "all alike"])
@pytest.mark.parametrize("library", ["tokamax", "Megablox"])
def test_kernel_equals_the_definition_and_gets_only_the_needed_rows(library, tilt, monkeypatch):
    own = {"tokamax": ragged_dot.RaggedDot(jax.devices()[0], "xla"), "Megablox": Megablox(True)}
    multiplied = []

    def kernel(rows, matrices, sizes, share):
        assert len(matrices) == 2
        jax.debug.callback(multiplied.append, sizes[:-1].sum())
        return own[library](rows, matrices, sizes, share)

    def call(layer, x, *weights):
        return layer.stateless_call(list(weights), [], x)[0]

    monkeypatch.setattr(backend().kernels, "grouped_matmul", lambda *_: kernel)
    monkeypatch.setattr(expert_sizes, "_KERNEL_ROWS", 8)  # A busy device then takes further rounds.
    x, results = normal(4, 20, 8) + tilt, []
    for kind, distribution in ((Dense, None), (layers.MixtureOfExperts, with_experts(4))):
        keras.distribution.set_distribution(distribution)
        layer = kind(8, 2, 12)
        layer.build(x.shape)
        weights = [normal(*w.shape, seed=n) / 6 for n, w in enumerate(layer.weights)]
        results.append(with_gradients(functools.partial(call, layer), x, *weights))
    assert_close(*results, tolerance=2e-4)
    jax.effects_barrier()
    multiplied.clear()
    jax.block_until_ready(jax.jit(functools.partial(call, layer))(x, *weights))
    jax.effects_barrier()
    assert sum(multiplied) == 3 * 4 * 20 * 2  # Three products for each token and choice.
    assert (len(multiplied) > 3 * 4) == bool(tilt)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.integers(0, 100), min_size=4, max_size=4))
def test_weights_gradient_in_tiles_equals_each_groups_product(ends):
    rows, upstream, bounds = normal(100, 3), normal(100, 5, seed=1), [0, *sorted(ends)]
    expected = [rows[a:b].T @ upstream[a:b] for a, b in itertools.pairwise(bounds)]
    found = _in_tiles(rows, upstream, np.diff(bounds).astype("int32"), 1.0)
    assert_close(found, np.stack(expected), 1e-4)


_in_tiles = jax.jit(ragged_dot.in_tiles, static_argnums=3)
