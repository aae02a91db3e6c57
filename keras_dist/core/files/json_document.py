"""Reading a versioned JSON file that people may have edited, and saying where it is wrong."""

import json
import re
from collections.abc import Collection

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 16

_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[\[\]{}]|"', re.DOTALL)


class Document:
    def __init__(self, data: bytes, name: str, max_bytes: int = MAX_BYTES) -> None:
        """`data` may be cut off after more than `max_bytes`."""
        self._name = name
        self._places: dict[tuple[str, ...], int] = {}
        self._text = ""
        if len(data) > max_bytes:
            raise self.error(f"the file is larger than the limit of {max_bytes // 2**20} MiB.")
        try:
            self._text = re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
        except UnicodeDecodeError as error:
            raise self.error(f"byte {error.start} is not UTF-8 or UTF-16 text.") from None
        repeated = self._find_keys()
        try:
            self.root = json.loads(self._text)
        except json.JSONDecodeError as error:
            raise self._error_at(error.pos, f"this is not JSON: {error.msg}.") from None
        except ValueError as error:
            raise self.error(f"this is not JSON: {error}.") from None
        if repeated is not None:
            raise self._error_at(repeated[1], f"the key {repeated[0]!r} is repeated.")
        if not isinstance(self.root, dict):
            raise self._error_at(0, "the file must hold one JSON object, in { and }.")

    def _find_keys(self) -> tuple[str, int] | None:
        """Notes where each key is, and returns the first that its object has twice."""
        path: list[str] = []
        seen: list[set[str]] = []
        repeated = None
        for token in _TOKEN.finditer(self._text):
            if token[0] in ("[", "{"):
                path.append("")
                seen.append(set())
                if len(path) > MAX_DEPTH:
                    raise self._error_at(
                        token.start(), f"nesting is limited to {MAX_DEPTH} levels."
                    )
            elif token[0] == '"' or not path:
                break  # The parser says what is wrong.
            elif token[0] in ("]", "}"):
                path.pop()
                seen.pop()
            elif token[2]:
                try:
                    path[-1] = json.loads(token[1])
                except ValueError:
                    break
                if path[-1] in seen[-1]:
                    repeated = repeated or (path[-1], token.start())
                seen[-1].add(path[-1])
                self._places[tuple(path)] = token.start()
        return repeated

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
            raise self.error(
                f'"version" must be a positive integer, but is {version!r}.', "version"
            )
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
