"""Compiled functions and traced steps, by the backend's own means."""

import keras
import numpy as np

from integration_tests.parity import ON_JAX, normal, on_host


def with_gradients(function, *operands):
    """A compiled function's result, and its gradients for one fixed cotangent."""
    run = _jax_gradients if ON_JAX else _tensorflow_gradients
    return keras.tree.map_structure(on_host, run(function, operands))


def _jax_gradients(function, operands):
    import jax

    def run(*operands):
        result, pullback = jax.vjp(function, *operands)
        return result, list(pullback(normal(*result.shape, seed=9)))

    return jax.jit(run)(*operands)


def _tensorflow_gradients(function, operands):
    import tensorflow as tf

    def run(*operands):
        with tf.GradientTape() as tape:
            tape.watch(operands)
            result = function(*operands)
        return result, tape.gradient(
            result, list(operands), tf.constant(normal(*result.shape, seed=9))
        )

    return tf.function(run, autograph=False)(*map(tf.constant, operands))


def shapes_in_step(model, batch, kind="train"):
    """The shape of every tensor that the step computes, in loops too, without the dead ones."""
    from keras_dist.backends import backend
    from keras_dist.backends.scopes import using
    from keras_dist.model.policy import policy_of

    step = getattr(getattr(model, f"{kind}_function"), "step", None)

    def transform(own):
        return step.with_batch_layout(step.transform(own)) if step else own

    with using(policy_of(model)):
        program = backend().tracer.trace_step(model, kind, batch, transform)
    if not ON_JAX:
        return {value.dims for op in program[0].walk() for value in op.outputs}
    from keras_dist.backends.jax.flops import inner_jaxprs
    from keras_dist.backends.jax.jaxprs import without_dead_code

    def shapes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (getattr(var.aval, "shape", ()) for var in equation.outvars)
            for inner in inner_jaxprs(equation):
                yield from shapes(inner)

    return set(shapes(without_dead_code(program).jaxpr))


def squares_in_step(model, batch, length, kind="train"):
    """The shapes that have the length twice, or once more than it, as with a sink."""
    shapes = shapes_in_step(model, batch, kind)
    return {shape for shape in shapes if np.isin(shape, (length, length + 1)).sum() > 1}


def shapes_of_gradients(model, x, loss):
    """A user's own compiled gradients of `loss(model(x))`, and each live op's name and shape."""
    if ON_JAX:
        import jax

        from keras_dist.backends.jax.flops import inner_jaxprs
        from keras_dist.backends.jax.jaxprs import without_dead_code

        def listed(jaxpr):
            for op in jaxpr.eqns:
                yield from ((op.primitive.name, getattr(y.aval, "shape", ())) for y in op.outvars)
                yield from (found for inner in inner_jaxprs(op) for found in listed(inner))

        run = jax.jit(jax.grad(lambda own, x: loss(model.stateless_call(own, [], x)[0])))
        traced = run.trace(weights := [v.value for v in model.trainable_variables], x)
        return run(weights, x), list(listed(without_dead_code(traced.jaxpr).jaxpr))
    import tensorflow as tf

    @tf.function
    def run(x):
        with tf.GradientTape() as tape:
            value = loss(model(x))
        return list(map(tf.convert_to_tensor, tape.gradient(value, model.trainable_variables)))

    live, pending = set(), [y.op for y in run.get_concrete_function(x).outputs]
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            pending += [y.op for y in op.inputs]
    outputs = (y for op in live for y in op.outputs if y.shape.is_fully_defined())
    return run(x), [(y.op.type.lower(), tuple(y.shape)) for y in outputs]
