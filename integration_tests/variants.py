"""Marks that say where a test's cases run, and the seed for those that are drawn."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

slow = pytest.mark.slow
COLLECTED = pytest.StashKey[list]()


def case_id(item):
    return getattr(getattr(item, "callspec", None), "id", "")


def is_marked(item, name, backend):
    """`slow` and `versions` take the ids of `only` some cases or of all `but` some, and `on`."""
    case = case_id(item)
    return any(
        mark.kwargs.get("on", backend) == backend
        and case in mark.kwargs.get("only", [case])
        and case not in mark.kwargs.get("but", [])
        for mark in item.iter_markers(name)
    )


def applies_to(item, backend):
    return all(mark.args[0] == backend for mark in item.iter_markers("backend"))


@functools.cache
def commit_seed():
    """Each commit draws other samples, and always the same ones. SEED=n repeats another's."""
    if "SEED" in os.environ:
        return int(os.environ["SEED"])
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
    return int(subprocess.run(command, capture_output=True, check=False).stdout[:8] or b"0", 16)
