"""What the fused loss and rematerialization save and cost in a real step, on virtual CPUs."""

import resource
import statistics
import time

from benchmarks import measure

WORDS = 65536
SIDES = {
    "neither": {"fused_loss": False, "remat": None},
    "fused loss": {"remat": None},
    'fused loss, `remat="full"`': {"remat": "full"},
}
# Layers, width, heads, feed-forward width; rows and tokens.
SHAPES = {"many words": ((2, 128, 4, 512), (8, 256)), "deep": ((8, 128, 4, 1024), (8, 512))}


TURNS = 7


def _job(side, shape):
    import numpy as np

    import keras_dist as kd

    kd.use_virtual_devices(4)
    mesh = kd.DeviceMesh((4,), ("fsdp",))
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    (depth, width, heads, feed_forward), batch = SHAPES[shape]
    words = WORDS if shape == "many words" else 8192
    with kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", **SIDES[side]).scope():
        model = LlamaCausalLM(LlamaBackbone(words, depth, heads, width, feed_forward, heads))
    tokens, labels = np.random.default_rng(0).integers(0, words, (2, *batch), "int32")
    return model, {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, labels


def peak(side, shape):
    measure.time_fit(*_job(side, shape), steps=5)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def step_times():
    """The sides take turns in one process, so that a change in load reaches both."""

    def seconds(model, x, y):
        start = time.perf_counter()
        model.train_on_batch(x, y)
        return time.perf_counter() - start

    jobs = [_job(side, "many words") for side in ("neither", "fused loss")]
    turns = [[seconds(*job) for job in jobs] for _ in range(1 + TURNS)][1:]
    plain, fused = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(second / first for first, second in turns)
    return [f"{plain:.1f} s", f"{fused:.1f} s ({ratio:.2f})"]


def peaks_for(backend, shape):
    sides = list(SIDES)[: 2 if shape == "many words" else 3]
    peaks = [measure.in_process(peak, backend, side=side, shape=shape) for side in sides]
    return [backend, shape, *(f"{own:.2f} ({own / peaks[0]:.2f})" for own in peaks)]


def main():
    backends = "jax", "tensorflow"
    times = ([backend, *measure.in_process(step_times, backend)] for backend in backends)
    measure.print_table(["Backend", "`fused_loss=False`", "Fused"], times)
    peaks = (peaks_for(backend, shape) for backend in backends for shape in SHAPES)
    measure.print_table(["Backend", "Peak in GiB of", *SIDES], peaks)


if __name__ == "__main__":
    main()
