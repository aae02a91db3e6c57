"""Breaks a copy of the product in one way at a time, and expects CI's tests to notice.

python -m integration_tests.mutants [REGEX]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_TESTS_FAILED = 1


class Mutant(NamedTuple):
    fault: str
    file: str
    old: str
    new: str
    test: str
    """Of those that `make test` runs, the one that should notice."""
    backend: str = "jax"


MUTANTS = [
    Mutant(
        "gradients are scaled",
        "training/gradients.py",
        "else constrain(gradient, policy.abstract_mesh, spec)",
        "else constrain(gradient * 4, policy.abstract_mesh, spec)",
        "training_test.py::test_distributions[fsdp]",
    ),
    Mutant(
        "a reduction leaves one device out",
        "backends/tensorflow/spmd/transport.py",
        'on.op("AddN", terms)',
        'on.op("AddN", terms[1:])',
        "tensorflow_collectives_test.py::test_training_keeps_one_devices_numbers[copies]",
        "tensorflow",
    ),
    Mutant(
        "FSDP replicates weights",
        "distributions/fully_sharded.py",
        "if len(shape) < 2:",
        "if len(shape) < 3:",
        "training_test.py::test_distributions[fsdp]",
    ),
    Mutant(
        "slots are replicated",
        "distributions/base.py",
        "spec = fit_padded(self.abstract_mesh, shape, follow(leader.decision.spec, dims))",
        "spec = replicated(len(shape))",
        "optimizers_test.py::test_every_optimizer[Adam]",
    ),
    Mutant(
        "slots are not restored",
        "checkpoint/orbax.py",
        "if old[0] in _WEIGHTS or (was_read and",
        "if old[0] in _WEIGHTS or (old[0] != _SLOTS and was_read and",
        "checkpoints_test.py::test_orbax_restores_repeated_paths_and_other_automatic_names",
    ),
    Mutant(
        "the last batch is dropped",
        "backends/tensorflow/trainer.py",
        "for batch in inputs.batches][-1]",
        "for batch in inputs.batches[:-1] or inputs.batches][-1]",
        "training_test.py::test_compile_options[options0]",
        "tensorflow",
    ),
    Mutant(
        "a backup forgets the seeds",
        "checkpoint/backups.py",
        "_assign(self._seeds(), state.seeds)",
        "pass",
        "checkpoints_test.py::test_restart_continues_an_uninterrupted_run[arrays-4-5]",
    ),
    Mutant(
        "a backup merges the adapters",
        "checkpoint/lora.py",
        "by_key[key].assign(group[key])",
        "pass",
        "lora_test.py",
    ),
    Mutant(
        "Ctrl-C is not put off",
        "runtime/signals.py",
        "if self.is_holding:",
        "if False:",
        "interruptions_test.py",
    ),
    Mutant(
        "a maximum drops NaN",
        "backends/jax/patches.py",
        "extremes.with_rules_for_cpus,",
        "lambda rules: rules,",
        "plain_python_test.py::test_nan_in_any_shard_gives_one_devices_result",
    ),
    Mutant(
        "attention ignores the soft cap",
        "ops/attention/op.py",
        "if options.soft_cap is not None:",
        "if False:",
        "attention_test.py::test_op_equals_the_formula",
    ),
]


def run_tests(folder, backend, tests):
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider"]
    command += [f"integration_tests/{test}" for test in tests]
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": str(folder)}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    return subprocess.run(command, check=False, **options)


def is_caught(mutant):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        file = Path(folder, "keras_dist", mutant.file)
        file.write_text(file.read_text().replace(mutant.old, mutant.new))
        done = run_tests(folder, mutant.backend, [mutant.test])
    failed = re.search(r"^FAILED (.*)", done.stdout, re.M)
    caught = done.returncode == _TESTS_FAILED and failed is not None
    print(f"{mutant.fault}: {f'caught by {failed[1]}' if caught else 'NOT CAUGHT'}", flush=True)
    return caught


def passes_unbroken(mutants, backend):
    tests = sorted({mutant.test for mutant in mutants if mutant.backend == backend})
    if tests and (done := run_tests(ROOT, backend, tests)).returncode:
        print(f"On {backend} the tests fail with no mutant:\n{done.stdout[-4000:]}")
        return False
    return True


def main(only=""):
    chosen = [mutant for mutant in MUTANTS if re.search(only, mutant.fault)]
    with ThreadPoolExecutor(2) as pool:
        sound = list(pool.map(passes_unbroken, [chosen] * 2, ("jax", "tensorflow")))
        return 0 if chosen and all(sound) and all(list(pool.map(is_caught, chosen))) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
