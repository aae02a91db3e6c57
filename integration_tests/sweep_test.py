"""A quick part of the sweep, and proof that the sweep notices what it is meant to."""

import sys

import keras
import numpy as np
import pytest

from integration_tests.sweep import catalog, driver, report, subjects
from integration_tests.sweep.arrays import X, normal, weight
from integration_tests.sweep.cases import call
from integration_tests.sweep.comparison import REFERENCE, assert_same, check_case
from integration_tests.sweep.placement import MODES, input_axes
from integration_tests.variants import commit_seed

UNRELIABLE_WORKER = """
import json, os, sys, time

def send(**message):
    print(json.dumps(message), flush=True)

send(ready=True)
for line in sys.stdin:
    send(stage="batch")
    if line == "crash\\n":
        os._exit(3)
    if line == "hang\\n":
        time.sleep(600)
    send(outcome={"failures": {}})
"""


def test_every_subject_has_a_case_or_an_exception():
    assert catalog.uncovered_subjects() == []


def test_sample_on_the_mesh_matches_one_device():
    outcomes = driver.run_cases(catalog.select(sample=8, seed=commit_seed()), tuple(MODES))
    assert len(outcomes) == 8
    assert report.format_failures(outcomes) == []


def test_new_keras_function_is_uncovered(monkeypatch):
    monkeypatch.setattr(keras.ops.image, "swirl", lambda images: images, raising=False)
    monkeypatch.setattr(subjects, "_names_by_identity", subjects._names_by_identity.__wrapped__)
    assert catalog.uncovered_subjects() == ["ops.image.swirl"]


def test_crash_or_hang_fails_only_its_own_case():
    command = [sys.executable, "-c", UNRELIABLE_WORKER]
    outcomes = driver.run_cases(["a", "crash", "b", "hang", "c"], (), timeout=3, command=command)
    assert list(outcomes) == ["a", "crash", "b", "hang", "c"]
    assert report.format_failures(outcomes) == [
        "FAILED crash [batch] Crashed with exit status 3.",
        "FAILED hang [batch] No answer in 3 s.",
    ]


@pytest.mark.parametrize(
    "actual",
    [
        {"y": X * 1.0001},
        {"y": X[::-1]},
        {"y": X[None]},
        {"y": X.astype("float64")},
        {"y": X * np.nan},
        {},
    ],
    ids=["values", "order", "shape", "dtype", "nan", "missing"],
)
def test_comparison_rejects_a_difference(actual):
    with pytest.raises(AssertionError):
        assert_same(actual, {"y": X})


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (call("ops.sin", normal((3, 5))), "nothing to shard"),
        (call("ops.log", -np.abs(X)), "all NaN"),
        (call("ops.reshape", X, (5, 5)), "reshape"),
    ],
)
def test_case_that_proves_nothing_fails(case, reason):
    outcome = check_case(case, (), announce=lambda stage: None)
    assert reason in outcome["failures"][REFERENCE]


def test_modes_shard_the_batch_and_the_features():
    inputs = [X, normal((4,)), normal((4, 6, 3)), weight(8, 10)]
    assert input_axes(inputs, "batch") == [
        ("batch", None, None),
        ("batch",),
        ("batch", None, None),
        (None, None),
    ]
    assert input_axes(inputs, "feature") == [
        ("batch", None, "model"),
        ("batch",),
        ("batch", "model", None),
        (None, "model"),
    ]
