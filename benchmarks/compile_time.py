"""The first step of 500 small layers on JAX, which is nearly all tracing and compiling."""

import time

from benchmarks import measure

SIDES = ("stock DataParallel", "DataParallel", "FullyShardedDataParallel")


def first_step(side):
    import keras
    import numpy as np

    import keras_dist as kd

    kd.use_virtual_devices(4)
    if side.startswith("stock"):
        distribution = keras.distribution.DataParallel()
    else:
        distribution = getattr(kd, side)(kd.DeviceMesh((4,), ("batch",)), batch_dim_name="batch")
    keras.distribution.set_distribution(distribution)
    layers = [keras.layers.Dense(32, "tanh") for _ in range(500)]
    model = keras.Sequential([keras.Input((32,)), *layers])
    model.compile("adam", "mse")
    x, start = np.ones((32, 32), "float32"), time.perf_counter()
    model.fit(x, x, verbose=0)
    return {"seconds": time.perf_counter() - start}


def main():
    figures = measure.compare(first_step, "jax", SIDES, measure.rounds_argument(__doc__))
    times = [own["seconds"] for own in figures.values()]
    measure.print_table(SIDES, [[f"{each:.1f} s ({each / times[0]:.2f})" for each in times]])


if __name__ == "__main__":
    main()
