import pytest

from keras_dist.core.chips import CHIPS, chip_named, parse_gpu_topology

DRIVERS_NAMES = {
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-PCIE-40GB": "a100-40gb",
    "NVIDIA A100 80GB PCIe": "a100",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    "NVIDIA B200": "b200",
    "NVIDIA L4": "l4",
    "Tesla T4": "t4",
    "TPU7x": "tpu7x",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
}


def test_chips_are_known_by_their_own_names_and_their_drivers():
    assert {name: chip_named(name).name for name in DRIVERS_NAMES} == DRIVERS_NAMES
    for name, chip in CHIPS.items():
        assert chip_named(chip.cores.device_name if chip.cores else name) is chip.hardware


@pytest.mark.parametrize(
    "name", ["L40", "NVIDIA A10", "RTX A1000", "GH200", "T400", "H100 PCIe", "A100 MIG 1g.5gb"]
)
def test_similar_name_is_not_taken_for_a_known_chip(name):
    assert chip_named(name) is None


def test_topologies():
    assert parse_gpu_topology("A100-40GB-3") == (CHIPS["a100-40gb"], 3)
    for name in ("h100", "a100-40gb", "h100-0", "v4-8", "l40-8", None, 8):
        with pytest.raises(ValueError, match="not a GPU topology"):
            parse_gpu_topology(name)
