"""Parsers of command-line arguments."""

import argparse
import re

STEPS = ("train", "test", "predict", "generate")


def positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def axis_size(text: str) -> int:
    return -1 if text == "-1" else positive(text)


def shape(text: str) -> tuple[int, ...]:
    """Parses "8x1024" or "8,1024"."""
    bare = text.strip("()[], ")
    sizes = re.split("[xX\N{MULTIPLICATION SIGN}]", bare)
    if len(sizes) > 1 and "," in bare:
        raise argparse.ArgumentTypeError(
            f"{text!r} has both an x and a comma. Write sizes without commas, as in 8x8192"
        )
    return tuple(positive(size.strip()) for size in (sizes if len(sizes) > 1 else bare.split(",")))


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like images=8x224x224")
    return name, shape(sizes)
