"""A wrapper must take every call that its target takes."""

import contextlib
import inspect

import keras
import numpy as np
import pytest

import keras_dist as kd
from keras_dist.compat import patching


def refused_calls(wrapper, target):
    """By keyword: all that the target names, and the wrapper's own names if it takes any."""
    given = list(target.parameters.values())
    places = [p.name for p in given if p.kind == p.POSITIONAL_ONLY or p.name == "self"]
    names = {p.name for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    names -= set(places)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in given)
    extra = inspect.signature(wrapper).parameters.keys() if takes_any else ()
    try:
        inspect.signature(wrapper).bind_partial(None, *places, **dict.fromkeys({*names, *extra}))
    except TypeError as error:
        yield f"{wrapper.__module__}.{wrapper.__name__}: {error}"


@pytest.mark.versions
def test_no_wrapper_has_a_parameter_that_clashes():
    kd.DataParallel()
    refused = set()
    for row in (row for row in patching.rows() if row.action == "wrap" and row.optional is None):
        for owner, name in patching.places_of(row):
            with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
                target = inspect.signature(patching.unwrapped(getattr(owner, name)))
                refused.update(refused_calls(row.wrapper, target))
    assert not refused


def test_layer_takes_keywords_that_our_wrappers_use():
    class Shifted(keras.layers.Layer):
        def call(self, x, layer=0, original=0, operation=0, model=0, policy=0, function=0):
            return x + layer + original + operation + model + policy + function

    keywords = dict.fromkeys(["layer", "original", "operation", "model", "policy", "function"], 1)
    distribution, x = kd.DataParallel(), np.zeros((8, 2), "float32")
    for scope in (contextlib.nullcontext(), distribution.scope()):
        with scope:
            model = keras.Model(given := keras.Input((2,)), Shifted()(given, **keywords))
            model.compile("sgd", "mse")
            assert model.evaluate(x, x, verbose=0) == 36
    assert keras.DTypePolicy("float32").convert_input(x=x, autocast=True, dtype="float32").shape
