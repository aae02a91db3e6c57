"""What the fused loss and rematerialization save and cost in a real step, on virtual CPUs."""

import resource

from benchmarks import measure

WORDS = 65536
SIDES = {
    "neither": {"fused_loss": False, "remat": None},
    "fused loss": {"remat": None},
    'fused loss, `remat="full"`': {"remat": "full"},
}
# Layers, width, heads, feed-forward width; rows and tokens.
SHAPES = {"many words": ((2, 128, 4, 512), (8, 256)), "deep": ((8, 128, 4, 1024), (8, 512))}


def run(side, shape):
    import keras
    import numpy as np

    import keras_dist as kd

    kd.use_virtual_devices(4)
    mesh = kd.DeviceMesh((4,), ("fsdp",))
    keras.distribution.set_distribution(
        kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", **SIDES[side])
    )
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    (depth, width, heads, feed_forward), batch = SHAPES[shape]
    words = WORDS if shape == "many words" else 8192
    model = LlamaCausalLM(LlamaBackbone(words, depth, heads, width, feed_forward, heads))
    tokens, labels = np.random.default_rng(0).integers(0, words, (2, *batch), "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    times = measure.time_fit(model, x, labels, steps=1, epochs=4)
    return {**times, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def rows_for(backend, shape, rounds):
    sides = list(SIDES)[: 2 if shape == "many words" else 3]
    figures = measure.compare(run, backend, sides, rounds, shape=shape)
    for side, own in figures.items():
        cells = (f"{own[k]:.2f} ({own[k] / figures['neither'][k]:.2f})" for k in ("step", "peak"))
        yield [backend, shape, side, *cells]


def main():
    rounds = measure.rounds_argument(__doc__)
    rows = (r for b in ("jax", "tensorflow") for s in SHAPES for r in rows_for(b, s, rounds))
    measure.print_table(["Backend", "Model", "Setting", "Step, s", "Process's peak, GiB"], rows)


if __name__ == "__main__":
    main()
