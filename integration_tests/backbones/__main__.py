"""Trains each KerasHub backbone on a 2x2 mesh and on one device, on the KERAS_BACKEND backend."""

import argparse
import json
import pathlib
import re
import sys
import threading

from integration_tests.backbones import report, worker
from integration_tests.sweep import driver

_TIMEOUT_SECONDS = 600


def make_parser():
    parser = argparse.ArgumentParser("python -m integration_tests.backbones", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the backbones whose name contains a match")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes at a time")
    add("--timeout", type=int, default=_TIMEOUT_SECONDS, help="seconds per backbone")
    add("--reference-only", action="store_true", help="only a forward pass, on one device")
    add("--remat", action="store_true", help="rematerialize the sharded model's blocks")
    add("--json", type=pathlib.Path, metavar="FILE", help="write outcomes here as they arrive")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    try:
        selection = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only {options.only!r} is not a regular expression: {error}.")

    # This imports KerasHub, which takes seconds that --help should not.
    from integration_tests.backbones import catalog

    names = list(filter(selection.search, catalog.list_backbones()))
    if not names:
        parser.error(f"No backbone matches {options.only!r}. Names look like 'LlamaBackbone'.")

    outcomes = {}
    lock = threading.Lock()

    def record(name, outcome):
        with lock:
            outcomes[name] = outcome
            progress = f"[{len(outcomes)}/{len(names)}] {name} {report.format_note(outcome)}"
            print(progress, file=sys.stderr, flush=True)
            if options.json:
                options.json.write_text(json.dumps(outcomes, indent=1, sort_keys=True))

    for name in names:
        if name in catalog.CANNOT_BE_BUILT:
            record(name, {"failures": {}, "not_built": catalog.CANNOT_BE_BUILT[name]})
        elif not catalog.is_covered(name):
            record(name, {"failures": {"catalog": "Uncovered. Add it to a file in tables/."}})
    mode = worker.REMATERIALIZED if options.remat else worker.SHARDED
    driver.run_cases(
        [name for name in names if name not in outcomes],
        [worker.REFERENCE if options.reference_only else mode],
        command=[sys.executable, "-m", worker.__name__],
        jobs=options.jobs,
        timeout=options.timeout,
        on_outcome=record,
    )
    print(report.format_table(outcomes), report.format_counts(outcomes), sep="\n\n")
    return 1 if any(outcome["failures"] for outcome in outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
