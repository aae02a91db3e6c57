"""Keeping CPU programs that would deadlock out of JAX's persistent compilation cache."""

from typing import Any

import jax

from keras_dist.backends.jax import hlo
from keras_dist.core.types import Function


def key(original: Function, /, options: object, *, devices: Any, **kw: object) -> str | None:
    """Skips the cache for multi-process CPU programs: only process 0 would hit it."""
    listed = getattr(devices, "flat", devices)  # An array before JAX 0.12.2, and then a list.
    processes = {device.process_index for device in listed if device.platform == "cpu"}
    return None if len(processes) > 1 else original(options, devices=devices, **kw)


def forgets_order() -> bool:
    """Whether a cached CPU program may start a loop's collectives before the ones around it."""
    return jax.__version_info__ < (0, 12, 1)


def read(original: Function, /, *args: object, **kwargs: object) -> tuple[Any, int | None]:
    """Reports a miss for a program of several CPUs that has collectives in a loop or a branch."""
    executable, seconds = original(*args, **kwargs)
    devices = [] if executable is None else executable.local_devices()
    if len(devices) > 1 and devices[0].platform == "cpu":
        programs = (hlo.Program(module.to_string()) for module in executable.hlo_modules())
        if any(program.has_nested_collective() for program in programs):
            return None, None
    return executable, seconds
