"""Reading a versioned JSON file that people may have edited, and saying where it is wrong."""

import json
import re
from collections.abc import Collection

from keras_dist.core.types import Json

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 16
_TOO_DEEP = f"nesting is limited to {MAX_DEPTH} levels."

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?', re.DOTALL)


class Document:
    def __init__(self, data: bytes, name: str, max_bytes: int = MAX_BYTES) -> None:
        """Parses `data`. The caller need not read more than `max_bytes + 1` bytes of the file."""
        self._name = name
        self._places: dict[tuple[str, ...], int] = {}
        self._text = ""
        if len(data) > max_bytes:
            raise self.error(f"the file is larger than the limit of {max_bytes // 2**20} MiB.")
        try:
            self._text = re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            raise self.error(f"byte {error.start} is not UTF-8 or UTF-16 text.") from None
        self._key_starts = (match.start() for match in _STRING.finditer(self._text) if match[1])
        try:
            parsed = json.loads(self._text, object_pairs_hook=tuple)
        except json.JSONDecodeError as error:
            raise self._error_at(error.pos, f"this is not JSON: {error.msg}.") from None
        except ValueError as error:
            raise self.error(f"this is not JSON: {error}.") from None
        except RecursionError:
            raise self.error(_TOO_DEEP) from None
        self.root = self._checked(parsed, ())
        if not isinstance(self.root, dict):
            raise self._error_at(0, "the file must hold one JSON object, in { and }.")

    def _checked(self, value: Json, path: tuple[str, ...]) -> Json:
        """Turns parsed key-value pairs into dicts, and records each key's position in the text."""
        if not isinstance(value, tuple | list):
            return value
        if len(path) >= MAX_DEPTH:
            raise self.error(_TOO_DEEP, *filter(None, path))
        if isinstance(value, list):
            return [self._checked(item, (*path, "")) for item in value]
        members = {}
        for key, item in value:
            self._places[(*path, key)] = next(self._key_starts)
            if key in members:
                raise self.error(f"the key {key!r} is repeated.", *path, key)
            members[key] = self._checked(item, (*path, key))
        return members

    def _error_at(self, position: int, cause: str) -> ValueError:
        line = self._text.count("\n", 0, position) + 1
        column = position - self._text.rfind("\n", 0, position)
        return ValueError(f"In {self._name!r}, line {line}, column {column}: {cause}")

    def error(self, cause: str, *keys: str) -> ValueError:
        if keys in self._places:
            return self._error_at(self._places[keys], cause)
        return ValueError(f"In {self._name!r}: {cause}")

    def check_fields(
        self, newest: int, required: Collection[str], optional: Collection[str]
    ) -> None:
        version = self.root.get("version")
        if type(version) is not int or version < 1:
            cause = f'"version" must be a positive integer, but is {version!r}.'
            raise self.error(cause, "version")
        if version > newest:
            raise self.error(
                f"version {version} is newer than {newest}, the last that this keras-dist reads. "
                "Upgrade keras-dist.",
                "version",
            )
        fields = ["version", *required, *optional]
        for name in self.root:
            if name not in fields:
                raise self.error(f"{name!r} is an unknown field. The fields are {fields}.", name)
        for name in required:
            if name not in self.root:
                raise self.error(f"the field {name!r} is missing.")
