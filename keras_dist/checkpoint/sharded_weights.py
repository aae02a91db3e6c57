"""Publishing a `.weights.json` index and its shards, so that the old or the new save always loads.

The shards of both have the same names. So the index first points to copies under other names,
while the usual names are replaced behind it. A file that the old index does not name belongs to
somebody else, such as `ModelCheckpoint`, and is neither overwritten nor removed.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from keras_dist.core.types import Json

_INDEX_SUFFIX = ".weights.json"
_SHARD_SUFFIX = ".weights.h5"
_COPY_MARK = ".keras-dist-"
_REPLACING = "keras_dist_replacing"
"""The key under which an interim index lists the old save's shards, in case this save is killed."""


class Destination(NamedTuple):
    names: Collection[str]
    """The names of the files in the destination folder."""
    read: Callable[[str], bytes]
    publish: Callable[[Path, str], None]
    """Puts a local file there atomically under the given name. It may move the file."""
    remove: Callable[[str], None]


def staged_index(staging: Path) -> Path | None:
    has_shards = any(staging.glob(f"*{_SHARD_SUFFIX}"))
    return next(staging.glob(f"*{_INDEX_SUFFIX}"), None) if has_shards else None


def is_shard_of(index: Path, file: Path) -> bool:
    """Whether a staged file is a shard of `index`. A preset's other weight files have no number."""
    return file.parent == index.parent and bool(re.search(rf"_\d+{_SHARD_SUFFIX}$", file.name))


def publish_save(index: Path, to: Destination) -> None:
    """Moves a staged index and the shards beside it to their destination."""
    shards = {x.name: x for x in sorted(index.parent.iterdir()) if is_shard_of(index, x)}
    contents, old = json.loads(index.read_bytes()), _files_of_old_save(index.name, shards, to)
    suffix = f"{_COPY_MARK}{uuid.uuid4().hex[:8]}{_SHARD_SUFFIX}"
    copies = {x: x.removesuffix(_SHARD_SUFFIX) + suffix for x in shards if x in to.names}
    for name, file in shards.items():
        own = _duplicate(file, copies[name]) if name in copies else file
        to.publish(own, own.name)
    if replaced := sorted(old.intersection(copies)):
        interim = _renamed(contents, copies) | {_REPLACING: sorted(old)}
        to.publish(_written(index, interim), index.name)
        for name in replaced:
            to.publish(shards[name], name)
    displaced = {name: copy for name, copy in copies.items() if name not in old}
    to.publish(_written(index, _renamed(contents, displaced)), index.name)
    for name in (*map(copies.__getitem__, replaced), *old.difference(shards)):
        to.remove(name)


def _files_of_old_save(index_name: str, shards: Collection[str], to: Destination) -> set[str]:
    """Returns the shards that the old index names, and any copies that a killed save has left."""
    base = re.escape(min(shards).rpartition("_")[0])
    copy = rf"{base}_\d+{re.escape(_COPY_MARK)}[0-9a-f]{{8}}{re.escape(_SHARD_SUFFIX)}"
    found = set(filter(re.compile(copy).fullmatch, to.names))
    if index_name not in to.names:
        return found
    try:
        contents = json.loads(to.read(index_name))
        named = {*contents.get(_REPLACING, ())}
        for names in contents["weight_map"].values():
            named.update([names] if isinstance(names, str) else names)
    except (ValueError, KeyError, TypeError, AttributeError):  # A damaged index names nothing.
        return found
    return found | {name for name in to.names if name in named and name.endswith(_SHARD_SUFFIX)}


def _duplicate(file: Path, name: str) -> Path:
    copy = file.with_name(name)
    try:
        os.link(file, copy)
    except OSError:  # Mounted buckets have no hard links.
        shutil.copyfile(file, copy)
    return copy


def _renamed(contents: Json, new: dict[str, str]) -> Json:
    weight_map = {
        path: new.get(names, names) if isinstance(names, str) else [new.get(x, x) for x in names]
        for path, names in contents["weight_map"].items()
    }
    return contents | {"weight_map": weight_map}


def _written(index: Path, contents: Json) -> Path:
    index.write_text(json.dumps(contents, indent=4))
    return index
