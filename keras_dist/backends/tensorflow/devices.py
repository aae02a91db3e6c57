"""TensorFlow's devices, and starting the accelerators."""

import functools
import os
import re
import warnings
from typing import NoReturn

import tensorflow as tf
from tensorflow.dtensor.python import accelerator_util
from tensorflow.experimental import dtensor
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

from keras_dist.backends import machine
from keras_dist.core.mesh import stack_slices
from keras_dist.runtime.reporting import users_stacklevel

_SINGLE_TASK = "/job:localhost/replica:0/task:0/"


def _is_multi_client() -> bool:
    return accelerator_util.is_initialized() and dtensor.num_clients() > 1


def own_task() -> str:
    """Returns the prefix of the full names of this process's devices."""
    return f"/job:{dtensor.full_job_name()}/" if _is_multi_client() else _SINGLE_TASK


def host() -> str:
    return own_task() + "device:CPU:0"


def _per_process(kind: str) -> int:
    found = tf.config.list_logical_devices(kind.upper())
    if not _is_multi_client():
        return len(found)
    return sum(device.name.startswith(own_task()) for device in found)


def locate(device: str) -> tuple[int, int]:
    """Returns the process that owns a device, and the device's index in that process."""
    kind, _, index = device.partition(":")
    return divmod(int(index), _per_process(kind))


def full_name(device: str) -> str:
    process, index = locate(device)
    task = f"/job:{dtensor.full_job_name(process)}/" if _is_multi_client() else _SINGLE_TASK
    return f"{task}device:{device.partition(':')[0].upper()}:{index}"


def use_virtual_devices(count: int) -> bool:
    cpu = tf.config.list_physical_devices("CPU")[0]
    virtual = [tf.config.LogicalDeviceConfiguration()] * count
    try:
        tf.config.set_logical_device_configuration(cpu, virtual)
    except RuntimeError:
        return _per_process("cpu") == count
    return True


def take_gpus(ids: tuple[int, ...]) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and max(ids) >= len(gpus):
        raise ValueError(f"local_device_ids is {list(ids)}, but there are {len(gpus)} GPU(s).")
    try:
        tf.config.set_visible_devices([gpus[index] for index in ids if gpus], "GPU")
    except RuntimeError:
        raise ValueError(
            "keras_dist.initialize() came too late: TensorFlow has already taken its GPUs. Call it "
            "first, before any tensor, model or mesh is made."
        ) from None


@functools.cache
def _check_no_accelerator_is_idle() -> None:
    if machine.has_tpu():
        raise ValueError(
            f"This machine has a TPU, which TensorFlow {tf.__version__} cannot use, so it would "
            "train on the CPU. Use JAX: install keras-dist's `tpu` extra, and set "
            f"KERAS_BACKEND=jax. To use the CPU, set {machine.NO_TPU}=1."
        )
    if machine.visible_gpus() and not tf.config.list_physical_devices("GPU"):
        warnings.warn(
            "TensorFlow cannot use this machine's GPUs, so it trains on the CPU. Install "
            "keras-dist's `tensorflow-cuda` extra.",
            stacklevel=users_stacklevel(),
        )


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
    if device_type is None and preferred == "CPU":
        _check_no_accelerator_is_idle()
    kind = (device_type or preferred).lower()
    processes = dtensor.num_clients() if _is_multi_client() else 1
    return [f"{kind}:{index}" for index in range(processes * _per_process(kind))]


def kind_of(device: str) -> str:
    kind = device.partition(":")[0]
    if kind == "gpu":
        physical = tf.config.get_visible_devices("GPU")[0]
        return tf.config.experimental.get_device_details(physical).get("device_name", kind)
    # A TPU host names its slice, as in "v4-8".
    return os.environ.get("TPU_ACCELERATOR_TYPE", kind).split("-")[0] if kind == "tpu" else kind


def memory_limit(kind: str) -> int | None:
    """Returns the allocator's limit in bytes on this process's first device of that kind."""
    context.ensure_initialized()
    listed = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        for index in range(pywrap_tfe.TF_DeviceListCount(listed)):
            if pywrap_tfe.TF_DeviceListName(listed, index) == f"{own_task()}device:{kind}:0":
                return pywrap_tf_session.TF_DeviceListMemoryBytes(listed, index)
        return None
    finally:
        pywrap_tfe.TF_DeleteDeviceList(listed)


def resolve(device: object) -> str | None:
    """Returns the short name, such as "gpu:1", of a device name or object. None if it is absent."""
    if isinstance(device, tf.DeviceSpec):
        device = device.to_string()
    name = str(getattr(device, "name", device))
    kind, _, index = name.lower().split("/")[-1].removeprefix("device:").partition(":")
    if (task := re.search(r"/task:(\d+)/", name)) and index.isdecimal():
        index = str(int(task[1]) * _per_process(kind) + int(index))
    short = f"{kind}:{index or 0}"
    return short if short in list_devices(kind) else None


def name_of(device: str) -> str:
    return device


def describe(device: str) -> tuple[str, int | None]:
    return kind_of(device), memory_limit("GPU") if device.startswith("gpu") else None


def memory_in_use(device: str) -> tuple[int, int] | None:
    if not device.startswith("gpu"):
        return None
    stats = tf.config.experimental.get_memory_info("GPU:0")  # This process's first.
    return stats["current"], stats["peak"]


def gpu_memory_share() -> float:
    return 0.94  # TensorFlow leaves about 6% to the driver and its libraries.


def slice_of(device: str) -> None:
    """Returns None, since TensorFlow does not report a device's slice."""


def _needs_jax(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("Compile-only devices need JAX. Set KERAS_BACKEND=jax.")


arrange = stack_slices
compile_only_gpus = compile_only_tpus = _needs_jax
