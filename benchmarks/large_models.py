"""Unchanged KerasHub models beside a hand-written JAX step, by XLA's GPU compiler. Nothing runs.

Times are estimates, from XLA's schedule. Both sides get the same kernels and options.
"""

import argparse

from benchmarks import measure
from benchmarks.gpu import figures_of, start_clock

_COLUMNS = [
    "Estimated step, ms",
    "Waiting",
    "Peak, GiB",
    "TFLOPs a chip",
    "Collectives, GiB",
    "CPU seconds",
]
_FULL = {'`remat="full"`': {"remat": "full"}}
_LEAST = {'`remat="full"`, `fused_loss=True`': {"remat": "full", "fused_loss": True}}
CASES = {
    "small": {"defaults": {}, "`fused_loss=True`": {"fused_loss": True}},
    "many words": {"defaults": {}, '`memory_limit="4GiB"`': {"memory_limit": "4GiB"}},
    "8B": {**_FULL, '`memory_limit="32GiB"`': {"memory_limit": "32GiB"}, "defaults": {}},
    "9B": _FULL,
    "experts": {"an expert axis": {"axis": "expert"}},
    "70B": {"8 nodes, defaults": {"nodes": 8}},
    "9B with LoRA": {"defaults": {}},
    "one sequence": _LEAST,
    "8B at 128k": _LEAST,
    "8B at 256k": _LEAST,
}
WITHOUT_PEER = ("70B", "9B with LoRA")
_FAST = {"remat": False, "loss_tokens": None}
_PEERS = {
    "small": _FAST,
    "8B": {"loss_tokens": None},
    "9B": {
        **{"depth": 42, "width": 3584, "heads": 16, "feed_forward": 14336, "vocabulary": 256000},
        **{"key_heads": 8, "head_size": 256, "is_gemma": True, "loss_tokens": None},
    },
    "experts": {
        **{"depth": 2, "width": 2048, "heads": 16, "feed_forward": 768, "key_heads": 4},
        **{"experts": 128, "top_k": 8, **_FAST},
    },
}
"""Where the peer is not just the job's Llama. It tiles its loss only where memory is the point."""


def _figures(compiled, timing, mesh, clock):
    from keras_dist.backends.jax.hlo import Program

    figures = figures_of(compiled, mesh, clock)
    temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**30
    flops = Program(compiled.as_text()).product_flops() / 1e12
    times = {"step": 1e3 * timing[0], "waiting": timing[1] / timing[0]}
    return {**figures, **times, "flops": flops, "temporaries": temporaries}


def by_hand(name):
    import keras_dist as kd
    from benchmarks import hand_written
    from benchmarks.gpu import compiled_as_in_a_dry_run
    from benchmarks.jobs import GPU_JOBS
    from keras_dist.backends.jax import gpus
    from keras_dist.backends.jax.kernels.tokamax_library import tracing_for
    from keras_dist.runtime.trace import tracing

    job, mesh = GPU_JOBS[name], kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices("h100-8"))
    model = hand_written.Model(**getattr(job.build, "keywords", {}) | _PEERS.get(name, {}))
    kd.DataParallel()  # With its patches, JAX can be told which GPU cuDNN's checks are about.
    devices, clock = mesh.abstract_mesh.devices, start_clock()
    with tracing(gpu=gpus.with_cudnn(devices[0])), tracing_for(devices[0]):
        options = gpus.compiler_options(devices[0], len(devices))
        traced = hand_written.trace(model, devices, job.batch[1].shape, options)
        step = compiled_as_in_a_dry_run(traced, mesh)
    return _figures(step.executable, step.timing, mesh, clock)


def ours(name, nodes=1, length=None, axis="context", **options):
    """A batch of one row gets a context axis over all chips. `length` replaces its own."""
    import keras
    import keras_hub  # noqa: F401  Its import is no part of the time.

    import keras_dist as kd
    from benchmarks.jobs import GPU_JOBS, token_batch

    job = GPU_JOBS[name]
    batch = token_batch(1, length) if length else job.batch
    shape = (1, -1) if len(batch[1]) == 1 or axis == "expert" else (-1, 1)
    mesh = kd.DeviceMesh(shape, ("fsdp", axis), kd.gpu_devices("h100-8", nodes))
    fsdp = kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", **{f"{axis}_axis": axis}, **options
    )
    clock = start_clock()
    report = kd.dry_run(lambda: job.build(keras.optimizers.AdamW()), *batch, distribution=fsdp)
    figures = _figures(report.compiled, (report.step_seconds, report.exposed_seconds), mesh, clock)
    return {
        **figures,
        "choices": f"{report.loss}; {report.remat}",
        "fits": report.fits,
        "mfu": report.mfu,
    }


def rows_for(name, settings):
    peer = measure.in_process(by_hand, "jax", name=name) if name not in WITHOUT_PEER else None

    def cells(own):
        for key, digits in {"step": 1, "peak": 2, "flops": 1, "bytes": 1, "seconds": 0}.items():
            ratio = f" ({own[key] / peer[key]:.2f})" if peer and own is not peer else ""
            yield f"{own[key]:.{digits}f}{ratio}"
            yield from [f"{own['waiting']:.1%}"] * (key == "step")

    if peer:
        yield [name, "hand-written", *cells(peer), "", "", ""]
    for label, options in CASES[name].items():
        if settings in label:
            own = measure.in_process(ours, "jax", name=name, **options)
            yield [name, label, *cells(own), f"{own['mfu']:.0%}", own["fits"], own["choices"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--settings", default="", help="only those whose label has this text")
    arguments = parser.parse_args()
    rows = (row for name in arguments.only for row in rows_for(name, arguments.settings))
    header = ["Model", "Setting", *_COLUMNS, "Estimated MFU", "Fits", "Loss; rematerialized"]
    measure.print_table(header, rows)


if __name__ == "__main__":
    main()
