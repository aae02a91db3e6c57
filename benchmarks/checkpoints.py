"""Saving and loading a sharded model on JAX beside stock Keras: time, and extra host memory."""

import os
import tempfile
import threading
import time

from benchmarks import measure

WIDTH = 2048
DEPTHS = (2, 20)


def measured(action, mapped_files=True):
    """Seconds, and the MiB by which the process grew at most."""
    import psutil

    def size():
        info = process.memory_info()
        return info.rss - info.shared * (not mapped_files)

    process, done = psutil.Process(), threading.Event()
    sizes = [size()]

    def watch():
        while not done.wait(0.002):
            sizes.append(size())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    action()
    done.set()
    return time.perf_counter() - start, (max(sizes) - sizes[0]) / 2**20


def run(side, depth, name):
    import jax
    import keras

    import keras_dist as kd

    jax.config.update("jax_num_cpu_devices", 4)
    api = kd if side == "ours" else keras.distribution
    layout_map = api.LayoutMap(api.DeviceMesh((1, 4), ("batch", "model")))
    layout_map[".*kernel"] = (None, "model")
    keras.distribution.set_distribution(
        api.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
    )
    dense = [keras.layers.Dense(WIDTH, kernel_initializer="ones") for _ in range(depth)]
    model = keras.Sequential([keras.Input((WIDTH,)), *dense])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    jax.block_until_ready([variable.value for variable in model.optimizer.variables])
    keras.saving.serialize_keras_object(model)  # Its first call imports TensorFlow.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{name}"
        save = model.save if name.endswith(".keras") else model.save_weights
        figures = *measured(lambda: save(path)), *measured(lambda: model.load_weights(path))
    return dict(zip(("save", "save memory", "load", "load memory"), figures, strict=True))


def main():
    # So that freed arrays leave the process, and its size follows what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    rounds, rows = measure.rounds_argument(__doc__), []
    for depth in DEPTHS:
        for name in ("m.weights.h5", "m.keras"):
            sides = measure.compare(run, "jax", ("stock", "ours"), rounds, depth=depth, name=name)
            cells = (
                f"{side[action]:.2f} s, {side[f'{action} memory']:.0f} MiB"
                for action in ("save", "load")
                for side in sides.values()
            )
            rows.append([f"{3 * depth * WIDTH**2 * 4 // 2**20} MiB", name[1:], *cells])
    measure.print_table(["State", "File", "Stock saves", "We save", "Stock loads", "We load"], rows)


if __name__ == "__main__":
    main()
