"""Real processes on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import keras_dist as kd
from integration_tests.hosts import scenarios, training
from integration_tests.parity import (
    ON_JAX,
    ROOT,
    assert_close,
    assert_fits_alike,
    fsdp_2d,
    mlp,
    twins,
)

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "KERAS_DIST_TIMEOUT": "30"}
IN_EACH = ("sources", "shuffling", "own_parts", "files", "lone_calls")
SCENARIOS = [
    f"{name}:{distribution}" for name in IN_EACH for distribution in scenarios.DISTRIBUTIONS
]
SCENARIOS += [
    "fit_options",
    "only_own_rows_are_read",
    "loops_and_regions",
    "lean_step:fully_sharded",
    "post_training",
    "microbatches",
    "generation",
    "small_gpus",
    *["pipeline"] * ON_JAX,
    "one_sequence",
    "experts_across",
    "padded_table",
    "presets_and_exports",
    "nested_loops",
    "kernel_wrong_in_one_process" if ON_JAX else "failed_step",
    "orbax",
    "backup_of_own_parts",
    "one_process_stops",
    "caught_exit",
    "pickles",
    "idle_watcher",
    "failed_save",
    "disagreements",
]


def start_launcher(*arguments, **environment):
    command = [sys.executable, "-m", "keras_dist", "launch", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=ENVIRONMENT | environment, cwd=ROOT, **pipes)


def launch(*arguments, **environment):
    launcher = start_launcher(*arguments, **environment)
    try:
        return launcher.communicate(timeout=900)[0], launcher.returncode
    finally:
        launcher.terminate()


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def printed(shared_folder, request):
    """One launch runs all the scenarios that were selected."""
    tests = [item for item in request.session.items if "test_scenario_passes" in item.name]
    names = [item.callspec.params["name"] for item in tests]
    names = dict.fromkeys([*names, "files:model_parallel", "fit_options", "orbax"])
    options = ("-n", 2, "--virtual-devices", 2)
    text, status = launch(*options, scenarios.__file__, *names, SHARED_FOLDER=str(shared_folder))
    assert status == 0, text[-6000:]
    return text


@pytest.mark.slow(
    but=[
        "sources:model_parallel",
        "shuffling:model_parallel",
        "own_parts:fully_sharded",
        "files:model_parallel",
        "lone_calls:model_parallel",
        "fit_options",
        "only_own_rows_are_read",
        "kernel_wrong_in_one_process",
        "pipeline",
        "orbax",
        "one_process_stops",
        "caught_exit",
        "pickles",
        "idle_watcher",
        "failed_save",
        "disagreements",
    ],
    on="jax",
)
@pytest.mark.slow(
    but=[
        "sources:model_parallel",
        "files:model_parallel",
        "fit_options",
        "loops_and_regions",
        "nested_loops",
        "failed_step",
        "orbax",
        "pickles",
        "idle_watcher",
        "failed_save",
    ],
    on="tensorflow",
)
@pytest.mark.versions(
    only=["files:model_parallel", "files:fully_sharded", "files:automatic", "orbax", "idle_watcher"]
)
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_passes_in_both_processes(name, printed):
    assert printed.count(f"passed {name} in") == 2, printed[-6000:]


def test_processes_share_a_seed_and_their_logs_and_print_once(printed):
    for pattern in (r"first draw (\d+)", r"rates (.*)"):
        first, second = re.findall(pattern, printed)
        assert first == second
    assert re.findall(r"\[(\d)\] 1/1 .* loss", printed) == ["0"] * (
        printed.count("passed files") // 2 or 1
    )


def test_one_process_restores_the_orbax_checkpoint_of_two(printed, shared_folder):
    reference, model = twins(mlp, fsdp_2d())
    reference.fit(scenarios.X[:8], scenarios.Y[:8], shuffle=False, verbose=0)
    model.load_weights(str(shared_folder / "orbax"))
    assert_fits_alike(reference, model, scenarios.X[:8], scenarios.Y[:8])


def steps_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) ([\d.]+)", text)}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


KERAS_NAMES = {"KERAS_DISTRIBUTION_NUM_PROCESSES": "2", "KERAS_DISTRIBUTION_PROCESS_ID": "{}"}
SLURM_NAMES = {"SLURM_NTASKS": "2", "SLURM_PROCID": "{}", "SLURM_LOCALID": "{}"}
SLURM_NAMES |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NODELIST": "localhost"}


def without_launcher(variables, folder, *fault):
    """Nothing but the processes themselves can end them. They know at most the first's address."""
    shared = ENVIRONMENT | {"KERAS_DIST_TIMEOUT": "15", "KERAS_DIST_VIRTUAL_DEVICES": "2"}
    if variables is KERAS_NAMES:
        shared |= {"KERAS_DISTRIBUTION_JOB_ADDRESSES": free_address()}
    logs = [folder.with_name(f"{index}.log") for index in range(2)]
    processes = []
    for index, log in enumerate(logs):
        with log.open("w") as output:
            command = [sys.executable, "-u", training.__file__, folder, *map(str, fault)]
            own = shared | {name: value.format(index) for name, value in variables.items()}
            processes.append(subprocess.Popen(command, env=own, stdout=output, stderr=output))
    try:
        processes[fault[1]].wait(300)
        statuses = [process.wait(20) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return steps_in(logs[0].read_text()), statuses


def test_training_survives_kills_and_preemption_on_any_number_of_processes(tmp_path):
    expected, folder = training.train(str(tmp_path / "uninterrupted")), tmp_path / "backup"

    def assert_ran(steps, first, last):
        assert_close(steps, {step: expected[step] for step in range(first, last + 1)})

    steps, statuses = without_launcher(KERAS_NAMES, folder, "step", 1, 4)
    assert_ran(steps, 1, 4)
    assert statuses[1] == -signal.SIGKILL and statuses[0] != 0

    steps, statuses = without_launcher(SLURM_NAMES, folder, "save", 0, 6)
    assert_ran(steps, 4, 6)
    assert statuses[0] == -signal.SIGKILL and statuses[1] != 0

    options = ("-n", 4, "--virtual-devices", 1)
    text, status = launch(*options, training.__file__, folder, "preemption", 2, 5)
    assert status == 128 + signal.SIGTERM, text[-4000:]
    assert_ran(steps_in(text), 4, 5)
    assert text.count("default mesh (1, 4, 1)") == 4  # As with a process for each GPU of a node.
    assert sorted(os.listdir(folder)) == [
        "keras_dist_state.json",
        "latest.weights.h5",
        "training_metadata.json",
    ]
    assert_ran(training.train(str(folder)), 6, 12)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "a script.py").write_text(
        "import os, sys, time\n"
        "print('a bar\\b\\b\\r' + str(sys.argv[1:]), os.getpid())\n"
        "if 'wait' in sys.argv:\n"
        "    fails = 'fail' in sys.argv and os.environ['KERAS_DISTRIBUTION_PROCESS_ID'] == '1'\n"
        "    time.sleep(0.5 if fails else 600)\n"
        "    sys.exit(3)\n"
    )
    return path


def test_launcher_labels_output_and_passes_arguments_on(script):
    arguments = ["-n", "5", "--", "a b", "$HOME", "--help"]
    text, status = launch("-n", 2, script, *arguments)
    lines = sorted(line.rpartition(" ")[0] for line in text.splitlines())
    assert (status, lines) == (0, [f"[0] {arguments}", f"[1] {arguments}"])


@pytest.mark.slow(but=["fail-3"], on="tensorflow")
@pytest.mark.parametrize(("cause", "expected"), [("fail", 3), ("SIGINT", 130), ("SIGTERM", 143)])
def test_launcher_stops_the_rest(cause, expected, script):
    launcher = start_launcher("-n", 2, script, "wait", cause)
    children = [int(launcher.stdout.readline().split()[-1]) for _ in range(2)]
    if cause != "fail":
        launcher.send_signal(signal.Signals[cause])
    assert launcher.wait(30) == expected
    time.sleep(0.1)
    assert not any(map(psutil.pid_exists, children))


def test_initialize_does_nothing_in_a_single_process_and_checks_its_arguments():
    devices = kd.list_devices()
    kd.initialize()
    assert (kd.list_devices(), kd.num_processes(), kd.process_id()) == (devices, 1, 0)
    for arguments, message in [
        (("127.0.0.1",), "host:port"),
        (("127.0.0.1:1,127.0.0.1:2", 3), "2 job addresses for 3"),
        (("127.0.0.1:1", 2, 2), "cannot be 2"),
        ((None, 2), "JOB_ADDRESSES and KERAS_DISTRIBUTION_PROCESS_ID"),
    ]:
        with pytest.raises(ValueError, match=message):
            kd.initialize(*arguments)
