"""The first step of deep models on JAX, which is nearly all tracing and compiling."""

import time

from benchmarks import measure

STOCK = "stock DataParallel"
SIDES = {STOCK: {}, "FSDP": {}, 'FSDP, `remat="full"`': {"remat": "full"}}
FEW, MANY = 4, 24


def _dense(depth):
    import keras
    import numpy as np

    layers = [keras.layers.Dense(32, "tanh") for _ in range(depth)]
    model = keras.Sequential([keras.Input((32,)), *layers])
    model.compile("adam", "mse")
    return model, *np.ones((2, 32, 32), "float32")


def first_step(side, name, depth):
    import keras

    import keras_dist as kd

    kd.use_virtual_devices(4)
    from benchmarks import models

    if side == STOCK:
        distribution = keras.distribution.DataParallel()
    else:
        mesh = kd.DeviceMesh((4,), ("batch",))
        distribution = kd.FullyShardedDataParallel(mesh, batch_dim_name="batch", **SIDES[side])
    keras.distribution.set_distribution(distribution)
    model, x, y = _dense(depth) if name == "dense" else models.llama(depth=depth, length=8)
    start = time.process_time()
    model.fit(x, y, batch_size=len(y), verbose=0)
    return {"seconds": time.process_time() - start}


def main():
    rounds = measure.rounds_argument(__doc__)

    def seconds(name, depth):
        figures = measure.compare(first_step, "jax", SIDES, rounds, name=name, depth=depth)
        return [own["seconds"] for own in figures.values()]

    few, many = seconds("llama", FEW), seconds("llama", MANY)
    further = [(b - a) / (MANY - FEW) for a, b in zip(few, many, strict=True)]
    works = {"500 small `Dense` layers": seconds("dense", 500), "Each further Llama layer": further}
    rows = ([work, *(f"{x:.2f} ({x / own[0]:.2f})" for x in own)] for work, own in works.items())
    measure.print_table(["CPU seconds", *SIDES], rows)


if __name__ == "__main__":
    main()
