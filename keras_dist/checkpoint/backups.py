"""Makes `BackupAndRestore` resume exactly where training stopped, and save on SIGTERM."""

import contextlib
import functools
import json
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import keras
import numpy as np

from keras_dist import compat
from keras_dist.backends import ownership
from keras_dist.checkpoint import backup_file, lora
from keras_dist.checkpoint.backup_file import BackupState
from keras_dist.checkpoint.staging import move, staged
from keras_dist.cluster import calls, meetings
from keras_dist.cluster.feeds import Feed, Position
from keras_dist.core.errors import ProcessError
from keras_dist.core.types import Function, Json, Tensor
from keras_dist.model.policy import Policy, policy_of
from keras_dist.runtime.atomic_write import STAGING_PREFIX

_NOTE = "_keras_dist_backup"
_SPARE = ".bkp"
_files = compat.files_module


def begin(
    original: Function, callback: keras.callbacks.Callback, logs: dict[str, float] | None = None
) -> None:
    call, policy = calls.current.get(), policy_of(callback.model)
    if call is None or policy is None or not call.feeds or not callback.model.built:
        return original(callback, logs)
    backup = vars(callback)[_NOTE] = _Backup(callback, policy, call.feeds[0])
    call.cleanup.callback(vars(callback).pop, _NOTE)
    call.cleanup.push(backup.exit_if_preempted)
    if threading.current_thread() is threading.main_thread():
        before = signal.signal(signal.SIGTERM, backup.on_termination)
        call.cleanup.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
    return backup.restore()


def forward(
    original: Function, callback: keras.callbacks.Callback, /, *args: object, **kwargs: object
) -> None:
    if _NOTE not in vars(callback):
        return original(callback, *args, **kwargs)
    return getattr(vars(callback)[_NOTE], original.__name__)(*args, **kwargs)


class _Backup:
    def __init__(self, callback: keras.callbacks.Callback, policy: Policy, feed: Feed) -> None:
        self._callback, self._policy, self._feed = callback, policy, feed
        self._inside = compat.BackupView(callback)
        self._is_shared = ownership.spans_processes(policy.abstract_mesh)
        self._together = functools.partial(meetings.together_on, policy.abstract_mesh)
        self._writes = not self._is_shared or ownership.is_first_process()
        self._weights, self._state = self._inside.weights_path, self._path(backup_file.NAME)
        self._serial = self._epoch = 0
        self._process = os.getpid()
        self._metrics: list[Json] = []
        self._is_due = self._is_terminated = self._is_preempted = False
        """`_is_preempted` means that a process got SIGTERM and the backup has been saved."""

    def _path(self, name: str) -> str:
        return _files.join(self._callback.backup_dir, name)

    def _waiting(self, serial: int) -> str:
        return self._path(f"{STAGING_PREFIX}{serial}.weights.h5")

    def _everyones(self, label: str, value: Json) -> list[Json]:
        patience = meetings.long_timeout()
        return meetings.exchange(label, value, patience) if self._is_shared else [value]

    def _seeds(self) -> list[keras.Variable]:
        model = self._callback.model
        weights = set(map(id, model.weights))
        own = [variable for variable in model.variables if id(variable) not in weights]
        shuffling = random.getstate()  # Making the global generator draws a number.
        shared = compat.seed_module.global_seed_generator()
        random.setstate(shuffling)
        return [*own, shared.state]

    def on_termination(self, *_: object) -> None:
        if os.getpid() != self._process:  # A forked worker has inherited this handler.
            os._exit(128 + signal.SIGTERM)
        self._is_terminated = True

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._epoch = epoch
        _assign(self._callback.model.metrics_variables, self._metrics)
        self._metrics = []

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        self._is_due |= self._inside.is_due(batch)
        # After an epoch's last step it is better to finish the epoch than to restart an empty one.
        if self._feed.has_more_in_epoch(batch + 1):
            self._save_if_due(self._epoch, batch + 1)
            self.exit_if_preempted()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        """Saves if due. After SIGTERM it exits later, so other callbacks can finish the epoch."""
        self._inside.epoch, self._inside.last_batch = epoch + 1, 0
        self._is_due |= self._callback.save_freq == "epoch"
        self._save_if_due(epoch + 1, 0)
        self._callback.model.stop_training |= self._is_preempted

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        if self._is_preempted:
            return
        with self._together("removing the backup"):
            folder = self._callback.backup_dir
            if self._writes and self._callback.delete_checkpoint and _files.exists(folder):
                _files.rmtree(folder)

    def _save_if_due(self, epoch: int, step: int) -> None:
        is_terminated = any(self._everyones("a backup", self._is_terminated))
        if self._is_due or is_terminated:
            self._save(epoch, step)
            self._is_due, self._is_preempted = False, is_terminated

    def exit_if_preempted(self, error: object = None, *_: object) -> None:
        if self._is_preempted and error is None:
            compat.io_module.print_msg(f"\nSIGTERM: saved a backup in {self._callback.backup_dir}.")
            sys.exit(128 + signal.SIGTERM)

    def _save(self, epoch: int, step: int) -> None:
        """Saves a backup. The old one stays valid until writing the state file commits the new."""
        model, position = self._callback.model, self._feed.position(not step)
        data = [position] if self._policy.auto_shard_dataset else self._everyones("data", position)
        self._serial += 1
        values = (_values(self._seeds()), _values(model.metrics_variables if step else []))
        state = BackupState(self._serial, epoch, step, *values, data)
        with self._together("saving a backup"):
            if not _files.exists(self._callback.backup_dir):
                _files.makedirs(self._callback.backup_dir)
            with lora.unmerged():
                model.save_weights(self._waiting(state.serial))
            if self._writes:
                self._keep_spare()
                _write(self._state, backup_file.write_state(state))
                self._complete(state)

    def _keep_spare(self) -> None:
        for path in (self._weights, self._state, self._inside.metadata_path):
            if self._callback.double_checkpoint and _files.exists(path):
                _files.copy(path, f"{path}.writing")
                move(f"{path}.writing", path + _SPARE)

    def _complete(self, state: BackupState) -> None:
        metadata = json.dumps({"epoch": state.epoch, "batch": max(state.step - 1, 0)})
        _write(self._inside.metadata_path, metadata.encode())
        move(self._waiting(state.serial), self._weights)

    def restore(self) -> None:
        with self._together("looking for a backup"):
            if self._writes and _files.exists(self._callback.backup_dir):
                self._tidy()
        try:
            self._load()
        except (OSError, ProcessError) as error:
            if isinstance(error, ValueError) or not _files.exists(self._weights + _SPARE):
                raise
            with self._together("going back to the spare backup"):
                for path in (self._weights, self._state, self._inside.metadata_path):
                    if self._writes and _files.exists(path + _SPARE):
                        _files.copy(path + _SPARE, path)
            self._load()

    def _tidy(self) -> None:
        """Completes a committed save, and removes the files of an uncommitted one."""
        with contextlib.suppress(ValueError):  # Loading reports it.
            state = self._read_state()
            if state and _files.exists(self._waiting(state.serial)):
                self._complete(state)
            for name in _files.listdir(self._callback.backup_dir):
                if name.startswith(STAGING_PREFIX):
                    path = self._path(name)
                    (_files.rmtree if _files.isdir(path) else _files.remove)(path)

    def _read_state(self) -> BackupState | None:
        if not _files.exists(self._state):
            return None
        with _files.File(self._state, "rb") as file:
            return backup_file.read_state(file.read(), self._state)

    def _load(self) -> None:
        model, state = self._callback.model, self._read_state()
        if self._is_shared:
            found = [bool(_files.exists(self._weights)), state and state.serial]
            meetings.agree("the backup", found, "Keep backup_dir where every process can read it.")
        if state and [np.shape(x) for x in state.seeds] != [v.shape for v in self._seeds()]:
            raise ValueError(
                f"{self._state!r} has {len(state.seeds)} seeds, and the model "
                f"{len(self._seeds())}. It is another model's backup: use another backup_dir."
            )
        with lora.unmerged():
            self._inside.load()
        # Without the distribution, Keras may have written a later backup here.
        view = compat.ModelView(model)
        if state is None or not _files.exists(self._weights) or view.initial_epoch != state.epoch:
            return
        _assign(self._seeds(), state.seeds)
        self._serial, self._metrics = state.serial, state.metrics
        self._inside.last_batch = max(state.step - 1, 0)
        index, count = ownership.process_index(), ownership.process_count()
        position = Position(*state.data[index % len(state.data)])
        if not self._policy.auto_shard_dataset and len(state.data) != count:
            warnings.warn(
                f"The backup has the data positions of {len(state.data)} processes, so with "
                f"{count} some rows of this epoch are repeated or left out.",
                stacklevel=2,
            )
        if self._feed.resume(position, state.step):
            view.initial_epoch, self._metrics = state.epoch + 1, []


def _values(variables: list[keras.Variable]) -> list[Json]:
    return [np.asarray(variable.numpy()).tolist() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[Tensor]) -> None:
    """Assigns the values that fit. On TensorFlow, only the loss metric exists before a step."""
    for variable, value in zip(variables, values, strict=False):
        if np.shape(value) == variable.shape:
            variable.assign(np.array(value, variable.dtype))


def _write(path: str, data: bytes) -> None:
    with staged(path) as target:
        Path(target).write_bytes(data)
