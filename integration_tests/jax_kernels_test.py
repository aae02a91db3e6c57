"""The way to the GPUs' attention kernels, run on CPUs and compared with the plain formula."""

import re

import jax
import numpy as np
import pytest

from integration_tests import families_test
from integration_tests.emulated_gpu import emulate, without_trials
from integration_tests.kernel_cases import (
    CASES,
    assert_same_gradients,
    batches,
    check_case,
    check_layer,
    in_half_precision,
    long_case,
)
from integration_tests.parity import fsdp, fsdp_2d, in_context, twins
from keras_dist.adapters.attention import paths_in
from keras_dist.backends.jax.kernels.attention import fused, mosaic, paths

PADDED, RANGES = "with the lengths of padded rows", "with each query's range of keys"
PACKED = "with packed documents, because cuDNN needs too large a workspace for documents"
PATHS = {
    "unmasked": "cuDNN, full",
    "causal": "cuDNN, causal",
    "padded": f"cuDNN, causal, {PADDED}",
    "odd": f"cuDNN, causal, {PADDED}",
    "few heads": f"cuDNN, causal, {PADDED}",
    "window": f"cuDNN, causal in a window of 9, {PADDED}",
    "encoder": f"cuDNN, full, {PADDED}",
    "cross": f"cuDNN, full, {PADDED}",
    "packed": f"tokamax, causal, {PACKED}",
    "packed window": f"tokamax, causal in a window of 5, {PACKED}",
    "packed encoder": f"tokamax, full, {RANGES}",
    "both ways": f"tokamax, in a window from -5 to +5, {RANGES}, because cuDNN takes no window",
    "prefix": f"tokamax, {RANGES}, because cuDNN takes no range for each query",
    "bias": f"cuDNN, causal, {PADDED} and a bias",
    "capped": "tokamax, causal in a window of 20, with packed documents and a soft cap, because",
}


@pytest.fixture
def on_h100(monkeypatch):
    emulate(monkeypatch, "cudnn", "tokamax")
    without_trials(monkeypatch)


@pytest.mark.slow(but=["odd", "window", "encoder", "packed window", "prefix", "bias", "capped"])
@pytest.mark.versions(only=["packed window", "capped"])
@pytest.mark.parametrize("name", CASES)
def test_mask_reaches_a_kernel_by_its_structure(name, on_h100, monkeypatch):
    assert check_case(CASES[name], fsdp_2d(), monkeypatch).startswith(PATHS[name])


@pytest.mark.slow(but=["cudnn-both ways", "tokamax-odd"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernel", ["cudnn", "tokamax"])
def test_either_library_alone_gives_the_formulas_numbers(name, kernel, monkeypatch):
    emulate(monkeypatch, kernel)
    without_trials(monkeypatch)
    path = check_case(CASES[name], fsdp(), monkeypatch).lower()
    assert path.startswith("the plain formula" if (name, kernel) == ("capped", "cudnn") else kernel)


@pytest.mark.slow(but=["packed", "few heads"])
@pytest.mark.parametrize(
    ("name", "context", "path"),
    [
        ("packed", 4, PATHS["packed"]),
        ("odd", 2, PATHS["odd"]),
        ("bias", 2, PATHS["bias"]),
        ("few heads", 8, f"tokamax, causal, {RANGES}"),
    ],
    ids=["packed", "odd", "bias", "few heads"],
)
def test_kernel_under_a_context_axis(name, context, path, on_h100, monkeypatch):
    monkeypatch.setattr(fused, "SHARED_READING", 0)
    assert check_case(CASES[name], in_context(context), monkeypatch).startswith(path)


@pytest.mark.slow(but=["dropout"])
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("padded", PATHS["padded"]),
        ("packed", PATHS["packed"]),
        ("dropout", f"cuDNN, causal, {PADDED} and dropout"),
    ],
    ids=["padded", "packed", "dropout"],
)
def test_keras_layer_takes_a_kernel_with_one_devices_gradients(name, path, on_h100):
    assert check_layer(name, fsdp_2d(), length=128) == path


@pytest.mark.slow(but=["packed"])
@pytest.mark.parametrize("name", ["packed", "padded window", "prefix"])
def test_long_backward_pass_takes_only_the_chunks_that_meet(name, monkeypatch):
    def recording(*operands, original=mosaic._gradients):
        jax.debug.callback(lambda: pairs.append(1))
        return original(*operands)

    emulate(monkeypatch, "tokamax")
    without_trials(monkeypatch)
    settings = {"CHUNK": 128, "FILLING_KEYS": 0, "_gradients": recording}
    for setting, value in settings.items():
        monkeypatch.setattr(mosaic, setting, value)
    pairs, case = [], long_case(name, 600)
    check_case(case, in_context(1), monkeypatch)
    jax.effects_barrier()
    jax.clear_caches()  # They hold these settings.
    assert 5 <= len(pairs) / len(batches()) < (25 if name == "prefix" else 15)


@pytest.mark.slow(but=["bias"])
@pytest.mark.parametrize("name", ["bias", "prefix"])
def test_dense_masks_and_scores_are_taken_in_chunks(name, monkeypatch):
    sizes = set()

    def recording(self, x, original=paths.InChunks.forward):
        sizes.add((self.dim, self.size))
        return original(self, x)

    emulate(monkeypatch, "cudnn")
    without_trials(monkeypatch)
    monkeypatch.setattr(paths.InChunks, "forward", recording)
    for limit in ("DENSE_ENTRIES", "PLAIN_SCORES"):
        monkeypatch.setattr(fused, limit, 48 * 11)  # Then the last chunk of rows overlaps.
    check_case(CASES[name], in_context(1, 2), monkeypatch)
    assert {0, 2} <= {dim for dim, _ in sizes} and any(48 % size for _, size in sizes)


@pytest.mark.slow(but=["Llama"])
@pytest.mark.keras_hub
@pytest.mark.filterwarnings("ignore::keras_dist.LayoutWarning")  # Its own test checks those.
@pytest.mark.parametrize("name", sorted(families_test.paths_in_manual().keys() - {"RWKV7", "FNet"}))
def test_family_takes_a_kernel_with_one_devices_gradients(name, on_h100):
    reference, model = twins(lambda: in_half_precision(name, 128), in_context(2, 2))
    assert_same_gradients(reference, model, *families_test.batch_for(model, 128), tolerance=0.1)
    found = list(paths_in(model).values())
    assert found and np.all([re.match("cuDNN|tokamax", path) for path in found]), found
    assert any("dense" in path for path in found) == (name == "T5Gemma2")
