"""Replacing a `.weights.json` index and its shards, so that the old or the new save always loads.

The shards of both have the same names. So the index first points to copies under other names,
while the usual names are replaced behind it.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

_INDEX_SUFFIX = ".weights.json"
_SHARD_SUFFIX = ".weights.h5"


def index_to_replace(staging: Path, existing: Callable[[str], bool]) -> Path | None:
    """The index of the staged shards, if the destination has one of that name."""
    indexes = staging.glob(f"*{_INDEX_SUFFIX}") if any(staging.glob(f"*{_SHARD_SUFFIX}")) else ()
    return next((index for index in indexes if existing(index.name)), None)


def replace_save(
    index: Path,
    old_names: Collection[str],
    publish: Callable[[Path, str], None],
    remove: Callable[[str], None],
) -> None:
    """Moves a staged index and the shards beside it to a destination that holds `old_names`.

    `publish(file, name)` puts a file there atomically, and may consume it.
    """
    shards = sorted(index.parent.glob(f"*{_SHARD_SUFFIX}"))
    # An earlier replacement may have been killed while its index pointed to its own copies.
    token = uuid.uuid4().hex[:8]
    copies = {
        s.name: f"{s.name.removesuffix(_SHARD_SUFFIX)}.{token}{_SHARD_SUFFIX}" for s in shards
    }
    for shard in shards:
        publish(_duplicate(shard, copies[shard.name]), copies[shard.name])
    publish(_index_of_copies(index, copies), index.name)
    for file in (*shards, index):
        publish(file, file.name)
    base = re.escape(shards[0].name.rpartition("_")[0])
    is_shard = re.compile(rf"{base}_\d{{5}}(\.[0-9a-f]{{8}})?{re.escape(_SHARD_SUFFIX)}").fullmatch
    for name in (*copies.values(), *filter(is_shard, old_names)):
        if name not in copies:
            remove(name)


def _duplicate(file: Path, name: str) -> Path:
    copy = file.with_name(name)
    try:
        os.link(file, copy)
    except OSError:  # Mounted buckets have no hard links.
        shutil.copyfile(file, copy)
    return copy


def _index_of_copies(index: Path, copies: dict[str, str]) -> Path:
    contents = json.loads(index.read_bytes())
    contents["weight_map"] = {
        path: copies[names] if isinstance(names, str) else [copies[name] for name in names]
        for path, names in contents["weight_map"].items()
    }
    written = index.with_name(f"{index.name}.copies")
    written.write_text(json.dumps(contents, indent=4))
    return written
