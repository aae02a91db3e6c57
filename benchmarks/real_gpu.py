"""Real steps on this machine's GPUs, beside stock Keras and a hand-written step.

Each row has a process. Those of a model compile side by side, and are then timed in turn.
It needs 80 GB on each GPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu")
os.environ["KERAS_BACKEND"] = "jax"

import numpy as np

from benchmarks import measure

_STEPS, _PROMPT = 24, 16


class Job(NamedTuple):
    family: str
    sizes: dict
    rows: int
    """For each GPU."""
    length: int
    variants: dict
    """The first is the baseline. Keys that `_built` does not take go to the distribution."""


class Timing(NamedTuple):
    seconds: float
    """For a step, or for a generated token."""
    steps: int
    """All that ran."""
    loss: float | None = None


def _llama(depth, width, heads, key_heads, feed_forward, vocabulary):
    return {
        "vocabulary_size": vocabulary,
        "num_layers": depth,
        "num_query_heads": heads,
        "num_key_value_heads": key_heads,
        "hidden_dim": width,
        "intermediate_dim": feed_forward,
    }


_STOCK, _OURS = {"Stock": {"is_stock": True}}, {"Ours": {}}
_HAND = {"Hand-written": {"by_hand": True}}
_SMALL = _llama(4, 2048, 16, 4, 8192, 32768)
_GEMMA = _llama(4, 2304, 8, 4, 18432, 32768) | {
    "head_dim": 256,
    "use_post_ffw_norm": True,
    "use_post_attention_norm": True,
    "attention_logit_soft_cap": 50,
    "final_logit_soft_cap": 30,
    "use_sliding_window_attention": True,
    "sliding_window_size": 2048,
}
_EXPERTS = _llama(2, 2048, 16, 4, 8192, 32768) | {
    "head_dim": 128,
    "moe_intermediate_dim": 768,
    "num_experts": 32,
    "top_k": 4,
}
_OTHERS = {"Packed documents": {"packed": True}, "fused_loss=True": {"fused_loss": True}}
_SAVINGS = {
    'remat="full"': {"remat": "full"},
    "2 microbatches": {"microbatches": 2},
    'offload="optimizer"': {"offload": "optimizer"},
    'offload="all"': {"offload": "all"},
    "AdamW8bit": {"eight_bit": True},
}


def _beside_stock(**options):
    return {"Stock": {"is_stock": True, **options}, "Ours": options}


JOBS = {
    "small": Job("Llama", _SMALL, 2, 4096, _STOCK | _HAND | _OURS | _OTHERS),
    "savings": Job("Llama", _SMALL, 2, 4096, _OURS | _SAVINGS),
    "gemma": Job("Gemma", _GEMMA, 1, 4096, _beside_stock()),
    "experts": Job("Qwen3Moe", _EXPERTS, 2, 2048, _beside_stock()),
    "float8": Job("Llama", _SMALL, 2, 4096, _beside_stock(quantize="float8")),
    "qlora": Job("Llama", _SMALL, 2, 4096, _beside_stock(quantize="int4")),
    "generate": Job("Llama", _SMALL, 8, 512, _beside_stock(generates=True)),
}


def _built(
    job, is_stock=False, quantize=None, eight_bit=False, packed=False, generates=False, **options
):
    import jax
    import keras
    from keras_hub import models

    import keras_dist as kd

    if not is_stock:
        mesh = kd.DeviceMesh((-1,), ("fsdp",))
        fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", **options)
        keras.distribution.set_distribution(fsdp)
    elif jax.device_count() > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("bfloat16" if generates else "mixed_bfloat16")
    backbone = getattr(models, f"{job.family}Backbone")(**job.sizes)
    if quantize:
        backbone.quantize(quantize)
    if quantize == "int4":
        backbone.enable_lora(16)
    model = getattr(models, f"{job.family}CausalLM")(backbone, preprocessor=None)
    model = kd.packed(model) if packed else model
    optimizer = (kd.optimizers.AdamW8bit if eight_bit else keras.optimizers.AdamW)(1e-4)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=None)
    return model


def _by_hand(job, tokens, labels):
    import jax

    from benchmarks import hand_written
    from keras_dist.backends.jax import gpus

    vocabulary, depth, heads, key_heads, width, feed_forward = job.sizes.values()
    sizes = depth, width, heads, feed_forward, vocabulary, key_heads
    model, devices = hand_written.Model(*sizes, remat=False, loss_tokens=None), jax.devices()
    options = gpus.compiler_options(devices[0], len(devices))
    step = hand_written.trace(model, devices, tokens.shape, options).lower().compile()
    shapes, layouts = step.args_info[0][0], step.input_shardings[0][0]

    def filled(scale, part):
        def drawn(x, layout):
            return jax.device_put(scale * jax.random.normal(jax.random.key(0), x.shape), layout)

        return jax.tree.map(drawn, shapes[part], layouts[part])

    state = [(filled(0.02, 0), filled(0, 1), filled(0, 2))]

    def run(steps):
        start = time.perf_counter()
        for number in range(steps):
            loss, state[0] = step(state[0], number + 1.0, tokens, labels)
        loss.block_until_ready()
        return Timing((time.perf_counter() - start) / steps, steps)

    return run


def runner(job, by_hand=False, **options):
    """Returns a function that runs some steps, and gives their `Timing`."""
    import jax

    shape = job.rows * jax.device_count(), job.length
    tokens, labels = np.random.default_rng(0).integers(1, 32768, (2, *shape), "int32")
    if by_hand:
        return _by_hand(job, tokens, labels)
    model, places = _built(job, **options), np.broadcast_to(np.arange(job.length), shape)
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    if options.get("packed"):
        x = {"token_ids": tokens, "segment_ids": (1 + places // 500).astype("int32")}

    def generate(steps):
        times = []
        for _ in range(steps // 4 + 1):
            start = time.perf_counter()
            model.generate({**x, "padding_mask": places < _PROMPT}, stop_token_ids=None)
            times.append((time.perf_counter() - start) / (job.length - _PROMPT))
        return Timing(statistics.median(times), len(times) * (job.length - _PROMPT))

    def fit(steps):
        data = jax.tree.map(lambda a: np.concatenate([a] * steps), (x, labels))
        start = time.perf_counter()
        history = model.fit(*data, batch_size=len(labels), shuffle=False, verbose=0).history
        return time.perf_counter() - start, history["loss"][0]

    def train(steps):
        """The difference of two calls of `fit` leaves out the time to start one."""
        (short, _), (long, loss) = fit(2), fit(2 + steps)
        return Timing((long - short) / steps, 4 + steps, loss)

    return generate if options.get("generates") else train


def busy_seconds(run):
    """The time of a step's kernels and copies on the first GPU, from a profile."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            steps = run(1).steps
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for x in profile.planes if x.name == "/device:GPU:0" for line in x.lines)
    events = (event for line in lines if line.name.startswith("Stream") for event in line.events)
    return sum(event.duration_ns for event in events) / 1e9 / steps


def timed(name, variant, compiled, turn):
    import jax

    try:
        run = runner(JOBS[name], **JOBS[name].variants[variant])
        run(2)
    finally:
        compiled.wait()
    with turn:
        timing, busy = run(_STEPS), busy_seconds(run)
    return timing, busy, (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def rows_for(name):
    job, spawning = JOBS[name], multiprocessing.get_context("spawn")
    count = len(job.variants)
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{0.9 / count:.2f}"
    with contextlib.ExitStack() as stack:
        manager = stack.enter_context(spawning.Manager())
        pool = stack.enter_context(ProcessPoolExecutor(count, spawning))
        shared = manager.Barrier(count), manager.Lock()
        futures = {x: pool.submit(timed, name, x, *shared) for x in job.variants}
        results = {variant: future.result() for variant, future in futures.items()}
    baseline = next(iter(results.values()))[0].seconds
    for variant, ((seconds, _, loss), busy, peak) in results.items():
        times = f"{1e3 * seconds:.2f} ({seconds / baseline:.2f})", f"{1e3 * busy:.2f}"
        yield name, variant, *times, f"{peak / 2**30:.1f}", "" if loss is None else f"{loss:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    rows = (row for name in parser.parse_args().only for row in rows_for(name))
    measure.print_table(["Job", "Variant", "Step, ms", "GPU busy, ms", "Peak, GiB", "Loss"], rows)


if __name__ == "__main__":
    main()
