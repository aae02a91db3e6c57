"""One step's gradient stage, its state, and its batch cut into runs of equal microbatches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.model.policy import Policy
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.training.microbatches.layouts import SumLayouts


@dataclass
class Run:
    """Consecutive microbatches of one size."""

    length: int
    rows: int
    share: float
    rows_at: Callable[[Tensor], tuple[Nested, Tensor]]
    """Gives a microbatch's tensors and its first row."""

    @functools.cached_property
    def is_traced(self) -> bool:
        return any(map(backend().arrays.is_traced, keras.tree.flatten(self.rows_at(0)[0])))

    def repeat(self, body: Function, carry: Nested) -> Nested:
        if self.length > 1 and self.is_traced:
            return backend().autodiff.repeat(self.length, body, carry)
        return functools.reduce(lambda own, index: body(index, own), range(self.length), carry)


@dataclass
class Stage:
    model: keras.Model
    policy: Policy
    gradients: Function
    transform: Function
    state: Nested
    """Empty if the step has none, and changes its variables in place."""
    batch: Nested

    def __post_init__(self) -> None:
        self.layouts = SumLayouts(self.model, self.policy)

    def runs(self) -> list[Run]:
        """Cuts the batch as `np.array_split` does."""
        size, larger = divmod(rows_of(self.batch), self.policy.microbatches)
        cuts = (0, larger, size + 1), (larger * (size + 1), self.policy.microbatches - larger, size)
        return [self._run(start, length, rows) for start, length, rows in cuts if length * rows]

    def twice(self, run: Run) -> Run:
        """Returns one larger microbatch, whose trace shows what depends on the number of rows."""
        return self._run(0, 1, min(2 * run.rows, rows_of(self.batch)))

    @functools.cached_property
    def variables(self) -> list[Any]:
        """The weights and the metrics' variables, each at its place among the state's leaves.

        Metrics are built by the first trace, so this must be read after it.
        """
        weights = self.model.trainable_variables + self.model.non_trainable_variables
        if not self.state:
            return weights + list({id(x): x for m in self._metrics for x in m.variables}.values())
        metrics = self.model.metrics_variables
        slots = len(keras.tree.flatten(self.state)) - len(weights) - len(metrics)
        return [*weights, *[None] * slots, *metrics]

    @functools.cached_property
    def metrics(self) -> list[set[int]]:
        """The places of each metric's variables."""
        places = {id(variable): place for place, variable in enumerate(self.variables)}
        return [{places[id(x)] for x in own.variables if id(x) in places} for own in self._metrics]

    @property
    def _metrics(self) -> list[keras.Metric]:
        return compat.metrics_of(self.model) + compat.tracked_metrics(self.model)

    def _run(self, start: int, length: int, rows: int) -> Run:
        roles = self.policy.roles

        def stacked(x: Tensor) -> Tensor:
            shape = (rows, *x.shape[1:])
            x = ops.reshape(x[start : start + length * rows], (length, *shape))
            return constrain(x, roles.mesh, ((), *roles.batch_spec(shape)))

        def rows_at(index: Tensor) -> tuple[Nested, Tensor]:
            own = keras.tree.map_structure(lambda x: x[index], stacks, none_is_leaf=False)
            return own, ops.convert_to_tensor(start + index * rows, "int32")

        stacks = keras.tree.map_structure(stacked, self.batch, none_is_leaf=False)
        return Run(length, rows, rows / rows_of(self.batch), rows_at)


def rows_of(batch: Nested) -> int:
    tensors = [x for x in keras.tree.flatten(batch) if x is not None]
    is_dense = all(backend().arrays.is_tensor(x) or hasattr(x, "__array__") for x in tensors)
    if is_dense and not all(isinstance(size, int) for x in tensors for size in x.shape):
        backend().origins.require_sizes(True)
    shapes = [tuple(getattr(x, "shape", ())) for x in tensors]
    if not is_dense or len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            "Microbatches need a batch of dense tensors that all have the same number of rows, but "
            f"its shapes are {shapes}. Give each a row for each example, or pass microbatches=1."
        )
    return shapes[0][0]


def zeros_like(x: Tensor) -> Tensor:
    """Needs only a shape and a dtype, so `x` may belong to another trace."""
    return ops.zeros(tuple(x.shape), keras.backend.standardize_dtype(x.dtype))
