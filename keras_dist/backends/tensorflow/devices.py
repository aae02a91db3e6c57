"""TensorFlow's devices, and starting the accelerators."""

import functools
import os
import re

import tensorflow as tf
from tensorflow.dtensor.python import accelerator_util
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context

_SINGLE_TASK = "/job:localhost/replica:0/task:0/"


def _is_multi_client() -> bool:
    return accelerator_util.is_initialized() and dtensor.num_clients() > 1


def own_task() -> str:
    """What the full names of this process's devices start with."""
    return f"/job:{dtensor.full_job_name()}/" if _is_multi_client() else _SINGLE_TASK


def host() -> str:
    return own_task() + "device:CPU:0"


def _per_process(kind: str) -> int:
    found = tf.config.list_logical_devices(kind.upper())
    return (
        sum(device.name.startswith(own_task()) for device in found)
        if _is_multi_client()
        else len(found)
    )


def locate(device: str) -> tuple[int, int]:
    """The process that has a device, and its number there."""
    kind, _, index = device.partition(":")
    return divmod(int(index), _per_process(kind))


def full_name(device: str) -> str:
    process, index = locate(device)
    task = f"/job:{dtensor.full_job_name(process)}/" if _is_multi_client() else _SINGLE_TASK
    return f"{task}device:{device.partition(':')[0].upper()}:{index}"


def use_virtual_devices(count: int) -> bool:
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError:
        return _per_process("cpu") == count
    return True


@functools.cache
def _start_accelerators() -> str:
    """Starts DTensor's runtime if there are accelerators, and returns the preferred type."""
    kind = dtensor.preferred_device_type()
    if kind == "CPU" or accelerator_util.is_initialized():
        return kind
    if not context.context()._initialized:
        dtensor.initialize_accelerator_system(kind)
    elif kind == "TPU":
        raise RuntimeError(
            "DTensor must start the TPUs before TensorFlow runs its first op. Make the "
            "DeviceMesh, or call keras_dist.list_devices(), at the top of the program."
        )
    return kind


def list_devices(device_type: str | None) -> list[str]:
    preferred = _start_accelerators()
    kind = (device_type or preferred).lower()
    processes = dtensor.num_clients() if _is_multi_client() else 1
    return [f"{kind}:{index}" for index in range(processes * _per_process(kind))]


def kind_of(device: str) -> str:
    kind = device.partition(":")[0]
    if kind == "gpu":
        physical = tf.config.list_physical_devices("GPU")[0]
        return tf.config.experimental.get_device_details(physical).get("device_name", kind)
    # A TPU host names its slice, as in "v4-8".
    return os.environ.get("TPU_ACCELERATOR_TYPE", kind).split("-")[0] if kind == "tpu" else kind


def resolve(device: object) -> str | None:
    """Reads "gpu:1", TensorFlow's full names, and its device objects."""
    name = (
        device.to_string() if isinstance(device, tf.DeviceSpec) else getattr(device, "name", device)
    )
    kind, _, index = str(name).lower().split("/")[-1].removeprefix("device:").partition(":")
    if (task := re.search(r"/task:(\d+)/", str(name))) and index.isdecimal():
        index = str(int(task[1]) * _per_process(kind) + int(index))
    short = f"{kind}:{index or 0}"
    return short if short in list_devices(kind) else None
