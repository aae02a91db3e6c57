"""Runs a function and its gradient on the backend in use.

Each backend's module has `evaluate(function, inputs, trainable, state, route)`, which returns
the flat outputs, the final values of `state`, and the gradients. Those are keyed by position in
`[*inputs, *trainable]`, and a source that has none is left out.
"""

import importlib
import re
from typing import NamedTuple

import keras


class Route(NamedTuple):
    compiled: bool
    gradients: bool


# The first that works on one device is the one that must work on the mesh.
ROUTES = (
    Route(compiled=True, gradients=True),
    Route(compiled=False, gradients=True),
    Route(compiled=True, gradients=False),
    Route(compiled=False, gradients=False),
)


def label(index, variable):
    # Keras numbers unnamed variables across the process, so the suffix differs between runs.
    name = re.sub(r"_\d+$", "", variable.name)
    return f"{index} ({name})"


def evaluate(function, inputs, route, trainable=(), state=()):
    """Returns the outputs, state and gradients of `function(*inputs)` by descriptive names."""
    backend = importlib.import_module(f"{__name__}.on_{keras.backend.backend()}")

    def flat_function(*tensors):
        return [y for y in keras.tree.flatten(function(*tensors)) if y is not None]

    outputs, state_values, gradients = backend.evaluate(
        flat_function, inputs, list(trainable), list(state), route
    )
    sources = [f"input {index}" for index in range(len(inputs))]
    sources += [f"weight {label(index, w)}" for index, w in enumerate(trainable)]
    results = {f"output {index}": y for index, y in enumerate(outputs)}
    for index, (variable, value) in enumerate(zip(state, state_values, strict=True)):
        results[f"state {label(index, variable)}"] = value
    results.update({f"gradient of {sources[index]}": g for index, g in gradients.items()})
    return results
