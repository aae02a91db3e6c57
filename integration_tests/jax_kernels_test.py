"""The way to the GPUs' and TPUs' attention kernels, run on CPUs and compared with the formula."""

import pytest

from integration_tests.emulated_gpu import emulate, without_trials
from integration_tests.kernel_cases import CASES, check_case
from integration_tests.parity import fsdp_2d


@pytest.mark.parametrize("kernel", ["cudnn", "tokamax"])
@pytest.mark.parametrize("name", CASES)
def test_x(name, kernel, monkeypatch):
    emulate(monkeypatch, kernel)
    without_trials(monkeypatch)
    print(name, check_case(CASES[name], fsdp_2d(), monkeypatch))
