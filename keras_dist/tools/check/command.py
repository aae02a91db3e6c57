"""The command line of `keras-dist check`. It imports Keras only once a backend is chosen."""

import argparse
import importlib.util
import json
import os
import sys

from keras_dist.core import job
from keras_dist.tools.printing import printing_to_stderr

SUMMARY = (
    "Test kernels and collectives on this machine's devices, and time a step beside stock Keras. "
    "Exits with 0 on a pass, 1 on a failure, 2 if it cannot start."
)
_BACKENDS = ("jax", "tensorflow")
_CHOSE_CPUS = (job.COUNT, job.VIRTUAL_DEVICES, "JAX_NUM_CPU_DEVICES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = "by default KERAS_BACKEND, or else one that is installed"
    add("--backend", choices=_BACKENDS, help=default)
    add("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> int:
    installed = list(filter(importlib.util.find_spec, _BACKENDS))
    name = arguments.backend or os.environ.get("KERAS_BACKEND") or [*installed, *_BACKENDS][0]
    if name not in installed:
        install = f'pip install ".[{name}]" in a clone'
        remedy = install if name in _BACKENDS else "Unset KERAS_BACKEND"
        arguments.parser.error(
            f"the backend {name!r} is not one of those here, {installed}. {remedy}."
        )
    os.environ["KERAS_BACKEND"] = name
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    flags = os.environ.get("XLA_FLAGS", "")
    has_chosen = any(map(os.environ.get, _CHOSE_CPUS)) or "device_count" in flags
    try:
        with printing_to_stderr():
            from keras_dist.tools.check.run import check  # noqa: PLC0415

            findings = check(splits_cpu=not has_chosen)
    except (ImportError, RuntimeError, ValueError) as error:
        print(f"{arguments.parser.prog}: error: it cannot start: {error}", file=sys.stderr)
        return 2
    if findings.is_first_process:
        print(json.dumps(findings.to_dict(), indent=2) if arguments.json else findings)
    return 0 if findings.passed else 1
