"""A data-parallel step on TensorFlow beside `MirroredStrategy`'s, on four virtual devices."""

import os

from benchmarks import measure

DEPTHS = (2, 5, 10, 20)


def run(side, name, steps=3, epochs=5, **sizes):
    import tensorflow as tf

    import keras_dist as kd
    from benchmarks import models

    kd.use_virtual_devices(4)
    if side.startswith("ours"):
        if side == "ours, replicated work":
            os.environ["KERAS_DIST_CPU_SHORTCUTS"] = "0"
        scope = kd.DataParallel().scope()
    else:
        scope = tf.distribute.MirroredStrategy(kd.list_devices()).scope()
    with scope:
        model, x, y = getattr(models, name)(**sizes)
    return measure.time_fit(model, x, y, steps, epochs)


def main():
    rounds = measure.rounds_argument(__doc__)
    rows = []
    for name in ("mlp", "transformer", "resnet"):
        sides = ("mirrored", "ours", "ours, replicated work")
        figures = list(measure.compare(run, "tensorflow", sides, rounds, name=name).values())
        steps, firsts = ([side[key] for side in figures] for key in ("step", "first"))
        row = [f"{step * 1e3:.0f} ms ({step / steps[0]:.2f})" for step in steps]
        rows.append([name, *row, *(f"{s:.1f} s ({s / firsts[0]:.2f})" for s in firsts[:2])])
    header = ["Model", "Mirrored", "Ours", "Replicated work", "Mirrored's first", "Our first"]
    measure.print_table(header, rows)

    small = {"name": "transformer", "width": 32, "batch": 8, "length": 8, "steps": 1, "epochs": 1}
    rows = []
    for depth in DEPTHS:
        first = measure.in_process(run, "tensorflow", side="ours", depth=depth, **small)["first"]
        rows.append([depth, f"{first:.1f}", f"{first / depth:.2f}"])
    measure.print_table(["Transformer layers", "First step, s", "Per layer, s"], rows)


if __name__ == "__main__":
    main()
