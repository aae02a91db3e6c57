"""Reading a model's step as a program, without running it."""

from collections.abc import Callable
from typing import Any

import jax

from keras_dist.backends.jax import shardings


def state_variables(model: Any, kind: str) -> tuple[list[Any], ...]:
    """The variables behind the state that Keras gives a train, test or predict step."""
    weights = (model.trainable_variables, model.non_trainable_variables)
    if kind == "predict":
        return weights
    optimizer = (model.optimizer.variables,) if kind == "train" else ()
    return (*weights, *optimizer, model.metrics_variables)


def trace_step(
    model: Any, kind: str, batch: Any, step: Callable[[Any, Any], Any] | None = None
) -> Any:
    """A closed jaxpr, whose inputs are the leaves of the state and then those of the batch."""

    variables = state_variables(model, kind)
    placements = (shardings.placement_of(v._value) for group in variables for v in group)
    placement = next(filter(None, placements), None)
    # A tensor's type names its mesh, and JAX traces further ops where one with none meets it.
    on_mesh = placement and shardings.sharding(placement.mesh, ())

    def abstract(x: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=on_mesh)

    state = tuple(list(map(abstract, group)) for group in variables)
    step = step or getattr(model, f"{kind}_step")
    # A new function, because JAX would answer from an earlier trace of the same one.
    return jax.make_jaxpr(lambda *arguments: step(*arguments))(state, jax.tree.map(abstract, batch))
