"""Scope names that record which share of their ops' FLOPs is useful work, and not padding."""

import math
import re

_SHARE = re.compile(r"counted_(\d+\.\d+)_times")


def scope_for(share: float) -> str:
    return f"counted_{share:.9f}_times"


def share_in(scopes: str) -> float:
    return math.prod(map(float, set(_SHARE.findall(scopes))))
