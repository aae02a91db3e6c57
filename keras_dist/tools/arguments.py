"""Types of command-line arguments."""

import argparse
import re


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def axis_size(text: str) -> int:
    return -1 if text == "-1" else positive(text)


def shape(text: str) -> tuple[int, ...]:
    """Reads "8x1024" or "8,1024"."""
    return tuple(positive(size.strip()) for size in re.split("[x,]", text.strip("(), ")))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like images=8x224x224")
    return name, shape(sizes)
