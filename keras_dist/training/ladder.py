"""Finding the lowest level of a ladder that fits, when trying one is as slow as a compile."""

import math
from collections.abc import Callable, Sequence

_REFINEMENTS = 3


def lowest_that_fits(
    knots: Sequence[int], peak_at: Callable[[int], int], limit: int, *, is_linear: bool = True
) -> int | None:
    """The peak falls from each knot to the next, about linearly if `is_linear`.

    The answer has been tried. It may lie a little above the lowest, and is None if no knot fits.
    """
    position = next((i for i, knot in enumerate(knots) if peak_at(knot) <= limit), None)
    if not position:
        return None if position is None else knots[0]
    low, high = knots[position - 1], knots[position]
    for _ in range(_REFINEMENTS):
        share = (peak_at(low) - limit) / (peak_at(low) - peak_at(high)) if is_linear else 0.5
        guess = low + math.ceil(share * (high - low))
        if guess >= high:
            break
        low, high = (low, guess) if peak_at(guess) <= limit else (guess, high)
    return high
