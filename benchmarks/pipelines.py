"""Pipelines beside FSDP across nodes: by XLA's GPU compiler, and in real steps over a slow link."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

from benchmarks import measure

_GIB = 2**30
_RATES = ["300mbit", "1gbit", None]


def _across(devices, nodes, axis, microbatches, **options):
    import keras_dist as kd

    shape = (1, -1), (nodes, 1) if axis == "pipeline" else (1, nodes)
    mesh = kd.HybridMesh(*shape, ("pipeline", "fsdp"), devices)
    options |= {"pipeline_axis": axis} if axis == "pipeline" else {}
    return kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", microbatches=microbatches, **options
    )


def _job(name, rows, length):
    import keras

    from benchmarks.jobs import GPU_JOBS, UNFITTED, token_batch

    build = UNFITTED.get(name) or GPU_JOBS[name].build
    return lambda: build(keras.optimizers.AdamW()), token_batch(rows, length)


def _leaving_a_node(use, mesh, per_node):
    """The least that a node must send, if its chips first combine their data over NVLink."""
    group = [mesh.holder(0, use.axes, n) for n in range(mesh.count(use.axes))]
    nodes = len({mesh.devices[device].id // per_node for device in group})
    share = 1 if use.kind == "collective-permute" else (1 - 1 / nodes) * nodes / len(group)
    return per_node * use.bytes * share * (2 if use.kind == "all-reduce" else 1)


def compiled(axis, microbatches, remat):
    import keras_dist as kd

    build, batch = _job("8B", 128, 4096)
    distribution = _across(kd.gpu_devices("h100-8", 4), 4, axis, microbatches, remat=remat)
    report = kd.dry_run(build, *batch, distribution=distribution, node_bandwidth="100Gbps")
    print(report, file=sys.stderr)
    crossing = [x for x in report.collectives if x.crosses_slices]
    return {
        "chip": sum(x.bytes for x in crossing) / _GIB,
        "node": sum(_leaving_a_node(x, report.mesh, 8) for x in crossing) / _GIB,
        "flops": report.flops / 1e12,
        "step": report.step_seconds,
        "peak": report.peak_bytes / _GIB,
    }


def traffic():
    for remat in ("full", "auto"):
        peer = None
        for axis, count in (("fsdp", 4), ("pipeline", 16)):
            own = measure.in_process(compiled, "jax", axis=axis, microbatches=count, remat=remat)
            peer = peer or own
            yield [
                f"{axis}, {count}",
                remat,
                *(f"{x:.1f} ({x / peer[key]:.2f})" for key, x in own.items()),
            ]


def _time_all_in_this_process():
    import keras

    import keras_dist as kd

    kd.initialize()
    from benchmarks import models

    steps = []
    for axis, count in (("fsdp", 1), ("fsdp", 4), ("pipeline", 8)):
        keras.distribution.set_distribution(_across(None, 2, axis, count))
        job = models.transformer(depth=8, width=256, batch=16, length=32, vocabulary=256)
        steps.append(measure.time_fit(*job, steps=4)["step"])
    print("STEPS", json.dumps(steps), flush=True)


def slowed():
    """Each job gets a network namespace of its own, whose loopback is shaped. That needs root."""
    for rate in _RATES:
        shaping = f"tc qdisc add dev lo root tbf rate {rate} burst 256kb latency 10s; " * bool(rate)
        launch = "-m keras_dist launch -n 2 --virtual-devices 1 benchmarks/pipelines.py --worker"
        script = f'set -e; ip link set lo up; {shaping}exec "$0" {launch}'
        done = subprocess.run(
            ["unshare", "--net", "sh", "-c", script, sys.executable],
            env={**os.environ, "KERAS_BACKEND": "jax", "PYTHONPATH": "."},
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"The job at {rate} failed:\n{(done.stdout + done.stderr)[-3000:]}")
        steps = json.loads(done.stdout.partition("STEPS")[2].splitlines()[0])
        yield [rate or "not slowed", *(f"{x:.2f} ({x / steps[0]:.2f})" for x in steps)]


def _ranked(name, nodes, rows, length, bandwidth):
    import keras_dist as kd
    from keras_dist.tools.search import Ranking

    build, batch = _job(name, rows, length)
    devices = kd.gpu_devices("h100-8", nodes)
    found = Ranking(build, lambda _: (*batch, None), devices, None, node_bandwidth=bandwidth)

    def dry_run(x):
        return kd.dry_run(build, *batch, distribution=x.distribution, node_bandwidth=bandwidth)

    return found.configurations, dry_run


def _plan(x):
    return f"{x.cells()[0]}, remat={x.remat!r}"


def predicted(name):
    """The winner, and the best configuration of the other kind."""
    found, dry_run = _ranked(name, 4, 128, 2048, "100Gbps")
    kinds = {x.has_stages: x for x in reversed(found) if x.fits}
    rows = []
    for x in sorted(kinds.values(), key=lambda x: x.step_seconds):
        report = dry_run(x)
        errors = x.peak_bytes / report.peak_bytes - 1, x.step_seconds / report.step_seconds - 1
        figures = f"{report.peak_bytes / _GIB:.1f}", f"{report.step_seconds:.2f}"
        rows.append(
            [name, _plan(x), *(f"{a} ({b:+.0%})" for a, b in zip(figures, errors, strict=True))]
        )
    return rows


def predictions():
    for name in ("Gemma 2B", "GPT-2 XL", "Qwen 14B"):
        yield from measure.in_process(predicted, "jax", name=name)


def planned(nodes, bandwidth):
    start = time.perf_counter()
    found, dry_run = _ranked("405B", nodes, 8 * nodes, 4096, bandwidth)
    ranked = time.perf_counter()
    print(found, file=sys.stderr)
    report = dry_run(found[0])
    return [
        *(nodes, bandwidth or "default", _plan(found[0])),
        f"{report.peak_bytes / _GIB:.1f}{', does not fit' * (not report.fits)}",
        f"{report.mfu:.0%}",
        f"{ranked - start:.0f}",
        f"{time.perf_counter() - ranked:.0f}",
        f"{1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9:.1f}",
    ]


def planning():
    for nodes, bandwidth in ((32, None), (32, "100Gbps"), (128, None)):
        yield measure.in_process(planned, "jax", nodes=nodes, bandwidth=bandwidth)


TABLES = {
    traffic: "Across, microbatches|Remat|GiB a chip|GiB a node|TFLOPs|Step, s|Peak, GiB",
    slowed: "Link|FSDP, s|FSDP in 4 microbatches|Pipeline in 8",
    predictions: "Model|Plan|Peak, GiB (error)|Step, s (error)",
    planning: "Nodes|Links|Plan|Peak, GiB|MFU|Ranking, s|Dry run, s|Host, GB",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [function.__name__ for function in TABLES]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return _time_all_in_this_process()
    for function, header in TABLES.items():
        if function.__name__ in arguments.only:
            measure.print_table(header.split("|"), function())
    return None


if __name__ == "__main__":
    main()
