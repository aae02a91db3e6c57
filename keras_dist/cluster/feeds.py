"""Wraps Keras's data adapters, to serve several processes and to resume from a backup."""

import base64
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.ownership import is_first_process, process_index, spans_processes
from keras_dist.backends.scopes import active_roles, using
from keras_dist.cluster import calls, global_batch, meetings
from keras_dist.cluster.topology import platform_of
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.types import Function, Json, Nested, Tensor

_HOOKS_KEPT = 200


class Position(NamedTuple):
    """The position in the data between two steps."""

    passes: int
    """How many passes over the data were begun before the current one."""
    taken: int
    """How many batches of the current pass have been used."""
    ends: int
    """How many times the data's `on_epoch_end` has been called."""
    random_at_start: Json
    random_now: Json
    random_at_hooks: dict[str, Json]
    """The random state before each epoch hook of a `PyDataset` that drew random numbers."""
    first_batch: int | None
    """The checksum of the pass's first batch, to tell whether a restart has the same order."""


def random_state() -> list[Json]:
    """Returns the state of Python's and NumPy's random generators, which shuffles use, as JSON."""
    _, words, gauss = random.getstate()
    _, keys, *rest = np.random.get_state()
    packed = (base64.b64encode(np.array(x, "<u4").tobytes()).decode() for x in (words, keys))
    return [*packed, gauss, *rest]


def set_random_state(state: list[Json], unless_used_since: list[Json] | None = None) -> None:
    """Restores both generators, except one whose state is no longer `unless_used_since`."""
    words, keys = (np.frombuffer(base64.b64decode(text), "<u4") for text in state[:2])
    now = random_state()
    before = unless_used_since or now
    if now[0] == before[0]:
        random.setstate((3, tuple(words.tolist()), state[2]))
    if (now[1], now[3]) == (before[1], before[3]):
        np.random.set_state(("MT19937", keys, state[3], state[4], state[5]))


def get_adapter(original: Function, /, *args: object, **kwargs: object) -> Nested:
    roles, call = active_roles(), calls.current.get()
    if roles is None or call is None:
        return original(*args, **kwargs)
    with using(None):  # Turns off Keras's own sharding of data between processes.
        adapter = original(*args, **kwargs)
    if not spans_processes(roles.mesh) and (call.feeds or not call.is_resumable):
        return adapter
    call.feeds.append(Feed(adapter, roles, keras.distribution.distribution().auto_shard_dataset))
    return call.feeds[-1]


def enumerate_steps(original: Function, epochs: Any) -> Iterator[Nested]:
    feed = epochs.data_adapter
    if not isinstance(feed, Feed):
        return original(epochs)
    feed.epochs = compat.EpochsView(epochs)
    return feed.steps(original(epochs))


class Feed(compat.BatchSource):
    """Gives each process its rows of the global batches, and tracks the position in the data."""

    def __init__(self, adapter: compat.DataAdapter, roles: AxisRoles, is_global: bool) -> None:
        self._adapter, self._roles = adapter, roles
        self._is_shared = spans_processes(roles.mesh)
        self._is_split = self._is_shared and not is_global
        self._is_replicated = self._is_shared and is_global
        with using(None):
            self._arrays, self._order = compat.arrays_and_their_order(adapter)
        self._source = self._order or adapter
        self._dataset = None
        if backend().traits.reads_tf_data:
            self._dataset = self._source.get_tf_dataset()
            self._arrays = keras.tree.lists_to_tuples(self._arrays)
        self._passes = self._ends = self._done_steps = self._taken = self._earlier_steps = 0
        self._random_at_start: Json = None
        self._random_at_hooks: dict[str, Json] = {}
        self._first_batch: int | None = None
        self._resumed: Position | None = None
        self._begun: Iterator[Nested] | None = None
        self.epochs: Any = None
        """Keras's epoch iterator over this feed."""
        self._most = self._agreed_length() if self._is_shared else None

    def _agreed_length(self) -> int | None:
        if not self._is_split:
            sizes = {"batches": self._adapter.num_batches, "rows in each": self.batch_size}
            if self._arrays is not None:
                arrays = [np.asarray(x) for x in keras.tree.flatten(self._arrays) if x is not None]
                sizes["rows"] = len(arrays[0])
                sizes["first row's checksum"] = global_batch.batch_checksum([x[:1] for x in arrays])
            remedy = "Give all the same data or, if each has its own, auto_shard_dataset=False."
            meetings.agree("the data", sizes, remedy)
            return None
        lengths = meetings.exchange("the data", self._adapter.num_batches)
        if None not in lengths and len(set(lengths)) > 1:
            global_batch.warn_of_unequal_lengths(str(lengths))
        return None if None in lengths else min(lengths)

    @property
    def num_batches(self) -> int | None:
        return self._most if self._is_split else self._adapter.num_batches

    @property
    def batch_size(self) -> int | None:
        return None if self._arrays is None else self._adapter.batch_size

    def on_epoch_begin(self) -> None:
        self._tell("begin", self._source.on_epoch_begin)

    def on_epoch_end(self) -> None:
        self._tell("end", self._source.on_epoch_end)
        self._ends += 1

    def _tell(self, event: str, hook: Callable[[], None]) -> None:
        self._share_random_state()
        key, kept = f"{event} {self._ends}", self._random_at_hooks
        if key in kept:  # This is a replay.
            set_random_state(kept[key])
        before = random_state()
        hook()
        compat.wait_for_first_batch(self._source)  # Its thread shuffles first.
        if random_state() != before:
            kept[key] = before
        if len(kept) > _HOOKS_KEPT:
            del kept[next(iter(kept))]

    def _share_random_state(self) -> None:
        """Gives every process the first one's random state, so that all shuffle alike."""
        if self._is_replicated:
            own = random_state() if is_first_process() else None
            patience = meetings.long_timeout()
            set_random_state(meetings.exchange("an epoch's start or end", own, patience)[0])

    def __iter__(self) -> Iterator[Nested]:
        def as_tensor(x: Tensor) -> Tensor:
            return compat.plain_tensor(x) if isinstance(x, np.ndarray) else x

        items = self.batches(None if self._begun else self._open())
        return (keras.tree.map_structure(as_tensor, batch) for batch in items)

    def _raw(self) -> Iterator[Nested]:
        return iter(self._source.get_jax_iterator() if self._dataset is None else self._dataset)

    def _open(self) -> Iterator[Nested]:
        """Starts a pass. On resume it opens the earlier ones first, as tf.data counts iterators."""
        # That count decides the order of a shuffle.
        is_tf_data = self._dataset is not None or compat.reads_tf_data(self._adapter)
        while self._resumed is not None and self._passes < self._resumed.passes:
            self._passes += 1
            if is_tf_data and (raw := self._raw()) and self._dataset is None:
                next(raw, None)  # On JAX, Keras makes the iterator only now.
        self._passes += 1
        compat.drop_stale_batches(self._source)
        return self._raw()

    def _begin_pass(self, raw: Iterator[Nested]) -> Iterator[Nested]:
        resumed, self._resumed = self._resumed, None
        if resumed is not None and resumed.taken:
            set_random_state(resumed.random_at_start)
        self._share_random_state()
        self._random_at_start = random_state()
        items: Iterator[Nested] = itertools.islice(raw, self._most)
        with compat.epochs_earlier(self._source, self._epochs_into_pass() if resumed else 0):
            first = list(itertools.islice(items, 1))
        self._first_batch = global_batch.batch_checksum(first)
        items = itertools.chain(first, items)
        if resumed is not None and resumed.taken:
            if resumed.first_batch != self._first_batch:
                warnings.warn(
                    "The data is not what it was before the restart. If it is in another order, "
                    "this epoch repeats some rows and leaves out others. Call "
                    "keras.utils.set_random_seed at the top of the script, and seed each shuffle.",
                    stacklevel=2,
                )
            next(itertools.islice(items, resumed.taken - 1, None), None)
            # Where batches are read ahead, the saved state is past the draws of the next ones.
            reads_ahead = backend().trainer.reads_ahead(platform_of(self._roles.mesh))
            set_random_state(resumed.random_now, self._random_at_start if reads_ahead else None)
        return items

    def _epochs_into_pass(self) -> int:
        """Returns how many epochs ago a resumed pass began, which `steps_per_epoch` allows."""
        if self.epochs is None or not self.epochs.steps_per_epoch:
            return 0
        unit = self.epochs.steps_per_execution
        return self._earlier_steps // (-(-self.epochs.steps_per_epoch // unit) * unit)

    def batches(self, raw: Iterator[Nested] | None = None) -> Iterator[Nested]:
        items, self._begun = self._begun or self._begin_pass(raw or self._open()), None
        for index, item in enumerate(itertools.chain(items, [None])):
            # Arrays are shuffled by the shared random state, so one checked batch is enough.
            if self._is_replicated and (self._arrays is None or not index):
                global_batch.check_same_batch(item)
            batch = item if self._arrays is None or item is None else self._rows(item)
            if self._is_split:
                batch = global_batch.joined(batch, self._roles)
            if batch is None:
                return
            yield batch

    def _rows(self, order: Any) -> Any:
        indices = np.asarray(keras.tree.flatten(order)[0])
        own: Any = slice(None)
        if self._is_replicated:
            own = global_batch.rows_by_process(self._roles, len(indices))[process_index()]

        def read(array: Any) -> Any:
            part = np.asarray(array[indices[own]])
            if keras.backend.is_float_dtype(part.dtype.name):
                part = part.astype(keras.config.floatx(), copy=False)
            return global_batch.scatter_rows(part, own, len(indices))

        return keras.tree.map_structure(read, self._arrays, none_is_leaf=False)

    def has_more_in_epoch(self, done_steps: int) -> bool:
        """Whether both the epoch and the pass have steps left. True if the length is unknown."""
        ends_pass = self.num_batches is not None and self.epochs.steps_seen >= self.num_batches
        return not ends_pass and done_steps < (self.epochs.num_batches or done_steps + 1)

    def position(self, is_between_epochs: bool) -> Position:
        goes_on = self.epochs.steps_per_epoch and self.epochs.iterator is not None
        taken = self.epochs.steps_seen if goes_on or not is_between_epochs else 0
        start = self._random_at_start if taken else None
        states = start, random_state(), self._random_at_hooks
        is_open = bool(taken or (goes_on and self._dataset is not None))
        return Position(self._passes - is_open, taken, self._ends, *states, self._first_batch)

    def resume(self, position: Position, done_steps: int) -> bool:
        """Moves to a backup's position. Returns whether that epoch has no steps left."""
        self._random_at_hooks = position.random_at_hooks
        while self._ends < position.ends:
            self.on_epoch_begin()
            self.on_epoch_end()
        set_random_state(position.random_now)
        self._resumed, self._done_steps, self._taken = position, done_steps, position.taken
        self._earlier_steps = position.taken - done_steps
        if not done_steps or self.num_batches is not None:
            return False
        items = self._begin_pass(self._open())
        ahead = list(itertools.islice(items, 1))
        if all(meetings.exchange("a backup's data", bool(ahead)) if self._is_shared else [ahead]):
            self._begun = itertools.chain(ahead, items)
            return False
        self._done_steps = self._taken = 0
        return True

    def steps(self, all_steps: Iterator[Nested]) -> Iterator[Nested]:
        """Yields one epoch's steps, skipping those that were done before the backup."""
        done, earlier = self._done_steps, self._taken - self._done_steps
        self._done_steps = self._taken = 0
        for step in all_steps:
            # With `steps_per_epoch`, a pass may have begun in an earlier epoch.
            self.epochs.steps_seen += earlier
            earlier = 0
            if step[0] >= done:
                yield step
