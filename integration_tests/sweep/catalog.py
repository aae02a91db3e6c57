"""Joins the tables of cases and exceptions with what the installed Keras has."""

import collections
import functools
import itertools
import random
import re

import keras

from integration_tests.sweep import exceptions
from integration_tests.sweep.subjects import canonical_name, list_subjects
from integration_tests.sweep.tables import (
    core_ops,
    image_ops,
    layers,
    linalg_ops,
    nn_ops,
    numpy_ops,
    preprocessing_layers,
    training,
)

TABLES = (
    numpy_ops,
    nn_ops,
    linalg_ops,
    image_ops,
    core_ops,
    layers,
    preprocessing_layers,
    training,
)


@functools.cache
def excepted_subjects():
    """Returns the subjects that have no cases on this backend."""
    names = exceptions.names_for(keras.backend.backend())
    return {canonical_name(name) for name in names} - {None}


@functools.cache
def all_cases():
    """Returns the cases of this Keras and backend by id, such as "ops.numpy.sum(4x6x8)"."""
    cases = {}
    repeats = collections.Counter()
    for case in itertools.chain.from_iterable(table.cases() for table in TABLES):
        subject = canonical_name(case.subject)
        # Absent from this Keras. A misspelt name leaves its real subject uncovered.
        if subject is None or subject in excepted_subjects():
            continue
        case_id = f"{subject}({case.variant})"
        repeats[case_id] += 1
        cases[case_id if repeats[case_id] == 1 else f"{case_id}#{repeats[case_id]}"] = case
    return cases


def subject_of(case_id):
    return case_id.partition("(")[0]


def uncovered_subjects():
    covered = set(map(subject_of, all_cases())) | excepted_subjects()
    return [subject for subject in list_subjects() if subject not in covered]


def select(only="", sample=None, seed=0):
    """Returns the ids that contain a match of `only`, or a seeded sample of them."""
    ids = [case_id for case_id in all_cases() if re.search(only, case_id)]
    if sample is not None:
        chosen = set(random.Random(seed).sample(ids, min(sample, len(ids))))
        ids = [case_id for case_id in ids if case_id in chosen]
    return ids
