"""Matching keys against rules: regular expressions that give specs."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import regex

from keras_dist.core.spec import Spec, pad, to_public

_MATCH_SECONDS = 1
_MAX_REPEATS = 10**6


def check_pattern(pattern: object) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"A rule's key must be a string, but is {pattern!r}.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"The rule {pattern!r} is not a regular expression: {error}. "
            "Use re.escape() for a literal path."
        ) from None
    # The matcher unrolls counted repeats while it compiles, where no timeout applies.
    if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)[,}]", pattern)) > _MAX_REPEATS:
        raise ValueError(
            f"The counts in the rule {pattern!r} multiply to more than {_MAX_REPEATS}. "
            "Use * or + instead."
        )


def matching(patterns: Iterable[str], *keys: str) -> list[str]:
    """Returns the patterns that equal one of the keys or fully match one."""
    return [p for p in patterns if p in keys or _matches(p, keys)]


def _matches(pattern: str, keys: Sequence[str]) -> bool:
    match = _matcher(pattern)
    for key in keys:
        try:
            if match(key):
                return True
        except TimeoutError:
            raise ValueError(
                f"The rule {pattern!r} takes more than {_MATCH_SECONDS} s to match against "
                f"{key!r}. A repeat inside a repeat, as in (a+)+, is the usual cause: write .* "
                "in its place."
            ) from None
    return False


@functools.lru_cache(maxsize=2**16)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Returns a pattern's `fullmatch`. It is cached here, as a plan overflows `re`'s cache."""
    if set(pattern).isdisjoint("*+?{|"):  # It cannot backtrack, and a timeout costs ten matches.
        return re.compile(pattern).fullmatch
    match = regex.compile(pattern).fullmatch
    return functools.partial(match, timeout=_MATCH_SECONDS, concurrent=False)


def choose(rules: Mapping[str, Spec], patterns: Sequence[str], key: str) -> str | None:
    """Returns the matching pattern that decides `key`. As in Keras, an exact match wins."""
    if key in patterns:
        return key
    for first, other in itertools.pairwise(patterns):
        rank = max(len(rules[first]), len(rules[other]))
        if pad(rules[first], rank) != pad(rules[other], rank):
            raise ValueError(
                f"Two rules give {key!r} different layouts: {first!r} gives "
                f"{to_public(rules[first])} and {other!r} gives {to_public(rules[other])}. "
                "Narrow one of them."
            )
    return patterns[0] if patterns else None


def nearest_keys(pattern: str, keys: Iterable[str]) -> list[str]:
    text = re.sub(r"\.[*+]|[\\^$()]", "", pattern)

    def likeness(key: str) -> float:
        # A rule often lacks the start of a path, so the key's end counts by itself too.
        parts = (key, key[-len(text) :])
        return sum(difflib.SequenceMatcher(None, text, part).ratio() for part in parts)

    return sorted(dict.fromkeys(keys), key=likeness, reverse=True)[:3]
