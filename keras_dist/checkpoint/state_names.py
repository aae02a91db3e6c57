"""Matching the names in a checkpoint to a model's, where Keras has numbered them differently."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?", re.DOTALL)


def made_unique(paths: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    unique = []
    for path in paths:
        seen[path] += 1
        unique.append(path if seen[path] == 1 else f"{path}#{seen[path]}")
    return unique


def _renumbered(paths: Sequence[str]) -> dict[str, str]:
    """Renumbers each kind of layer from zero, so `dense_4, dense_5` match `dense, dense_1`."""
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
    """Maps each saved path to the model's path for the same weight, where there is one."""
    old, new = ({name: path for path, name in _renumbered(side).items()} for side in (saved, own))
    renumbered = {old[name]: new[name] for name in old if name in new}
    # Layers that were rebuilt from a config lack the names of the `Sequential`s around them.
    shortened = {old[name]: new[end] for end, name in _by_ending(old, new).items()}
    lengthened = {old[end]: new[name] for end, name in _by_ending(new, old).items()}
    exact = {path: path for path in set(own).intersection(saved)}
    return max(exact, renumbered, shortened, lengthened, key=len)


def _by_ending(paths: Iterable[str], endings: Container[str]) -> dict[str, str]:
    """Maps each ending to the path whose longest known suffix it is, if only one path has it."""
    found = defaultdict(list)
    for path in paths:
        parts = path.split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        found[next((tail for tail in tails if tail in endings), "")].append(path)
    return {ending: own[0] for ending, own in found.items() if ending and len(own) == 1}


def match_slots(
    saved: Sequence[str], own: Sequence[str], weights: dict[str, str]
) -> dict[str, str]:
    """Maps saved slot paths to the model's. Each is `<optimizer>/<weight's path>_<slot>`."""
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
