"""TensorFlow's steps beside those of `tf.distribute`, and how they grow. On virtual CPUs."""

import argparse
import json
import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import measure

MODELS = ("mlp", "transformer", "resnet")
OURS = {"collectives": "0", "with the CPU's shortcuts": "1"}
SMALL = {"name": "transformer", "width": 32, "batch": 8, "length": 8, "steps": 2}


def run(side, name, steps=12, devices=4, **sizes):
    import tensorflow as tf

    import keras_dist as kd

    os.environ["KERAS_DIST_CPU_SHORTCUTS"] = OURS.get(side, "1")
    kd.use_virtual_devices(devices)
    if side in OURS:
        kd.initialize()
        scope = kd.DataParallel().scope()
    elif side == "mirrored":
        scope = tf.distribute.MirroredStrategy(kd.list_devices()).scope()
    else:
        scope = tf.device("CPU:0")
    from benchmarks import models

    with scope:
        model, x, y = getattr(models, name)(**sizes)
    return measure.time_fit(model, x, y, steps)


def multi_worker(name, steps=12):
    """Keras 3's `fit` fails under this strategy, so a loop of our own runs Keras's train step."""
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    from benchmarks import models

    with strategy.scope():
        model, x, y = getattr(models, name)()
        model.optimizer.build(model.trainable_variables)
    own = slice(strategy.cluster_resolver.task_id, None, 2)
    step = tf.function(lambda batch: strategy.run(model.train_step, (batch,))["loss"])
    marks = [time.perf_counter()]
    for _ in range(steps):
        float(step((tf.constant(x[own]), tf.constant(y[own]))))
        marks.append(time.perf_counter())
    return measure.step_times(marks)


def growth(side, devices):
    """An MLP under FSDP, with so many devices in each process."""
    import keras
    import numpy as np

    import keras_dist as kd
    from keras_dist.backends.tensorflow.execution import observed

    os.environ["KERAS_DIST_CPU_SHORTCUTS"] = OURS[side]
    kd.use_virtual_devices(devices)
    kd.initialize()
    with kd.FullyShardedDataParallel(kd.DeviceMesh((-1,), ("all",)), batch_dim_name="all").scope():
        dense = [keras.layers.Dense(128, "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((128,)), *dense])
    model.compile("adam", "mse")
    x = np.ones((128, 128), "float32")
    with observed.set(programs := []):
        first = measure.time_fit(model, x, x, steps=2)["first"]
    return {"first": first, "nodes": max(len(each.definition.node_def) for each in programs)}


def in_processes(count, function, **options):
    """The first one's figures. They meet on loopback."""
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"localhost:{probe.getsockname()[1]}" for probe in probes]
    for probe in probes:
        probe.close()

    def one(index):
        task = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        ours = {
            "DTENSOR_JOBS": ",".join(addresses),
            "DTENSOR_NUM_CLIENTS": str(count),
            "DTENSOR_CLIENT_ID": str(index),
            "DTENSOR_JOB_NAME": "worker",
        }
        settings = {"TF_CONFIG": json.dumps(task)} if function is multi_worker else ours
        return measure.in_process(function, "tensorflow", settings, **options)

    with ThreadPoolExecutor(count) as pool:
        return next(iter(list(pool.map(one, range(count)))))


def beside(figures, key, unit=1e3, suffix="ms"):
    return [f"{x[key] * unit:.0f} {suffix} ({x[key] / figures[0][key]:.2f})" for x in figures]


def mirrored(rounds, ours):
    sides = ("mirrored", *ours)
    runs = {name: measure.compare(run, "tensorflow", sides, rounds, name=name) for name in MODELS}
    rows = [[name, *beside(list(own.values()), "step")] for name, own in runs.items()]
    measure.print_table(["Step on 4 devices", *sides], rows)


def two_processes(rounds, _):
    """With one device in each process, there are no shortcuts to take."""

    def row(name):
        turns = [
            [
                in_processes(2, multi_worker, name=name),
                in_processes(2, run, side="collectives", name=name, devices=1),
            ]
            for _ in range(rounds)
        ]
        steps = (statistics.median(x["step"] for x in side) for side in zip(*turns, strict=True))
        return [name, *beside([{"step": step} for step in steps], "step")]

    measure.print_table(["Step in 2 processes", "multi-worker", "collectives"], map(row, MODELS))


def devices(rounds, ours):
    few, many = (measure.compare(growth, "tensorflow", ours, rounds, devices=n) for n in (8, 64))
    rows = [
        [
            side,
            *beside([few[side], many[side]], "nodes", 1, ""),
            *beside([few[side], many[side]], "first"),
        ]
        for side in ours
    ]
    measure.print_table(["FSDP", "Nodes on 8", "On 64", "First step on 8", "On 64"], rows)
    own = [in_processes(count, growth, side="collectives", devices=4) for count in (2, 4)]
    measure.print_table(["A process's nodes, of 2", "Of 4"], [beside(own, "nodes", 1, "")])


def layers(rounds, ours):
    sides = ("one device", *ours)
    few, many = (
        measure.compare(run, "tensorflow", sides, rounds, depth=n, **SMALL) for n in (2, 12)
    )
    each = [{"first": (many[side]["first"] - few[side]["first"]) / 10} for side in sides]
    measure.print_table(["First step", *sides], [["each further layer", *beside(each, "first")]])


def main():
    tables = {each.__name__: each for each in (mirrored, two_processes, devices, layers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--rounds", type=int, default=3, help="processes per side")
    parser.add_argument("--shortcuts", action="store_true", help="also time the CPU's shortcuts")
    arguments = parser.parse_args()
    for name in arguments.only:
        tables[name](arguments.rounds, list(OURS)[: 1 + arguments.shortcuts])


if __name__ == "__main__":
    main()
