"""Unchanged KerasHub models beside a hand-written JAX step, by XLA's GPU compiler. Nothing runs."""

import argparse

from benchmarks import measure
from benchmarks.gpu import figures_of, start_clock

_COLUMNS = ["Peak, GiB", "TFLOPs a chip", "Collectives, GiB", "CPU seconds"]
CASES = {
    "many words": {
        "defaults": {},
        "with accuracy": {"accuracy": True},
        "`fused_loss=False`": {"fused_loss": False},
    },
    "8B": {
        '`remat="full"`': {"remat": "full"},
        '`memory_limit="32GiB"`': {"memory_limit": "32GiB"},
        "defaults": {},
    },
    "70B": {"8 nodes, defaults": {"nodes": 8}},
    "9B with LoRA": {"defaults": {}},
    "one sequence": {'`remat="full"`': {"remat": "full"}},
    "8B at 128k": {'`remat="full"`': {"remat": "full"}},
    "8B at 256k": {'`remat="full"`': {"remat": "full"}, "defaults": {}},
}
WITHOUT_PEER = ("70B", "9B with LoRA")


def _figures(compiled, mesh, clock):
    from keras_dist.backends.jax.hlo import Program

    figures = figures_of(compiled, mesh, clock)
    temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**30
    flops = Program(compiled.as_text()).product_flops() / 1e12
    return {**figures, "flops": flops, "temporaries": temporaries}


def by_hand(name):
    import keras_dist as kd
    from benchmarks import hand_written
    from benchmarks.jobs import GPU_JOBS

    job, mesh = GPU_JOBS[name], kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices("h100-8"))
    clock = start_clock()
    lowered = hand_written.lower(
        mesh.abstract_mesh.devices, job.batch[1].shape, **job.build.keywords
    )
    return _figures(lowered.compile(), mesh, clock)


def ours(name, nodes=1, accuracy=False, length=None, **options):
    """A batch of one row gets a context axis over all chips. `length` replaces its own."""
    import keras
    import keras_hub  # noqa: F401  Its import is no part of the time.

    import keras_dist as kd
    from benchmarks.jobs import GPU_JOBS, token_batch

    def build():
        model = job.build(keras.optimizers.AdamW())
        if accuracy:
            model.compile(model.optimizer)  # KerasHub's own loss and metric.
        return model

    job = GPU_JOBS[name]
    batch = token_batch(1, length) if length else job.batch
    shape = (1, -1) if len(batch[1]) == 1 else (-1, 1)
    mesh = kd.DeviceMesh(shape, ("fsdp", "context"), kd.gpu_devices("h100-8", nodes))
    axes = {"batch_dim_name": "fsdp", "context_axis": "context"}
    clock = start_clock()
    report = kd.dry_run(
        build, *batch, distribution=kd.FullyShardedDataParallel(mesh, **axes, **options)
    )
    return {**_figures(report.compiled, mesh, clock), "remat": report.remat, "fits": report.fits}


def rows_for(name, settings):
    peer = measure.in_process(by_hand, "jax", name=name) if name not in WITHOUT_PEER else None

    def cells(own):
        for key, digits in {"peak": 2, "flops": 1, "bytes": 1, "seconds": 0}.items():
            ratio = f" ({own[key] / peer[key]:.2f})" if peer and own is not peer else ""
            yield f"{own[key]:.{digits}f}{ratio}"

    if peer:
        yield [name, "hand-written", *cells(peer), "", ""]
    for label, options in CASES[name].items():
        if settings in label:
            own = measure.in_process(ours, "jax", name=name, **options)
            yield [name, label, *cells(own), own["fits"], own["remat"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--settings", default="", help="only those whose label has this text")
    arguments = parser.parse_args()
    rows = (row for name in arguments.only for row in rows_for(name, arguments.settings))
    measure.print_table(["Model", "Setting", *_COLUMNS, "Fits", "Rematerialized"], rows)


if __name__ == "__main__":
    main()
