"""Compares Keras on a 2x2 mesh with one device, on the backend that KERAS_BACKEND names."""

import argparse
import json
import pathlib
import sys

from integration_tests.sweep import driver, exceptions
from integration_tests.sweep.placement import MODES


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m integration_tests.sweep", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the cases whose id contains a match")
    add("--sample", type=int, metavar="N", help="run N cases, chosen at random")
    add("--seed", type=int, default=0, metavar="S", help="the seed of --sample")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes at a time")
    add("--timeout", type=int, default=driver.DEFAULT_TIMEOUT_SECONDS, help="seconds per mode")
    add("--reference-only", action="store_true", help="run on one device only")
    add("--json", type=pathlib.Path, metavar="FILE", help="write outcomes and tracebacks here")
    add("--list-exceptions", action="store_true", help="print the exceptions as Markdown")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_args()
    if options.list_exceptions:
        print(exceptions.as_markdown())
        return 0
    if options.jobs < 1 or (options.sample is not None and options.sample < 1):
        parser.error("--jobs and --sample must be at least 1.")

    # These import Keras, which takes seconds that --help should not.
    from integration_tests.sweep import catalog, report

    case_ids = catalog.select(options.only, options.sample, options.seed)
    if not case_ids:
        parser.error(f"No case id matches {options.only!r}. Ids look like 'ops.numpy.sum(4x6x8)'.")

    def show_progress(case_id, outcome):
        lines = report.format_failures({case_id: outcome})
        text = "".join(f"\n{line}" for line in lines) + "\n" if lines else "."
        print(text, end="", file=sys.stderr, flush=True)

    modes = () if options.reference_only else tuple(MODES)
    outcomes = driver.run_cases(
        case_ids, modes, jobs=options.jobs, timeout=options.timeout, on_outcome=show_progress
    )
    if options.json:
        options.json.write_text(json.dumps(outcomes, indent=1))
    problems = report.format_failures(outcomes)
    problems += [f"UNCOVERED {subject}" for subject in catalog.uncovered_subjects()]
    print("", report.format_counts(outcomes), *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
