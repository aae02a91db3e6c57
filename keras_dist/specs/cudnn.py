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
    has_mask: bool = False
    changes_scores: bool = False
    """By a bias or a soft cap."""
    is_per_shard: bool = True
    """Whether each device calls it on whole sequences and heads of its own."""


def accepts(case: Case) -> bool:
    """For the forward and the backward pass, since a caller may differentiate either way."""
    (_, rows, heads, width), (_, columns, groups, _) = case.query, case.key
    return (
        case.is_per_shard
        and not case.changes_scores
        and case.dtype in ("bfloat16", "float16")
        and case.capability >= (8, 0)
        and (case.capability != (10, 3) or case.cudnn_version >= 91100)
        and case.key == case.value
        and 0 not in (*case.query, *case.key)
        and heads % groups == 0
        and width % 8 == 0
        and width <= (256 if case.capability >= (9, 0) else 128)
        # cuDNN gets a mask as a bias, whose gradient it takes only for even lengths.
        and not (case.has_mask and (rows % 2 or columns % 2))
        # Its backward pass refuses a single query.
        and rows > 1
    )
