"""CI runs every test function: on JAX if it applies there, and otherwise on TensorFlow."""

from collections import defaultdict

import keras
import pytest

from integration_tests.variants import COLLECTED, applies_to, case_id, is_marked

BACKENDS = ("jax", "tensorflow")


def faults_of(items, backend):
    functions = defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    for name, cases in functions.items():
        own = [case for case in cases if applies_to(case, backend)]
        homes = cases[0].path.parent.name, cases[0].path.name.split("_")[0]
        is_for_jax = any(applies_to(case, "jax") for case in cases)
        is_for_jax &= "tensorflow" not in (*homes, *cases[0].path.parts[-4:])
        is_due = backend == "jax" or not is_for_jax
        if own and is_due and all(is_marked(case, "slow", backend) for case in own):
            yield f"{name} has only slow cases."
        if not any(applies_to(case, other) for case in cases for other in BACKENDS):
            yield f"{name} is for no backend."
        if not own and backend in homes:
            yield f"{name} is in a file that only {backend} collects."
        for mark in cases[0].iter_markers():
            if mark.name in ("skip", "skipif", "xfail"):
                yield f"{name} is marked {mark.name}."
            if mark.name in ("slow", "versions") and mark.kwargs.get("on") == backend:
                named = {*mark.kwargs.get("only", ()), *mark.kwargs.get("but", ())}
                for unknown in sorted(named - set(map(case_id, cases))):
                    yield f"{name} has no case {unknown}."


def test_every_function_has_a_case_in_ci(request):
    assert list(faults_of(request.config.stash[COLLECTED], keras.backend.backend())) == []


@pytest.mark.parametrize(
    ("marks", "fault"),
    [
        ("@mark.slow(but=['1'])", None),
        ("@mark.slow(on='tensorflow')", None),
        ("@mark.slow", "has only slow cases"),
        ("@mark.slow(only=['1'])\n@mark.slow(only=['2'], on='jax')", "has only slow cases"),
        ("@mark.slow(only=['3'], on='jax')", "has no case 3"),
        ("@mark.backend('tensorflow')", "only jax collects"),
        ("@mark.backend('torch')", "is for no backend"),
        ("@mark.skip", "is marked skip"),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_function_that_would_not_run_is_found(marks, fault, pytester):
    source = f"from pytest import mark\n{marks}\n@mark.parametrize('n', [1, 2])\ndef test_it(n): 0"
    items, _ = pytester.inline_genitems(pytester.makepyfile(jax_test=source))
    found = list(faults_of(items, "jax"))
    assert fault in " ".join(found) if fault else not found


@pytest.mark.parametrize(
    ("file", "mark", "faults"),
    [("both", "", 0), ("tensorflow", "", 1), ("both", "@mark.backend('tensorflow')", 1)],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_tensorflow_leaves_to_the_sweep_only_what_jax_runs(file, mark, faults, pytester):
    source = f"from pytest import mark\n{mark}\n@mark.slow(on='tensorflow')\ndef test_it(): 0"
    items, _ = pytester.inline_genitems(pytester.makepyfile(**{f"{file}_test": source}))
    assert len(list(faults_of(items, "tensorflow"))) == faults
