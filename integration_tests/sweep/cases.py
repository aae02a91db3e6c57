"""The kinds of case, and the shorthands that the tables write them in.

In a case's arguments, every NumPy array is an input: it is sharded and differentiated. Everything
else, lists of numbers included, is a constant.
"""

import dataclasses
import inspect
from collections.abc import Callable

import keras
import numpy as np

from integration_tests.sweep import arrays
from integration_tests.sweep.execution import ROUTES, Route, evaluate, label
from integration_tests.sweep.subjects import resolve

SEED = 7


@dataclasses.dataclass
class Case:
    """`run(placement, route)` returns the tensors to compare, by name."""

    subject: str
    variant: str
    run: Callable
    routes: tuple = ROUTES


class New:
    """A layer or optimizer among a constructor's arguments, made afresh for each run."""

    def __init__(self, name, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def __call__(self):
        constructor = resolve(self.name)
        args, kwargs = keras.tree.map_structure(
            lambda x: x() if isinstance(x, New) else x, (self.args, self.kwargs)
        )
        if "seed" in inspect.signature(constructor).parameters:
            kwargs["seed"] = SEED
        return constructor(*args, **kwargs)

    def __repr__(self):
        return f"{self.name.rpartition('.')[2]}({_describe(self.args, self.kwargs)})"


def call(subject, /, *args, **kwargs):
    """The case `subject(*args, **kwargs)`."""
    return through(subject, _describe(args, kwargs), resolve(subject), *args, **kwargs)


def through(subject, variant, function, /, *args, **kwargs):
    """A case in which `function(*args, **kwargs)` uses the subject."""
    inputs, bind = _separate_inputs(function, args, kwargs)

    def run(placement, route):
        with placement.scope():
            return evaluate(bind, placement.place(inputs), route)

    return Case(subject, variant, run)


def layer(name, /, *args, call_with=None, adapt_to=None, owns_weights=True, **config):
    """The case `keras.layers.<name>(**config)(*args, **call_with)`, by default in training."""
    call_with = call_with or {}

    def run(placement, route):
        instance = New(f"layers.{name}", **config)()
        if adapt_to is not None:
            instance.adapt(adapt_to)

        def forward(*args, **kwargs):
            return instance(*args, **{"training": True, **kwargs}), instance.losses

        inputs, bind = _separate_inputs(forward, args, call_with)
        if not instance.built:
            bind(*[keras.KerasTensor(x.shape, _dtype_name(x)) for x in inputs])
        _move_with_varied_weights(instance, placement)
        trainable, state = instance.trainable_variables, instance.non_trainable_variables
        with placement.scope():
            results = evaluate(bind, placement.place(inputs), route, trainable, state)
        if owns_weights:
            placement.check_weights(instance)
        return results

    return Case(f"layers.{name}", _describe(args, {**config, **call_with}), run)


def loss(name, /, *args, **config):
    """The case `keras.losses.<name>(**config)(*args)`."""
    subject = f"losses.{name}"
    instance = New(subject, **config)
    return through(subject, _describe(args, config), lambda *xs: instance()(*xs), *args)


def metric(name, /, *inputs, builds_lazily=False, **config):
    """Updates a metric with two batches, and compares its result and its variables."""

    def run(placement, route):
        # Cubing keeps labels of 0 and 1, and the range of probabilities, but changes the scores.
        second_batch = [(x**3 if x.dtype == "float32" else x)[::-1].copy() for x in inputs]
        with placement.scope():
            instance = New(f"metrics.{name}", **config)()
            # Such a metric makes its variables when it first sees a batch.
            if builds_lazily:
                instance.update_state(*inputs)
                instance.reset_state()

            def update_twice(*tensors):
                instance.update_state(*tensors[: len(inputs)])
                instance.update_state(*tensors[len(inputs) :])
                return instance.result()

            tensors = placement.place([*inputs, *second_batch])
            return evaluate(update_twice, tensors, route, state=instance.variables)

    routes = tuple(route for route in ROUTES if not route.gradients)
    return Case(f"metrics.{name}", _describe(inputs, config), run, routes)


def optimizer(name, /, *, subject=None, **config):
    """Takes three steps of `fit`, and compares the loss, the weights and the optimizer's state."""
    ids, targets = arrays.integers(0, 10, (12, 6)), arrays.normal((12, 6, 4))

    def run(placement, route):
        stack = [
            keras.Input((6,), dtype="int32"),
            # An embedding, because TensorFlow gives it a sparse gradient and its own update.
            keras.layers.Embedding(10, 8, name="embedding"),
            keras.layers.Dense(12, activation="tanh", name="hidden"),
            keras.layers.Dense(4, name="head"),
        ]
        model = keras.Sequential(stack, name="model")
        _move_with_varied_weights(model, placement)
        placement.check_batches((4, 6))
        with placement.scope():
            model.compile(New(f"optimizers.{name}", **config)(), "mse")
            history = model.fit(ids, targets, batch_size=4, shuffle=False, verbose=0)
        placement.check_weights(model)
        variables = [*model.weights, *model.optimizer.variables]
        results = {f"state {label(index, v)}": v for index, v in enumerate(variables)}
        return {"loss": np.float32(history.history["loss"]), **results}

    routes = (Route(compiled=True, gradients=True),)
    return Case(f"optimizers.{subject or name}", _describe((), config), run, routes)


def _move_with_varied_weights(instance, placement):
    # Initial biases and scales are uniform, which would hide a shard in the wrong place.
    values = [
        np.asarray(arrays.weight(*w.shape, seed=index)) if w.trainable else w.numpy()
        for index, w in enumerate(instance.weights)
    ]
    placement.move(instance)
    instance.set_weights(values)


def _separate_inputs(function, args, kwargs):
    """Returns the arrays among the arguments, and `function` as a function of those alone."""
    leaves = keras.tree.flatten((args, kwargs))

    def bind(*tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if isinstance(x, np.ndarray) else x for x in leaves]
        bound_args, bound_kwargs = keras.tree.pack_sequence_as((args, kwargs), filled)
        return function(*bound_args, **bound_kwargs)

    return [x for x in leaves if isinstance(x, np.ndarray)], bind


def _dtype_name(x):
    return "string" if x.dtype == object else x.dtype.name


def _describe(args, kwargs):
    named = [f"{key}={_describe_value(value)}" for key, value in kwargs.items()]
    return ", ".join([*map(_describe_value, args), *named])


def _describe_value(value):
    if isinstance(value, np.ndarray):
        dtype = "" if value.dtype == "float32" else f":{_dtype_name(value)}"
        return "x".join(map(str, value.shape)) + dtype
    if isinstance(value, list | tuple):
        return f"[{_describe(value, {})}]"
    if isinstance(value, dict):
        return f"{{{_describe((), value)}}}"
    return getattr(value, "__name__", None) or repr(value)
