"""Scope names which say how much of their ops' FLOPs the model needs. The rest is padding."""

import math
import re

_SHARE = re.compile(r"counted_(\d+\.\d+)_times")


def scope_for(share: float) -> str:
    return f"counted_{share:.9f}_times"


def share_in(scopes: str) -> float:
    return math.prod(map(float, set(_SHARE.findall(scopes))))
