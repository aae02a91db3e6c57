"""Evaluating a tensor during tracing, with given values in place of the batch's."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import origins, shardings
from keras_dist.backends.origins import Concatenated, Elementwise, Origin, Reshaped, View
from keras_dist.core.types import Tensor

_MOST_STEPS = 200
"""How many ops to follow back. A mask is a few dozen from the batch."""


class Replay:
    """Recomputes traced tensors from their sources, through elementwise ops and views.

    A source is a non-constant tensor that cannot be followed further. A data-dependent integer or
    boolean tensor is always one, since it is a mask or the ids behind a mask.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Origin | None, list[Tensor]]] = {}

    def sources(self, x: Tensor, depth: int = 0) -> list[Tensor]:
        if id(x) not in self._known:
            origin, found = None, [x]
            if _constant(x) is not None:
                found = []
            elif depth < _MOST_STEPS and (parts := _parts(origin := origins.origin_of(x))):
                behind = {id(y): y for part in parts for y in self.sources(part, depth + 1)}
                if not behind or jnp.issubdtype(x.dtype, jnp.floating):
                    found = list(behind.values())
            self._known[id(x)] = x, origin, found  # Holding `x` keeps its id from being reused.
        return self._known[id(x)][2]

    def value(self, x: Tensor, of_source: Callable[[Tensor], np.ndarray]) -> np.ndarray:
        values: dict[int, np.ndarray] = {}

        def value_of(x: Tensor) -> np.ndarray:
            if id(x) in values:
                return values[id(x)]
            sources, origin = self.sources(x), self._known[id(x)][1]
            if sources and sources[0] is x:
                found = of_source(x)
            elif origin is None:
                found = np.asarray(_constant(x), getattr(x, "dtype", None))
            else:
                found = _applied(origin, list(map(value_of, _parts(origin))), x.shape)
            return values.setdefault(id(x), found)

        return value_of(x)


def _constant(x: Tensor) -> Tensor:
    """Returns the value of a tensor that is neither traced nor on a mesh, or else None."""
    equation = getattr(x, "parent", None)
    if equation is not None and equation.primitive.name == "iota" and x.ndim == 1:
        return np.arange(x.size)
    value = x.get_const() if hasattr(x, "parent") else x
    is_data = value is None or isinstance(value, jax.core.Tracer)
    is_data = is_data or jax.dtypes.issubdtype(getattr(x, "dtype", int), jax.dtypes.extended)
    return None if is_data or shardings.placement_of(value) else value


def _parts(origin: Origin | None) -> Sequence[Tensor]:
    if isinstance(origin, View):
        return [origin.operand, *origin.starts]
    if isinstance(origin, Reshaped):
        return [origin.operand]
    return origin.operands if isinstance(origin, Elementwise | Concatenated) else ()


def _applied(origin: Origin, parts: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(origin, Elementwise):
        with jax.core.eval_context():
            return np.broadcast_to(origin.function(*parts), shape)
    if isinstance(origin, Concatenated):
        return np.concatenate(parts, origin.dim)
    if not isinstance(origin, View):
        return parts[0].reshape(shape)
    x, starts = parts[0], parts[1:] or np.zeros(parts[0].ndim, int)
    cuts = zip(starts, origin.dims, strict=True)
    x = x[tuple(int(at) if dim is None else slice(at, at + shape[dim]) for at, dim in cuts)]
    dims = [dim for dim in origin.dims if dim is not None]
    added = [dim for dim in range(len(shape)) if dim not in dims]
    x = np.expand_dims(np.transpose(x, np.argsort(dims)), added)
    return np.broadcast_to(x, shape)
