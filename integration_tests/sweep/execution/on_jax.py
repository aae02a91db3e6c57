"""Values and gradients through `jax.jit` and `jax.vjp`."""

import jax
import jax.numpy as jnp
import keras

from integration_tests.sweep.arrays import cotangent


def evaluate(function, inputs, trainable, state, route):
    def forward(sources, state_values):
        variables = zip([*trainable, *state], [*sources[len(inputs) :], *state_values], strict=True)
        # What `stateless_call` does, but for metrics too, and through `Layer.__call__`.
        with keras.StatelessScope(list(variables), collect_losses=True) as scope:
            outputs = function(*sources[: len(inputs)])
        return outputs, [scope.get_current_value(variable) for variable in state]

    def forward_and_backward(sources, state_values):
        def differentiable_part(inexact_sources):
            merged = [inexact_sources.get(index, x) for index, x in enumerate(sources)]
            outputs, new_state = forward(merged, state_values)
            return _inexact(outputs), (outputs, new_state)

        primals, pullback, results = jax.vjp(differentiable_part, _inexact(sources), has_aux=True)
        seeds = {i: jnp.asarray(cotangent(y.shape, i), y.dtype) for i, y in primals.items()}
        return *results, pullback(seeds)[0] if seeds else {}

    def forward_only(sources, state_values):
        return *forward(sources, state_values), {}

    step = forward_and_backward if route.gradients else forward_only
    sources = [jnp.asarray(x) for x in inputs] + [w.value for w in trainable]
    return (jax.jit(step) if route.compiled else step)(sources, [v.value for v in state])


def _inexact(values):
    return {
        index: x
        for index, x in enumerate(values)
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
