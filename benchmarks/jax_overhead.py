"""`fit` on JAX beside stock Keras with the same layout, on a 2x2 mesh of virtual devices.

The two take turns in one process, because two processes differ by more than is to be measured.
"""

import statistics
import time

from benchmarks import measure

RULES = {".*dense.*/kernel": (None, "model"), ".*dense.*/bias": ("model",)}
HEADS = {".*(query|key|value)/kernel": (None, "model", None)}
STEPS = {"mlp": 8, "transformer": 2}


def run(name, turns):
    import jax
    import keras
    import numpy as np

    import keras_dist as kd
    from benchmarks import models

    jax.config.update("jax_num_cpu_devices", 4)
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, fun_name="", **_: compiles.append((event, fun_name))
    )

    def timer(api):
        layout_map = api.LayoutMap(api.DeviceMesh((2, 2), ("batch", "model")))
        layout_map.update(RULES | (HEADS if name == "transformer" else {}))
        distribution = api.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
        with distribution.scope():
            model, *batch = getattr(models, name)()
        x, y = (np.concatenate([part] * STEPS[name]) for part in batch)
        marks = []
        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
            on_epoch_end=lambda *_: marks.append(time.perf_counter()),
        )

        def seconds_per_step():
            with distribution.scope():
                model.fit(x, y, len(batch[1]), shuffle=False, verbose=0, callbacks=[clock])
            return (marks[-1] - marks[-2]) / STEPS[name]

        seconds_per_step()
        return seconds_per_step

    stock = timer(keras.distribution)
    compiles.clear()
    ours = timer(kd)
    # Each side goes first in every other turn.
    pairs = [(stock(), ours()) if turn % 2 else (ours(), stock())[::-1] for turn in range(turns)]
    times = (f"{1e3 * statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
    count = sum("backend_compile" in event and "train_step" in name for event, name in compiles)
    return [*times, f"{statistics.median(b / a for a, b in pairs):.2f}", count]


def main():
    turns = 8 * measure.rounds_argument(__doc__)
    rows = [[name, *measure.in_process(run, "jax", name=name, turns=turns)] for name in STEPS]
    measure.print_table(["Model", "Stock, ms", "Ours, ms", "Ratio", "Our compiles"], rows)


if __name__ == "__main__":
    main()
