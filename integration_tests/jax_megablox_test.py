"""The TPU's kernel for experts, in interpret mode."""

import functools

import keras
import pytest

from integration_tests.experts_test import Dense
from integration_tests.parity import assert_close, normal, with_experts
from integration_tests.programs import with_gradients
from keras_dist import layers
from keras_dist.backends import backend
from keras_dist.backends.jax.kernels import megablox
from keras_dist.parallel.experts import shards


@pytest.mark.parametrize("tilt", [0, 9], ids=["even", "all alike"])
def test_kernel_equals_the_definition(tilt, monkeypatch):
    calls = []

    def kernel(*operands):
        calls.append(operands[1].shape[0])
        return megablox.grouped_matmul(*operands, interpret=True)

    def call(layer, x, *weights):
        return layer.stateless_call(list(weights), [], x)[0]

    with_kernel = backend()._replace(grouped_matmul=lambda *_: kernel)
    monkeypatch.setattr(shards, "backend", lambda: with_kernel)
    x, results = normal(2, 20, 8) + tilt, []
    for kind, distribution in ((Dense, None), (layers.MixtureOfExperts, with_experts(2))):
        keras.distribution.set_distribution(distribution)
        layer = kind(4, 2, 12)
        layer.build(x.shape)
        weights = [normal(*w.shape, seed=n) / 6 for n, w in enumerate(layer.weights)]
        results.append(with_gradients(functools.partial(call, layer), x, *weights))
    assert_close(*results, tolerance=2e-4)
    assert set(calls) == {2}
