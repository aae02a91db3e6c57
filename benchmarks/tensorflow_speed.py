"""A data-parallel step on TensorFlow beside `MirroredStrategy`'s, on four virtual devices."""

from benchmarks import measure

DEPTHS = (2, 5, 10, 20)


def run(side, name, steps=5, epochs=5, **sizes):
    import tensorflow as tf

    import keras_dist as kd
    from benchmarks import models

    kd.use_virtual_devices(4)
    if side == "one device":
        scope = tf.device("cpu:0")
    elif side == "ours":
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
        sides = ("one device", "mirrored", "ours")
        one, theirs, ours = measure.compare(run, "tensorflow", sides, rounds, name=name).values()
        row = [name, *(f"{side['step'] * 1e3:.0f}" for side in (one, theirs, ours))]
        row += [f"{ours['step'] / theirs['step']:.2f}", f"{theirs['first']:.1f}"]
        rows.append([*row, f"{ours['first']:.1f}", f"{ours['first'] / theirs['first']:.2f}"])
    header = ["Model", "One device, ms", "Mirrored, ms", "Ours, ms", "Ratio"]
    measure.print_table([*header, "Mirrored's first, s", "Our first, s", "Ratio"], rows)

    small = {"name": "transformer", "width": 32, "batch": 8, "length": 8, "steps": 1, "epochs": 1}
    rows = []
    for depth in DEPTHS:
        first = measure.in_process(run, "tensorflow", side="ours", depth=depth, **small)["first"]
        rows.append([depth, f"{first:.1f}", f"{first / depth:.2f}"])
    measure.print_table(["Transformer layers", "First step, s", "Per layer, s"], rows)


if __name__ == "__main__":
    main()
