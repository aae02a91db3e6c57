"""Compiling one train step for a TPU, and reading its figures. Nothing is run."""

import json
import re
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import measure

_KEPT = Path(".stock-tpu-figures.json")


def _figures(compiled, mesh):
    from keras_dist.backends.jax.hlo import Program

    text, stats = compiled.as_text(), compiled.memory_analysis()
    program = Program(text)
    peak = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    collectives = program.collectives(mesh.abstract_mesh, [0] * len(mesh.abstract_mesh.devices))
    return {
        "peak": (peak - stats.alias_size_in_bytes) / 2**30,
        "listed": sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text))) / 1e6,
        "cycles": program.cycles() / 1e6,
        "collectives": sum(each.bytes for each in collectives) / 2**30,
        "flops": compiled.cost_analysis()["flops"] / 1e12,
    }


def _mesh(job, tensor):
    import keras_dist as kd

    return kd.HybridMesh((-1, tensor), (1, 1), ("batch", "model"), kd.tpu_devices(job.topology))


def stock(name, layout, tensor):
    import numpy as np

    from benchmarks import jobs, stock_step

    job = jobs.JOBS[name]
    mesh = _mesh(job, tensor)
    devices = np.array(mesh.abstract_mesh.devices).reshape(mesh.shape)
    return _figures(stock_step.trace(job.build, job.batch, devices, layout).lower().compile(), mesh)


def ours(name, tensor=1, flash_attention=True, planned=False, limit=None):
    """The compiler's cycles leave out the flash attention kernel, so it can be turned off."""
    import keras

    import keras_dist as kd
    from benchmarks import jobs
    from keras_dist.core import scores

    if not flash_attention:
        scores.LONG_SCORES = float("inf")
    job = jobs.JOBS[name]
    mesh = _mesh(job, tensor)
    if planned:
        distribution = kd.AutoParallel(mesh, batch_dim_name="batch", memory_limit=limit)
    else:
        distribution = kd.FullyShardedDataParallel(
            mesh, batch_dim_name="batch", tensor_axis="model"
        )
    report = kd.dry_run(
        lambda: job.build(keras.optimizers.AdamW()), *job.batch, distribution=distribution
    )
    figures = (
        _figures(report.compiled, mesh) if report.fits else {"peak": report.peak_bytes / 2**30}
    )
    if planned:
        figures["predicted peak"] = report.plan.predicted.peak_bytes / 2**30
        figures["predicted collectives"] = report.plan.predicted.collective_bytes / 2**30
    return figures


def compiled(function, name, **options):
    """Stock Keras's figures change only with the versions, so they are kept between runs."""
    versions = [metadata.version(package) for package in ("keras", "keras-hub", "jax", "libtpu")]
    key = json.dumps([versions, name, options], sort_keys=True)
    known = json.loads(_KEPT.read_text()) if _KEPT.exists() else {}
    if function is stock and key in known:
        return known[key]
    figures = measure.in_process(function, "jax", name=name, **options)
    print(name, function.__name__, options, figures, file=sys.stderr, flush=True)
    if function is stock:
        _KEPT.write_text(json.dumps({**known, key: figures}))
    return figures
