"""Examples per second and model FLOPs utilization, during training."""

import threading
import time
import warnings
from collections import deque
from typing import Any, NamedTuple

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of, rows_of, shapes_of
from keras_dist.backends.ownership import spans_processes
from keras_dist.cluster import meetings
from keras_dist.cluster.topology import hardware_of
from keras_dist.core.chips import CHIPS
from keras_dist.core.export import export_in
from keras_dist.core.hardware import check_rate
from keras_dist.core.types import Function, Nested
from keras_dist.model.policy import policy_of
from keras_dist.sharding.device_mesh import as_mesh, flat_devices, resolve_devices
from keras_dist.training.step_function import StepFunction

_MOST_TRACES = 4


class _Work(NamedTuple):
    examples: float = 0
    flops: float = 0
    seconds: float = 0

    def plus(self, other: "_Work") -> "_Work":
        return _Work(*(a + b for a, b in zip(self, other, strict=True)))


def _devices_without_policy(model: keras.Model) -> Any:
    if compat.has_tf_strategy(model):
        raise ValueError(
            "Throughput cannot count the batches of a tf.distribute strategy. Use one of "
            "keras_dist's distributions."
        )
    mesh = getattr(keras.distribution.distribution(), "device_mesh", None)
    if mesh is None:
        return resolve_devices(flat_devices(None)[:1])
    return as_mesh(mesh).abstract_mesh.devices


@export_in("callbacks")
class Throughput(keras.callbacks.Callback):
    """Adds `examples_per_second` and `mfu` to the logs of each step and epoch.

    MFU is the share of the devices' peak that the model's own matmuls and convolutions reach,
    forward and backward. Both figures are for the epoch so far, and leave out validation and the
    steps that compile. List this callback before those that should see them.

    Args:
        peak_flops: One device's peak FLOPs per second. By default it comes from a table of chips.
            For a device that is not in it, `mfu` is left out, with a warning.

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, name="d1")])
    model.compile("adam", "mse")
    throughput = keras_dist.callbacks.Throughput(peak_flops=1e12)
    model.fit(np.ones((64, 8)), np.ones((64, 16)), callbacks=[throughput])
    ```
    """

    async_safe = True  # Steps need not wait for the logs.

    def __init__(self, peak_flops: float | None = None):
        super().__init__()
        if peak_flops is not None:
            check_rate(peak_flops, "peak_flops")
        self.peak_flops = peak_flops
        self._lock = threading.Lock()

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        model, policy = self.model, policy_of(self.model)
        devices = policy.abstract_mesh.devices if policy else _devices_without_policy(model)
        chip = hardware_of(devices)
        peak = self.peak_flops or (chip.flops if chip.name in CHIPS else 0)
        if not peak:
            warnings.warn(
                f"Throughput does not know the peak of a {chip.name!r} device, so it logs no MFU. "
                "Give it one, as in Throughput(peak_flops=1e12).",
                stacklevel=2,
            )
        self._peak = peak * len(devices)
        self._counted: dict[str, tuple[int, float]] = {}
        """A batch's elements and its step's FLOPs, by the batch's shapes."""
        self._programs: set[tuple[int, str]] = set()
        self._pending: deque[tuple[_Work, bool]] = deque()
        # After a `fit` that failed, an earlier wrapper is still there.
        self._function = getattr(model.train_function, "unobserved", model.train_function)
        model.train_function = self._observed(model, self._function)

    def _observed(self, model: keras.Model, function: Function) -> Function:
        def run(*arguments: Nested) -> Any:
            inputs = backend().trainer.take_inputs(model, "train", arguments)
            results, batches = function(*inputs.arguments()), inputs.batches
            work = _Work(sum(map(rows_of, batches)), sum(self._flops(model, b) for b in batches))
            # A shorter stack of batches needs a program of its own.
            stacked = len(batches) if backend().trainer.stacks_batches(model) else 1
            programs = {(stacked, shapes_of(batch)) for batch in batches}
            self._pending.append((work, not programs <= self._programs))
            self._programs |= programs
            return results

        vars(run)["unobserved"] = function
        return run

    def _flops(self, model: keras.Model, batch: Nested) -> float:
        shapes, elements = shapes_of(batch), max(elements_of(batch), 1)
        if shapes not in self._counted:
            # Where the step needs no trace for each shape, counting each would slow it down.
            if not backend().traits.traces_each_shape and len(self._counted) >= _MOST_TRACES:
                size, flops = min(self._counted.values(), key=lambda x: abs(x[0] - elements))
                return flops * elements / size
            self._counted[shapes] = elements, self._peak and self._count(model, batch)
        return self._counted[shapes][1]

    def _count(self, model: keras.Model, batch: Nested) -> float:
        try:
            if isinstance(self._function, StepFunction):
                return self._function.flops(batch)
            return backend().tracer.train_flops(model, batch)
        except Exception as error:  # noqa: BLE001
            warnings.warn(
                f"Throughput cannot trace the step of {model.name!r} to count its FLOPs, so it "
                f"logs no MFU. The cause was a {type(error).__name__}: {error}",
                stacklevel=2,
            )
            self._peak = 0
            return 0

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._steady, self._compiling = _Work(), _Work()
        self._last = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        with self._lock:
            # The logs are numbers by now, so the step has ended.
            now = time.perf_counter()
            work, compiled = self._pending.popleft() if self._pending else (_Work(), True)
            work, self._last = work._replace(seconds=now - self._last), now
            if compiled:
                self._compiling = self._compiling.plus(work)
            else:
                self._steady = self._steady.plus(work)
            self._log(logs)

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        policy = policy_of(self.model)
        if policy and spans_processes(policy.abstract_mesh):  # Logs must be equal everywhere.
            own = self._steady, self._compiling
            label = "the Throughput callback, which every process must list"
            first = meetings.exchange(label, own, meetings.long_timeout())[0]
            self._steady, self._compiling = (_Work(*work) for work in first)
        self._log(logs)

    def _log(self, logs: dict[str, float] | None) -> None:
        work = self._steady if self._steady.seconds else self._compiling
        if logs is not None and work.seconds:
            logs["examples_per_second"] = work.examples / work.seconds
            if self._peak:
                logs["mfu"] = work.flops / work.seconds / self._peak

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        if hasattr(self.model.train_function, "unobserved"):
            self.model.train_function = self._function
