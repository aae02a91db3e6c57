"""The JSON file beside a backup's weights: the step, seeds, metrics and position in the data."""

import json
from typing import NamedTuple

from keras_dist.core.types import Json
from keras_dist.runtime.json_document import Document

NAME = "keras_dist_state.json"
VERSION = 1
_POSITION = (int, int, int, list | None, list, dict, int | None)


class BackupState(NamedTuple):
    serial: int
    """The backup's number. New weights keep it in their file name until this file is written."""
    epoch: int
    step: int
    """How many steps of that epoch are done."""
    seeds: list[Json]
    metrics: list[Json]
    data: list[Json]
    """The position in the data: one for all processes, or one for each."""


def write_state(state: BackupState) -> bytes:
    return json.dumps({"version": VERSION, **state._asdict()}).encode()


def _is_numbers(value: Json) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float)


def read_state(data: bytes, name: str) -> BackupState:
    document = Document(data, name, max_bytes=len(data))  # It grows with the processes.
    document.check_fields(VERSION, BackupState._fields, ())
    state = BackupState(*(document.root[field] for field in BackupState._fields))
    for field, value in state._asdict().items():
        if field in ("serial", "epoch", "step") and (type(value) is not int or value < 0):
            raise document.error(f"{field!r} must be a whole number, but is {value!r}.", field)
        if field in ("seeds", "metrics", "data") and not isinstance(value, list):
            raise document.error(f"{field!r} must be a list, but is {value!r}.", field)
        if field in ("seeds", "metrics") and not _is_numbers(value):
            raise document.error(f"{field!r} must hold only numbers.", field)
    for position in state.data or [None]:
        is_whole = isinstance(position, list) and len(position) == len(_POSITION)
        if not is_whole or not all(map(isinstance, position, _POSITION)):
            raise document.error("'data' must list positions in the data.", "data")
    return state
