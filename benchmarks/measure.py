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


def time_fit(model, x, y, steps=3, epochs=5):
    """Seconds until the first step has ended, and per step in the median of the later epochs."""
    import keras
    import numpy as np

    rows = len(y)
    x, y = keras.tree.map_structure(lambda a: np.concatenate([a] * steps), (x, y))
    marks = {"first": [], "epochs": []}

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if not marks["first"]:
                float(logs["loss"])
                marks["first"].append(time.perf_counter())

        def on_epoch_end(self, epoch, logs=None):
            marks["epochs"].append(time.perf_counter())

    start = time.perf_counter()
    model.fit(
        x, y, batch_size=rows, epochs=epochs + 1, shuffle=False, verbose=0, callbacks=[Clock()]
    )
    return {"first": marks["first"][0] - start, "step": np.median(np.diff(marks["epochs"])) / steps}


def print_table(header, rows):
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()
