"""Trains with backups, dropout and shuffling. One process may be stopped at a given step."""

import os
import signal
import sys

import keras

import keras_dist as kd
from integration_tests.parity import mlp, rows


def train(folder, fault=None):
    """`fault` is called after every step. Returns the losses of the steps that it ran."""
    keras.utils.set_random_seed(3)
    mesh = kd.DeviceMesh((4,), ("all",), kd.list_devices()[:4])
    with kd.FullyShardedDataParallel(mesh, batch_dim_name="all").scope():
        model = mlp("adam", keras.layers.Dropout(0.3))
    losses = {}

    class Record(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            step = int(self.model.optimizer.iterations.numpy())
            losses[step] = logs["loss"]
            print("step", step, logs["loss"])
            if fault:
                fault(step, self.model)

    backup = keras.callbacks.BackupAndRestore(folder, save_freq=3)
    model.fit(*rows(32), batch_size=8, epochs=3, verbose=0, callbacks=[Record(), backup])
    return losses


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder, fault, victim, when):
    def strike(step, model):
        if step != int(when) or kd.process_id() != int(victim):
            return
        if fault == "step":  # The others go into the next step's collectives without this one.
            model.train_function = die
        elif fault == "save":
            model.get_layer("d2").save_own_variables = die
        elif fault == "preemption":
            os.kill(os.getpid(), signal.SIGTERM)

    kd.initialize()
    print("default mesh", kd.HybridMesh.from_parallelism().shape)
    train(folder, strike)


if __name__ == "__main__":
    main(*sys.argv[1:])
