"""A process that checks the backbones named on its input, for `integration_tests.sweep.driver`."""

import dataclasses
import json
import os
import sys
import traceback

SHARDED = "sharded"
REMATERIALIZED = "rematerialized"
REFERENCE = "reference"


def main(mode):
    # Keep the real output for answers, and send whatever the libraries print to the log.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(**message):
        print(json.dumps(message), file=answers, flush=True)

    if mode != REFERENCE:
        import keras_dist

        keras_dist.use_virtual_devices(4)

    # This imports KerasHub, which must not start the backend before the devices exist.
    from integration_tests.backbones import checks

    def outcome_of(name):
        if mode == REFERENCE:
            checks.check_reference(name)
            return {"failures": {}}
        result = checks.check(name, remat=mode == REMATERIALIZED)
        failures = {mode: " ".join(result.problems)} if result.problems else {}
        return {**dataclasses.asdict(result), "failures": failures}

    send(ready=True)
    for line in sys.stdin:
        send(stage=mode)
        try:
            outcome = outcome_of(line.strip())
        except Exception as error:  # noqa: BLE001 - Any error is the outcome of this backbone.
            outcome = {
                "failures": {mode: f"{type(error).__name__}: {error}"},
                "tracebacks": {mode: traceback.format_exc()},
            }
        send(outcome=outcome)


if __name__ == "__main__":
    main(sys.argv[1])
