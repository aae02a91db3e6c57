"""The outcomes of a sweep as Markdown."""

import re

_HEADER = ["Backbone", "Bytes on one device", "Matrix bytes sharded", "Step matches", "Notes"]
_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")  # Keras puts these in its error messages.
_NOTE_LENGTH = 300


def format_table(outcomes) -> str:
    """One row for each backbone. What was not measured is shown as a dash."""
    rows = [_HEADER, ["---"] * len(_HEADER)]
    for name, outcome in sorted(outcomes.items()):
        figures = ["-", "-", "-"]
        if "step_matches" in outcome:
            figures = [
                f"{outcome['device_share']:.1%}",
                f"{outcome['sharded_matrix_share']:.1%}",
                "yes" if outcome["step_matches"] else "no",
            ]
        rows.append([name, *figures, format_note(outcome).replace("|", r"\|")])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_note(outcome) -> str:
    """Why a backbone failed or was left out, on one line. Empty if it passed."""
    if not outcome["failures"]:
        return f"Not built: {outcome['not_built']}." if "not_built" in outcome else ""
    text = _TERMINAL_STYLE.sub("", " ".join(outcome["failures"].values()))
    return "FAILED: " + " ".join(text.split())[:_NOTE_LENGTH]


def format_counts(outcomes) -> str:
    failed = sum(bool(outcome["failures"]) for outcome in outcomes.values())
    not_built = sum("not_built" in outcome for outcome in outcomes.values())
    return f"{len(outcomes) - failed - not_built} passed, {failed} failed, {not_built} not built."
