"""`fit` on JAX beside stock Keras with the same layout, on a 2x2 mesh of virtual devices."""

from benchmarks import measure

RULES = {".*dense.*/kernel": (None, "model"), ".*dense.*/bias": ("model",)}
HEADS = {".*(query|key|value)/kernel": (None, "model", None)}


def run(side, name):
    import jax
    import keras

    import keras_dist as kd
    from benchmarks import models

    jax.config.update("jax_num_cpu_devices", 4)
    api = kd if side == "ours" else keras.distribution
    layout_map = api.LayoutMap(api.DeviceMesh((2, 2), ("batch", "model")))
    layout_map.update(RULES | (HEADS if name == "transformer" else {}))
    distribution = api.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
    keras.distribution.set_distribution(distribution)
    model, x, y = getattr(models, name)()

    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, fun_name="", **_: compiles.append((event, fun_name))
    )
    times = measure.time_fit(model, x, y, steps=10, epochs=7)
    count = sum("backend_compile" in event and "train_step" in name for event, name in compiles)
    return {**times, "compiles": count}


def main():
    rounds = measure.rounds_argument(__doc__)
    rows = []
    for name in ("mlp", "transformer"):
        stock, ours = measure.compare(run, "jax", ("stock", "ours"), rounds, name=name).values()
        times = (f"{side['step'] * 1e3:.1f}" for side in (stock, ours))
        rows.append([name, *times, f"{ours['step'] / stock['step']:.2f}", ours["compiles"]])
    measure.print_table(["Model", "Stock, ms", "Ours, ms", "Ratio", "Our compiles"], rows)


if __name__ == "__main__":
    main()
