"""`generate`: its memory by XLA's GPU compiler, and its speed on CPUs beside stock Keras."""

import argparse
import time

import numpy as np

from benchmarks import measure

COMPILED = {"6 blocks": (6, 256), "70B": (80, 8192)}
SIDES = ["stock, KerasHub's layout map", "tensor", "FSDP"]
_DEVICES, _PROMPTS, _LENGTH = 4, 4, 96


def _prompts(rows, length):
    tokens = np.random.default_rng(0).integers(1000, size=(rows, length), dtype="int32")
    return {"token_ids": tokens, "padding_mask": np.tile(np.arange(length) < 16, (rows, 1))}


def compiled(depth, length):
    """The 70B's blocks, in bfloat16, for 8 prompts under FSDP."""
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    import keras_dist as kd

    def build():
        backbone = LlamaBackbone(128256, depth, 64, 8192, 28672, 8, dtype="bfloat16")
        return LlamaCausalLM(backbone, preprocessor=None, dtype="bfloat16")

    mesh = kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices("h100-8"))
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp")
    report = kd.dry_run(build, _prompts(8, length), distribution=fsdp, step="generate")
    sizes = report.weight_bytes, report.cache_bytes, report.temporary_bytes, report.peak_bytes
    moved = f"{report.token_bytes / (8 * report.weight_bytes):.3%}"
    return [*(f"{size / 2**30:.2f}" for size in sizes), moved, f"{1e3 * report.token_seconds:.1f}"]


def timed(side):
    import keras

    import keras_dist as kd

    kd.use_virtual_devices(_DEVICES)
    from keras_hub.models import Llama3Backbone, Llama3CausalLM

    if side == SIDES[0]:
        mesh = keras.distribution.DeviceMesh((1, _DEVICES), ("batch", "model"))
        rules = Llama3Backbone.get_layout_map(mesh)
        own = keras.distribution.ModelParallel(layout_map=rules, batch_dim_name="batch")
    else:
        mesh = kd.DeviceMesh((1, -1) if side == "tensor" else (-1, 1), ("fsdp", "tensor"))
        own = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", tensor_axis="tensor")
    keras.distribution.set_distribution(own)
    model = Llama3CausalLM(Llama3Backbone(8192, 4, 8, 512, 2048, 4), preprocessor=None)
    model.compile(sampler="greedy")
    times = []
    for _ in range(4):  # The first compiles.
        start = time.perf_counter()
        model.generate(_prompts(_PROMPTS, _LENGTH), stop_token_ids=None)
        times.append(time.perf_counter() - start)
    return {"rate": _PROMPTS * (_LENGTH - 16) / min(times[1:])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*COMPILED, "speed"], default=[*COMPILED, "speed"]
    )
    parser.add_argument("--rounds", type=int, default=3, help="processes per side")
    only, rounds = parser.parse_args().only, parser.parse_args().rounds
    if "speed" in only:
        rates = measure.compare(timed, "jax", SIDES, rounds)
        rows = (
            [side, f"{x['rate']:.0f} ({x['rate'] / rates[SIDES[0]]['rate']:.2f})"]
            for side, x in rates.items()
        )
        measure.print_table(["Layout", "Tokens a second"], rows)
    header = ["Weights, GiB", "Cache", "Temporaries", "Peak", "Moved by a token", "Token, ms"]
    rows = (
        [name, *measure.in_process(compiled, "jax", depth=depth, length=length)]
        for name, (depth, length) in COMPILED.items()
        if name in only
    )
    measure.print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
