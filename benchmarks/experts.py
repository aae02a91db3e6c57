"""Sparse experts beside stock Keras: real steps on virtual CPUs, and programs compiled for GPUs."""

import argparse
import math
import re

from benchmarks import measure

SIDES = ("stock", "data parallel", "expert axis")
EXPERTS, WIDTH, INNER = 128, 2048, 768


def timed(side):
    """Stock Keras has `DataParallel` on JAX, and only one device on TensorFlow."""
    import keras
    import numpy as np

    import keras_dist as kd

    on_jax = keras.backend.backend() == "jax"
    if side != "stock" or on_jax:
        kd.use_virtual_devices(4)
    if side == "expert axis":
        mesh = kd.DeviceMesh((1, 4), ("fsdp", "expert"))
        axes = {"batch_dim_name": "fsdp", "expert_axis": "expert"}
        keras.distribution.set_distribution(kd.FullyShardedDataParallel(mesh, **axes))
    elif side != "stock" or on_jax:
        namespace = keras.distribution if side == "stock" else kd
        keras.distribution.set_distribution(namespace.DataParallel())
    from keras_hub.models import Qwen3MoeBackbone, Qwen3MoeCausalLM

    keras.utils.set_random_seed(0)
    backbone = Qwen3MoeBackbone(
        vocabulary_size=1024,
        num_layers=2,
        hidden_dim=256,
        num_query_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        intermediate_dim=256,
        moe_intermediate_dim=256,
        num_experts=64,
        top_k=2,
    )
    model = Qwen3MoeCausalLM(backbone, preprocessor=None)
    tokens, labels = np.random.default_rng(0).integers(0, 1024, (2, 8, 256), "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    return measure.time_fit(model, x, labels, steps=5)


def compiled(name, nodes, expert, remat):
    import keras

    import keras_dist as kd
    from benchmarks.jobs import GPU_JOBS

    job, devices = GPU_JOBS[name], kd.gpu_devices("h100-8", nodes)
    mesh = kd.DeviceMesh((-1, expert), ("fsdp", "expert"), devices)
    distribution = kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", expert_axis="expert", remat=remat
    )
    report = kd.dry_run(
        lambda: job.build(keras.optimizers.AdamW()), *job.batch, distribution=distribution
    )
    text, uses = report.compiled.as_text(), report.collectives
    gathered = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(r"= (.*) all-gather", text)))
    sizes = [list(map(int, shape.split(","))) for shape in gathered]
    own = EXPERTS // expert
    return [
        f"{report.peak_bytes / 2**30:.2f}",
        report.fits,
        f"{1e3 * report.step_seconds:.1f}",
        sum(math.prod(shape) % (own * WIDTH * INNER) == 0 for shape in sizes),
        f"{sum(use.bytes for use in uses) / 2**30:.1f}",
        f"{sum(use.bytes for use in uses if use.crosses_slices) / 2**30:.1f}",
        report.remat,
    ]


def step_rows(rounds):
    for backend in ("jax", "tensorflow"):
        steps = [own["step"] for own in measure.compare(timed, backend, SIDES, rounds).values()]
        yield [backend, *(f"{step:.2f} s ({steps[0] / step:.1f} times as fast)" for step in steps)]


def compiled_rows():
    for name, nodes, expert, remat in [
        ("experts", 1, 8, "auto"),
        ("experts", 1, 1, "auto"),
        ("30B-A3B", 2, 8, "full"),
        ("30B-A3B", 2, 16, "full"),
    ]:
        options = {"name": name, "nodes": nodes, "expert": expert, "remat": remat}
        yield [name, nodes, expert, *measure.in_process(compiled, "jax", **options)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["steps", "compiled"])
    parser.add_argument("--rounds", type=int, default=3, help="processes per side")
    arguments = parser.parse_args()
    if arguments.only != "compiled":
        measure.print_table(["Backend", *SIDES], step_rows(arguments.rounds))
    if arguments.only != "steps":
        header = ["Model", "Nodes", "Expert axis", "Peak, GiB", "Fits", "Estimated step, ms"]
        traffic = ["Gathers of experts", "Collectives, GiB", "Between nodes, GiB", "Rematerialized"]
        measure.print_table(header + traffic, compiled_rows())


if __name__ == "__main__":
    main()
