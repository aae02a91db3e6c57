"""TensorFlow's devices, and starting the accelerators."""

import functools
import os

import tensorflow as tf
from tensorflow.dtensor.python import accelerator_util
from tensorflow.experimental import dtensor
from tensorflow.python.eager import context

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"


def use_virtual_devices(count: int) -> bool:
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError:
        return len(tf.config.list_logical_devices("CPU")) == count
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
    kind = (device_type or preferred).upper()
    return [f"{kind.lower()}:{i}" for i in range(len(tf.config.list_logical_devices(kind)))]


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
    short = f"{kind}:{index or 0}"
    return short if short in list_devices(kind) else None
