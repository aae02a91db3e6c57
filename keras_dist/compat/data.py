"""Keras's data adapters, and its iterator over epochs."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_dist.compat.lookup import View, internal, private
from keras_dist.core.types import Nested


class BatchSource(internal("trainers.data_adapters.data_adapter", "DataAdapter")):  # type: ignore[misc]
    """A data adapter for all backends. A subclass defines `batches()` and a tensor `__iter__`."""

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Nested]:
        if not super_batch:
            return self.batches()
        stack = internal("trainers.data_adapters.data_adapter_utils", "super_batch_iterator")
        return stack(self.batches(), super_batch)

    def get_tf_dataset(self) -> Iterable[Nested]:
        return self


class EpochsView(View):
    steps_seen, iterator = private("_steps_seen"), private("_current_iterator")
    num_batches, steps_per_epoch = private("num_batches"), private("steps_per_epoch")
    steps_per_execution = private("steps_per_execution")


DataAdapter: Any = BatchSource.__base__


def reads_tf_data(adapter: DataAdapter) -> bool:
    return type(adapter).__name__ == "TFDatasetAdapter"


def is_short_stack(stack: Nested) -> bool:
    """Whether Keras left these batches in a list, as too few or too different in shape to stack."""
    return type(stack).__name__ == "PartialBatchList"


def arrays_and_their_order(adapter: DataAdapter) -> tuple[Nested, DataAdapter]:
    """Returns an adapter's NumPy arrays, and an adapter that yields row indices in its order.

    Both are None for other data.
    """
    kind = internal("trainers.data_adapters.array_data_adapter", "ArrayDataAdapter")
    leaves = keras.tree.flatten(adapter._inputs) if isinstance(adapter, kind) else [adapter]
    arrays = (x for x in leaves if x is not None)
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biufc" for x in arrays):
        return None, None
    rows = np.arange(adapter._num_samples)
    order = kind(rows, batch_size=adapter._batch_size, shuffle=adapter._shuffle)
    return adapter._inputs, order


def wait_for_first_batch(adapter: DataAdapter) -> None:
    """Waits up to 30 s until a `PyDataset`'s feeder thread, if any, has queued a batch."""
    enqueuer, deadline = getattr(adapter, "enqueuer", None), time.monotonic() + 30
    while enqueuer and enqueuer.is_running() and enqueuer.future_queue.empty():
        if time.monotonic() > deadline:
            return
        time.sleep(0.002)


def drop_stale_batches(adapter: DataAdapter) -> None:
    """Drops batches that a `PyDataset` prefetched for the last pass, which Keras would reuse."""
    enqueuer = getattr(adapter, "enqueuer", None)
    if enqueuer and adapter.num_batches is not None:
        enqueuer.ready_queue.queue.clear()


@contextlib.contextmanager
def epochs_earlier(adapter: DataAdapter, count: int) -> Iterator[None]:
    """Temporarily turns back the adapter's epoch number, with which Keras 3.16 seeds a shuffle."""
    if not count or not hasattr(adapter, "_epoch"):
        yield
        return
    adapter._epoch -= count
    try:
        yield
    finally:
        adapter._epoch += count
