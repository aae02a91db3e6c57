"""A process that reads case ids from its input and answers in lines of JSON.

Its arguments are the modes to run. With none, it runs on one device only.
"""

import json
import os
import sys

from integration_tests.sweep.placement import DEVICE_COUNT


def main(modes):
    # Keep the real output for answers, and send whatever the libraries print to the log.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(**message):
        print(json.dumps(message), file=answers, flush=True)

    if modes:
        import keras_dist

        keras_dist.use_virtual_devices(DEVICE_COUNT)

    # These import Keras, which must not start its backend before the devices exist.
    from integration_tests.sweep.catalog import all_cases
    from integration_tests.sweep.comparison import check_case

    cases = all_cases()
    send(ready=True)
    for line in sys.stdin:
        send(outcome=check_case(cases[line.strip()], modes, lambda stage: send(stage=stage)))


if __name__ == "__main__":
    main(sys.argv[1:])
