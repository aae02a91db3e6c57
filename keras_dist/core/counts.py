"""Checks an argument that counts something."""

import numbers


def parse_count(count: object, name: str) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, but is {count!r}.")
    if count < 1:
        raise ValueError(f"{name} must be at least 1, but is {count}.")
    return int(count)
