"""When cuDNN's attention kernel may be used. The conditions are those that JAX checks."""

from typing import NamedTuple

Shape = tuple[int, ...]
"""Of one device's shard: (batch, tokens, heads, width)."""


class Case(NamedTuple):
    query: Shape
    key: Shape
    value: Shape
    dtype: str
    capability: tuple[int, ...]
    """The GPU's compute capability."""
    cudnn_version: int
    changes_scores: bool = False
    """By a bias or a soft cap."""


def accepts(case: Case) -> bool:
    """For the forward and the backward pass, and for any boolean mask."""
    (_, rows, heads, width), (_, columns, groups, _) = case.query, case.key
    return (
        not case.changes_scores
        and case.dtype in ("bfloat16", "float16")
        and case.capability >= (8, 0)
        and (case.capability != (10, 3) or case.cudnn_version >= 91100)
        and case.key == case.value
        and 0 not in (*case.query, *case.key)
        and heads % groups == 0
        and width % 8 == 0
        and width <= (256 if case.capability >= (9, 0) else 128)
        # A mask goes in as a bias, which needs even lengths. JAX asks for them without one too.
        and rows % 2 == columns % 2 == 0
    )
