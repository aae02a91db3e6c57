"""Runs one case on one device and on the mesh, and says where they differ."""

import random
import traceback

import keras
import numpy as np

from integration_tests.sweep.placement import MODES, OneDevice, OnMesh

# Of an array's largest magnitude: sharding reorders sums, and their rounding scales with it.
TOLERANCE = 1e-5
# A gradient that cancels to zero is all rounding, left over from terms of about this size.
SMALLEST_SCALE = 0.1
REFERENCE = "one device"


def check_case(case, modes, announce):
    """Returns a case's outcome. `announce(stage)` comes before each run, to locate a crash."""
    outcome = {"failures": {}, "tracebacks": {}}

    def record(stage, error):
        message = " ".join(str(error).split())
        outcome["failures"][stage] = f"{type(error).__name__}: {message[:300]}"
        outcome["tracebacks"][stage] = "".join(traceback.format_exception(error))

    announce(REFERENCE)
    try:
        route, expected = _run_reference(case)
    except Exception as error:  # noqa: BLE001 (any error is this case's outcome)
        record(REFERENCE, error)
        return outcome
    outcome["compiled"] = route.compiled
    # An optimizer's gradients are compared through the weights that they update.
    outcome["gradients"] = "loss" in expected or any(k.startswith("gradient") for k in expected)
    for mode in modes:
        announce(mode)
        try:
            placement = OnMesh(mode)
            actual = _run(case, placement, route)
            if not placement.sharded_something:
                raise AssertionError("Nothing was sharded.")
            assert_same(actual, expected)
        except Exception as error:  # noqa: BLE001 (any error is this case's outcome)
            record(mode, error)
    return outcome


def assert_same(actual, expected):
    if actual.keys() != expected.keys():
        raise AssertionError(f"Only one run has {sorted(actual.keys() ^ expected.keys())}.")
    gradients = [x for name, x in expected.items() if name.startswith("gradient")]
    largest_gradient = max(map(_largest, gradients), default=0.0)
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise AssertionError(f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}.")
        if want.dtype.kind in "fc":
            scale = max(_largest(want), SMALLEST_SCALE)
            if name.startswith("gradient") and _largest(want) < TOLERANCE * largest_gradient:
                scale = max(scale, largest_gradient)  # It is zero, as for an attention key's bias.
            wrong = ~np.isclose(got, want, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
        else:
            wrong = np.asarray(got != want)
        if wrong.any():
            raise AssertionError(
                f"{name} differs in {wrong.sum()} of {wrong.size} entries, "
                f"first {got[wrong][0]} instead of {want[wrong][0]}."
            )


def _largest(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0.0)


def _run_reference(case):
    for route in case.routes:
        placement = OneDevice()
        try:
            results = _run(case, placement, route)
            break
        except Exception:
            if route == case.routes[-1]:
                raise
    if unshardable := MODES.keys() - placement.shardable_modes:
        raise ValueError(f"The case has nothing to shard in {sorted(unshardable)}.")
    if not results:
        raise ValueError("The case returns nothing to compare.")
    for name, value in results.items():
        if value.dtype.kind in "fc" and value.size and np.isnan(value).all():
            raise ValueError(f"{name} is all NaN, so comparing it would prove nothing.")
    return route, results


def _run(case, placement, route):
    # Keras draws the seeds that a layer does not take as arguments from these.
    random.seed(0)
    np.random.seed(0)
    results = case.run(placement, route)
    return {name: np.asarray(keras.ops.convert_to_numpy(x)) for name, x in results.items()}
