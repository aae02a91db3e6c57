"""Whether the memory of two processes stays flat while they train."""

import argparse
import itertools
import subprocess
import sys
import time

from benchmarks import measure

WARM_UP_SECONDS = 60


def train(seconds):
    import keras
    import numpy as np
    import psutil

    import keras_dist as kd

    kd.initialize()
    mesh = kd.DeviceMesh((-1,), ("fsdp",))
    keras.distribution.set_distribution(kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp"))
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), keras.layers.Dense(64)])
    model.compile("adam", "mse")
    x, start, sizes = np.random.rand(32, 64).astype("float32"), time.monotonic(), []

    class Watch(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            elapsed = time.monotonic() - start - WARM_UP_SECONDS
            if elapsed > 0:
                sizes.append(psutil.Process().memory_info().rss / 2**20)
            self.model.stop_training = elapsed > seconds

    options = {"epochs": 10**6, "steps_per_epoch": 500, "verbose": 0, "shuffle": False}
    model.fit(((x, x) for _ in itertools.count()), callbacks=[Watch()], **options)
    print(f"result {int(model.optimizer.iterations.numpy())} {sizes[-1] - sizes[0]:.1f}")


def run(backend, seconds):
    launch = [sys.executable, "-m", "keras_dist", "launch", "-n", "2", "--virtual-devices", "2"]
    command = ["env", f"KERAS_BACKEND={backend}", "PYTHONPATH=.", *launch, __file__]
    printed = subprocess.check_output([*command, "--train", f"--seconds={seconds}"], text=True)
    first, second = (line.split() for line in sorted(printed.splitlines()) if "result" in line)
    return [backend, first[2], first[3], second[3]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="after the warm-up")
    parser.add_argument("--only", nargs="+", default=["jax", "tensorflow"])
    parser.add_argument("--train", action="store_true", help="be one of the processes")
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.seconds)
    rows = (run(backend, arguments.seconds) for backend in arguments.only)
    return measure.print_table(["Backend", "Steps", "First grew by, MiB", "Second, MiB"], rows)


if __name__ == "__main__":
    main()
