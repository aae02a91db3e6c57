"""Compiles the function that KerasHub gives to `jax.jit` for `generate`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras

from keras_dist import compat
from keras_dist.backends.jax import arrays, compiler, padding
from keras_dist.backends.jax.jaxprs import simplified
from keras_dist.backends.jax.resident_weights import ResidentWeights
from keras_dist.backends.scopes import dry_run_hook
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.spec import replicated
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.trace import current_trace, tracing


def generator(
    model: keras.Model, roles: AxisRoles, memory_limit: int | None, stock: Callable[[], Function]
) -> Function:
    options = compiler.step_options(model, "predict", roles, memory_limit)

    def jit(original: Function, function: Function, **kwargs: Any) -> Function:
        return _Jitted(
            model, functools.partial(original, compiler_options=options), function, kwargs
        )

    with tracing(jit=jit):
        made = stock()

    def run(*args: Nested, **kwargs: Nested) -> Nested:
        # KerasHub reads the variables, which must neither trim padded ones nor fill empty ones.
        with arrays.as_stored.set(current_trace().generation is not None):
            return made(*args, **kwargs)

    return run


class _Jitted:
    def __init__(self, model: keras.Model, jit: Function, function: Function, kwargs: Any) -> None:
        self._model, self._function = model, function

        @functools.wraps(function)  # JAX finds the static arguments by their names.
        def traced(*args: Nested) -> Nested:
            return self._trace(*args) if current_trace().generation else function(*args)

        self._jitted = jit(traced, **kwargs)

    def __call__(self, *args: Nested) -> Nested:
        if (generation := current_trace().generation) is None:
            return self._jitted(*args)
        stored = {id(compat.stored_value(v)): v for v in self._model.variables}
        generation.variables = [stored.get(id(x)) for x in jax.tree.leaves(args)]
        with arrays.as_stored.set(False), tracing(allows_uneven_shards=True):
            if hook := dry_run_hook.get():
                given = jax.tree.map(functools.partial(_described, generation.roles), args)
                device = generation.roles.mesh.devices[0]
                hook(compiler.JaxLoweredStep(self._jitted.trace(*given), 1, device))
            return self._jitted(*args)

    def _trace(self, *args: Nested) -> Nested:
        generation, (leaves, structure) = current_trace().generation, jax.tree.flatten(args)
        mesh, tensors, specs = generation.roles.mesh, dict[int, Tensor](), list[Any]()
        for place, (x, variable) in enumerate(zip(leaves, generation.variables, strict=True)):
            placement = (
                None if variable is None else arrays.placement_of(compat.stored_value(variable))
            )
            if arrays.is_traced(x):
                tensors[place] = padding.trim(x, variable.shape, placement) if placement else x
                specs.append(mesh.without_unit_axes(placement.spec) if placement else None)

        def step(own: dict[int, Tensor]) -> Nested:
            filled = (dict(enumerate(leaves)) | own).values()
            return self._function(*jax.tree.unflatten(structure, filled))

        closed, shape = simplified(step, (tensors,))
        results, _ = ResidentWeights(generation.roles).run(closed, list(tensors.values()), specs)
        whole = (arrays.constrain(x, mesh, replicated(jax.numpy.ndim(x))) for x in results)
        return jax.tree.unflatten(shape, whole)


def _described(roles: AxisRoles, x: Nested) -> Nested:
    if not arrays.is_tensor(x) or arrays.placement_of(x):
        return x
    layout = arrays.native_layout(roles.batch_placement(x.shape))
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout)
