"""Timing `fit`, with each side of a comparison in a process of its own."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

_WORKER = """
import importlib, json, sys
module, function, options = sys.argv[1:]
print(json.dumps(getattr(importlib.import_module(module), function)(**json.loads(options))))
"""


def rounds_argument(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3, help="processes per side")
    return parser.parse_args().rounds


def in_process(function, backend, settings=None, /, **options):
    """Calls a benchmark's function in a fresh process, with `settings` in its environment."""
    module = sys.modules[function.__module__].__spec__.name
    command = [sys.executable, "-c", _WORKER, module, function.__name__, json.dumps(options)]
    environment = {**os.environ, "KERAS_BACKEND": backend, **(settings or {})}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{function.__name__}({options}) failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(function, backend, sides, rounds, **options):
    """Each side's median figures. Sides take turns, so that a change in load reaches them all."""
    runs = {side: [] for side in sides}
    for _ in range(rounds):
        for side in sides:
            runs[side].append(in_process(function, backend, side=side, **options))
    return {
        side: {name: statistics.median(run[name] for run in own) for name in own[0]}
        for side, own in runs.items()
    }


def time_fit(model, x, y, steps=12):
    """Times the steps of one epoch, since `tf.distribute` takes long to start another."""
    import keras
    import numpy as np

    def mark(batch, logs):
        float(logs["loss"])  # Waits for the step.
        marks.append(time.perf_counter())

    data = keras.tree.map_structure(lambda a: np.concatenate([a] * steps), (x, y))
    clock, marks = keras.callbacks.LambdaCallback(on_train_batch_end=mark), [time.perf_counter()]
    model.fit(*data, batch_size=len(y), shuffle=False, verbose=0, callbacks=[clock])
    return step_times(marks)


def step_times(marks):
    """Seconds until the first step has ended, and the median of the later steps'."""
    first, *later = (end - start for start, end in itertools.pairwise(marks))
    return {"first": first, "step": statistics.median(later)}


def print_table(header, rows):
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()
