"""Turns outcomes into text."""

import collections

from integration_tests.sweep.catalog import excepted_subjects, subject_of
from integration_tests.sweep.subjects import family_of

COLUMNS = ("subjects", "cases", "passed", "failed", "value only", "eager", "exceptions")


def format_counts(outcomes):
    """A Markdown table. "Value only" and "eager" count what one device allows no more of."""
    rows = collections.defaultdict(collections.Counter)
    for subject in set(map(subject_of, outcomes)):
        rows[family_of(subject)]["subjects"] += 1
    for subject in excepted_subjects():
        rows[family_of(subject)]["exceptions"] += 1
    for case_id, outcome in outcomes.items():
        row = rows[family_of(subject_of(case_id))]
        row["cases"] += 1
        row["failed" if outcome["failures"] else "passed"] += 1
        row["value only"] += outcome.get("gradients") is False
        row["eager"] += outcome.get("compiled") is False
    total = sum(rows.values(), collections.Counter())
    lines = [("family", *COLUMNS), ("---",) * (len(COLUMNS) + 1)]
    for family, row in [*sorted(rows.items()), ("total", total)]:
        lines.append((family, *(row[column] for column in COLUMNS)))
    return "\n".join("| " + " | ".join(f"{cell:<10}" for cell in line) + " |" for line in lines)


def format_failures(outcomes):
    """Returns one line for each mode in which a case failed."""
    return [
        f"FAILED {case_id} [{stage}] {reason}"
        for case_id, outcome in outcomes.items()
        for stage, reason in outcome["failures"].items()
    ]
