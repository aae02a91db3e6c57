"""Times a language model with keras-dist and with stock Keras, and estimates it by a dry run."""

import contextlib
import gc
import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import keras
import numpy as np
import psutil

import keras_dist as kd
from keras_dist.backends import backend
from keras_dist.backends.ownership import process_count, process_index
from keras_dist.core.chips import CHIPS, is_cpu
from keras_dist.core.hardware import GIB, Hardware
from keras_dist.core.types import Device
from keras_dist.tools.check.findings import Speed
from keras_dist.tools.check.language_model import Decoder

_STEPS, _WARM_UP = 10, 3
_POLL_SECONDS = 0.002


def decoder_for(chip: Hardware, dtype: str, has_kernels: bool) -> Decoder:
    """Returns a model that fits the chip with replicated weights and, at worst, full scores."""
    if is_cpu(chip):
        return Decoder(1, 256, 4, 4096, 128)
    if chip.memory < 25 * GIB:
        return Decoder(6, 1024, 8, 32768, 4096 if has_kernels else 1024, dtype)
    return Decoder(8, 2048, 16, 32768, 8192 if has_kernels else 2048, dtype)


class Race:
    """Measures one model's speed in each setup, with one row per device and step."""

    def __init__(self, sizes: Decoder, devices: Sequence[Device], chip: Hardware) -> None:
        self._sizes, self._devices, self._chip = sizes, devices, chip
        self._own = [x for x in devices if backend().processes.owner_of(x) == process_index()]
        mesh = kd.DeviceMesh((-1,), ("fsdp",), devices)
        self._fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", remat=None)
        self._flops_per_row = 0.0
        self._peak = chip.flops if chip.name in CHIPS else self._matmul_flops()

    def dry_run(self) -> Speed:
        count = len(self._devices)
        x, y = self._sizes.batch(count)
        report = kd.dry_run(self._build, x, y, distribution=self._fsdp, verbose=False)
        self._flops_per_row = report.model_flops / count
        return self._speed(count, report.step_seconds, report.peak_bytes)

    def ours(self) -> Speed:
        return self._timed(self._fsdp.scope(), len(self._devices))

    def stock(self) -> Speed:
        """Times stock data parallelism, or one device in each of several processes."""
        if process_count() > 1 or len(self._devices) == 1:  # Each process would need its own data.
            return self._timed(contextlib.nullcontext(), 1)
        return self._timed(backend().trainer.stock_data_parallel(self._devices), len(self._devices))

    def _build(self) -> keras.Model:
        return self._sizes.build(keras.optimizers.AdamW(1e-4))

    def _timed(self, scope: AbstractContextManager[object], devices: int) -> Speed:
        def mark(_: int, logs: dict[str, float]) -> None:
            losses.append(float(logs["loss"]))  # This waits for the step.
            marks.append(time.perf_counter())

        marks, losses = list[float](), list[float]()
        gc.collect()
        with self._watching_memory(devices) as peak, scope:
            clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
            x, y = self._sizes.batch(devices * (_STEPS + _WARM_UP))
            self._build().fit(x, y, batch_size=devices, shuffle=False, verbose=0, callbacks=[clock])
        if not np.isfinite(losses).all():
            raise ValueError(f"The loss is {losses[-1]}.")
        steps = (end - start for start, end in itertools.pairwise(marks[_WARM_UP - 1 :]))
        return self._speed(devices, statistics.median(steps), peak[0])

    def _speed(self, devices: int, seconds: float | None, peak_bytes: int) -> Speed:
        if not seconds:
            return Speed(devices, None, None, None, peak_bytes)
        sharing = min(devices, len(self._own)) if is_cpu(self._chip) else 1
        mfu = self._flops_per_row * sharing / seconds / self._peak
        tokens = devices * self._sizes.tokens
        return Speed(devices, seconds, tokens / seconds, mfu or None, peak_bytes)

    @contextlib.contextmanager
    def _watching_memory(self, devices: int) -> Iterator[list[int]]:
        """Yields a list whose one item ends up as the peak memory growth per device."""

        def read() -> tuple[int, int]:
            resident = psutil.Process().memory_info().rss // min(devices, len(self._own))
            return backend().devices.memory_in_use(self._own[0]) or (resident, 0)

        def poll() -> None:
            while not done.wait(_POLL_SECONDS):
                growth[0] = max(growth[0], read()[0] - before)

        (before, earlier_peak), growth, done = read(), [0], threading.Event()
        (watcher := threading.Thread(target=poll, daemon=True)).start()
        try:
            yield growth
        finally:
            done.set()
            watcher.join()
        if (peak := read()[1]) > earlier_peak:  # A runtime's own peak cannot be reset.
            growth[0] = peak - before

    def _matmul_flops(self) -> float:
        """Returns the best FLOPs per second of some large matmuls, as an unknown chip's peak."""
        side = 1536 if is_cpu(self._chip) else 8192
        x, times = keras.ops.ones((side, side), self._sizes.dtype.removeprefix("mixed_")), []
        for _ in range(4):
            start = time.perf_counter()
            float(keras.ops.matmul(x, x)[0, 0])
            times.append(time.perf_counter() - start)
        return 2 * side**3 / min(times)
