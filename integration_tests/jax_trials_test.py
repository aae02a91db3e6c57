"""The trials that a kernel must pass, and what happens to one that is made wrong on purpose."""

import dataclasses
import warnings

import jax
import pytest

import keras_dist as kd
from integration_tests.emulated_gpu import Broken, emulate
from integration_tests.kernel_cases import CASES, check_case
from integration_tests.parity import fsdp
from keras_dist.backends import backend
from keras_dist.backends.jax.kernels import grouped_matmul
from keras_dist.backends.jax.kernels.attention import choice
from keras_dist.backends.jax.kernels.attention.splash import Splash
from keras_dist.backends.jax.kernels.megablox import Megablox
from keras_dist.backends.jax.kernels.ragged_dot import RaggedDot
from keras_dist.ops import kernel_trials


@pytest.fixture(autouse=True)
def _nothing_tried_yet(monkeypatch):
    monkeypatch.setattr(kernel_trials, "faults", {})


def trials():
    return backend().kernels.trials_for(fsdp().abstract_mesh)[0]


@pytest.mark.slow(but=["4", "7"])
@pytest.mark.parametrize("number", range(11))
def test_right_kernel_passes_and_any_wrong_result_fails(number, monkeypatch):
    emulate(monkeypatch, "cudnn", "tokamax")
    trial = trials()[number]
    assert len(trials()) == 11 and trial.fault() is None
    wrong = ("output", "query", "key", "value")[number % 4]
    assert wrong in dataclasses.replace(trial, kernel=Broken(trial.kernel, wrong)).fault()


@pytest.mark.slow(but=["1", "6"])
@pytest.mark.parametrize("number", range(7))
def test_tpu_kernels_pass_their_trials(number, monkeypatch):
    monkeypatch.setattr(choice, "kernels_for", lambda _: [Splash(interpret=True)])
    monkeypatch.setattr(grouped_matmul, "kernel_for", lambda *_: Megablox(interpret=True))
    assert len(trials()) == 7 and trials()[number].fault() is None


def test_grouped_matmul_that_ignores_the_sizes_fails():
    right = RaggedDot(jax.devices()[0], "xla")

    def fault(kernel):
        return grouped_matmul.GroupedTrial(kernel, right.device, "bfloat16").fault()

    assert fault(right) is None
    assert "is off by" in fault(lambda x, w, sizes, share: right(x, w, sizes[::-1], share))


@pytest.mark.parametrize(
    ("wrong", "said"),
    [("key", "its key's gradient is off by"), ("compile", "it failed with RuntimeError")],
    ids=["wrong", "failing"],
)
def test_kernel_that_fails_its_trial_gives_way_to_the_next(wrong, said, monkeypatch):
    emulate(monkeypatch, "cudnn", "tokamax")
    first, second = choice.kernels_for(None)
    monkeypatch.setattr(choice, "kernels_for", lambda _: [Broken(first, wrong), second])
    with pytest.warns(kd.LayoutWarning, match=f"cuDNN attention.*{said}.*keras-dist check"):
        path = check_case(CASES["causal"], fsdp(), monkeypatch)
    assert path == "tokamax, causal, because cuDNN failed its check"
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # It is said once.
        assert check_case(CASES["causal"], fsdp(), monkeypatch) == path
    with pytest.raises(ValueError, match=said):
        check_case(CASES["causal"], fsdp(strict=True), monkeypatch)


def test_with_no_kernel_left_the_formula_serves(monkeypatch, short_is_long):
    emulate(monkeypatch, "cudnn")
    broken = [Broken(*choice.kernels_for(None), "compile")]
    monkeypatch.setattr(choice, "kernels_for", lambda _: broken)
    with pytest.warns(kd.LayoutWarning, match="is not used"):
        path = check_case(CASES["padded"], fsdp(), monkeypatch)
    assert path == "a loop over tiles, because cuDNN failed its check"
