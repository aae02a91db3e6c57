"""The parity helper notices what it is meant to."""

import keras
import pytest

import keras_dist as kd
from integration_tests.mutants import MUTANTS, ROOT
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    assert_shards,
    fsdp,
    mlp,
    rows,
    twins,
    with_rules,
)
from keras_dist.backends import backend


@pytest.mark.parametrize("factor", [4, 1.01])
def test_gradient_of_the_wrong_scale_fails_though_adam_hides_it(factor):
    reference, model = twins(lambda: mlp(keras.optimizers.Adam(epsilon=1e-12)), fsdp())
    apply = model.optimizer.apply
    model.optimizer.apply = lambda grads, *rest: apply([factor * g for g in grads], *rest)
    with pytest.raises(AssertionError, match="momentum"):
        assert_fits_alike(reference, model, *rows(8))
    assert_close(model.get_weights(), reference.get_weights())


def test_model_with_nothing_sharded_fails():
    with pytest.raises(AssertionError, match="No variable is sharded"):
        assert_fits_alike(*twins(mlp, with_rules({})), *rows(8))


@pytest.mark.parametrize("axes", [(), ("fsdp", None)])
def test_weight_in_other_shards_fails(axes):
    _, model = twins(mlp, distribution := fsdp())
    assert_shards(model)
    kernel = model.weights[0]
    moved = kd.distribute_tensor(kernel.numpy(), kd.TensorLayout(axes, distribution.device_mesh))
    backend().arrays.store(kernel, moved)
    with pytest.raises(AssertionError, match="d1/kernel"):
        assert_shards(model)


def test_every_mutant_still_has_its_line():
    texts = {each: (ROOT / "keras_dist" / each.file).read_text() for each in MUTANTS}
    assert [each.fault for each, text in texts.items() if text.count(each.old) != 1] == []
