"""Which accelerators this machine has, found without starting a backend or using the network."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

NO_TPU = "KERAS_DIST_NO_TPU"
_GOOGLE = "0x1ae0"
_TPU_MODELS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


def visible_gpus() -> list[str]:
    """Returns the usable GPUs' ids, in the format of `CUDA_VISIBLE_DEVICES`."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = map(str.strip, listed.split(","))
        return list(itertools.takewhile(lambda name: name not in ("", "-1", "NoDevFiles"), names))
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return [str(i) for i in range(sum(x.startswith("GPU ") for x in listing.stdout.splitlines()))]


def has_tpu() -> bool:
    if os.environ.get(NO_TPU):
        return False
    return bool(os.environ.get("TPU_ACCELERATOR_TYPE")) or any(
        (device / "vendor").read_text().strip() == _GOOGLE
        and (device / "device").read_text().strip() in _TPU_MODELS
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
