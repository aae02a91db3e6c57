"""Matching the names in a checkpoint to a model's, where Keras has numbered them differently."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?", re.DOTALL)


def made_unique(paths: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    unique = []
    for path in paths:
        seen[path] += 1
        unique.append(path if seen[path] == 1 else f"{path}#{seen[path]}")
    return unique


def _renumbered(paths: Sequence[str]) -> dict[str, str]:
    """Counts each kind of layer from zero, so that `dense_4, dense_5` equal `dense, dense_1`."""
    parts = {path: [_split(part) for part in path.split("/")[:-1]] for path in paths}
    numbers = defaultdict(set)
    for base, number in (part for own in parts.values() for part in own):
        numbers[base].add(number)
    ranks = {base: {n: i for i, n in enumerate(sorted(own))} for base, own in numbers.items()}
    return {
        path: "/".join([*(f"{b}_{ranks[b][n]}" for b, n in own), path.rpartition("/")[2]])
        for path, own in parts.items()
    }


def _split(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def match_weights(saved: Sequence[str], own: Sequence[str]) -> dict[str, str]:
    """The model's name for each saved one that it has."""
    by_number = {name: path for path, name in _renumbered(own).items()}
    renumbered = {
        path: by_number[name] for path, name in _renumbered(saved).items() if name in by_number
    }
    exact = {path: path for path in saved if path in set(own)}
    return exact if len(exact) >= len(renumbered) else renumbered


def match_slots(
    saved: Sequence[str], own: Sequence[str], weights: dict[str, str]
) -> dict[str, str]:
    """A slot's name starts with its weight's path, and its folder is the optimizer's name."""
    flat = {old.replace("/", "_"): new.replace("/", "_") for old, new in weights.items()}

    def translated(path: str) -> str:
        folder, slash, name = path.rpartition("/")
        ends = (index for index in range(len(name), 0, -1) if name[index : index + 1] == "_")
        end = next((end for end in ends if name[:end] in flat), 0)
        return folder + slash + flat.get(name[:end], "") + name[end:]

    renamed = {translated(path): path for path in saved}
    found = {renamed[old]: new for old, new in match_weights(list(renamed), own).items()}
    if len(found) < len(saved):  # The optimizer has a name of the user's own.
        by_name = {path.rpartition("/")[2]: path for path in own}
        names = {path: name.rpartition("/")[2] for name, path in renamed.items()}
        if len(by_name) == len(own):
            return {path: by_name[name] for path, name in names.items() if name in by_name}
    return found
