"""Stock Keras's layouts beside ours, by XLA's GPU compiler. Every figure is from compile time."""

import argparse
import os

from benchmarks import measure

COLUMNS = ["Peak, GiB", "Collectives, GiB", "Count", "Estimated step, ms", "CPU seconds"]
MODELS = ["small", "many words", "one sequence", "experts", "8B"]
LONGEST = ["8B at 128k", "8B at 256k"]


def start_clock():
    """Gives the CPU seconds from now to the end of the last compile, which leaves reports out."""
    import jax

    def now():
        return sum(os.times()[:4])  # The assembler is a process of its own.

    marks, original = [now()], jax.stages.Lowered.compile

    def compile_and_mark(*args, **kwargs):
        compiled = original(*args, **kwargs)
        marks.append(now())
        return compiled

    jax.stages.Lowered.compile = compile_and_mark
    return lambda: marks[-1] - marks[0]


def figures_of(compiled, mesh, clock):
    from keras_dist.backends.jax.hlo import Program

    program, stats = Program(compiled.as_text()), compiled.memory_analysis()
    peak = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    collectives = program.collectives(mesh.abstract_mesh, [0] * len(mesh.abstract_mesh.devices))
    return {
        "peak": (peak - stats.alias_size_in_bytes) / 2**30,
        "bytes": sum(each.bytes for each in collectives) / 2**30,
        "count": sum(each.count for each in collectives),
        "seconds": clock(),
    }


def compiled_as_in_a_dry_run(traced, mesh):
    """For a peer's step: with stand-ins for cuDNN, and with its time by XLA's schedule."""
    from keras_dist.backends.jax.compiler import JaxLoweredStep
    from keras_dist.backends.scopes import dry_run_hook
    from keras_dist.core.chips import chip_named

    devices = mesh.abstract_mesh.devices
    with dry_run_hook.set(print):
        step = JaxLoweredStep(traced, 1, devices[0])
        return step.compile(
            mesh.abstract_mesh, [0] * len(devices), chip_named(devices[0].device_kind)
        )


def _job_and_mesh(name, tensor):
    import keras_dist as kd
    from benchmarks.jobs import GPU_JOBS

    devices = kd.gpu_devices(GPU_JOBS[name].topology)
    return GPU_JOBS[name], kd.DeviceMesh((-1, tensor), ("batch", "model"), devices)


def stock(name, tensor):
    import numpy as np

    from benchmarks import stock_step

    job, mesh = _job_and_mesh(name, tensor)
    devices = np.array(mesh.abstract_mesh.devices).reshape(mesh.shape)
    layout, clock = "hand FSDP" if tensor == 1 else "hand Megatron", start_clock()
    step = compiled_as_in_a_dry_run(stock_step.trace(job.build, job.batch, devices, layout), mesh)
    return {**figures_of(step.executable, mesh, clock), "step": 1e3 * step.timing.seconds}


def ours(name, tensor, flash_attention=True):
    """With no GPU, stock Keras cannot call cuDNN. Ours can do without it too."""
    import keras

    import keras_dist as kd
    from keras_dist.core import scores

    if not flash_attention:
        scores.LONG_SCORES = float("inf")
        keras.config.disable_flash_attention()
    job, mesh = _job_and_mesh(name, tensor)
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="batch", tensor_axis="model")
    clock = start_clock()
    report = kd.dry_run(lambda: job.build(keras.optimizers.AdamW()), *job.batch, distribution=fsdp)
    return {**figures_of(report.compiled, mesh, clock), "step": 1e3 * report.step_seconds}


def rows_for(name, tensor):
    def row(label, own):
        keys = "peak", "bytes", "step"
        peak, moved, step = (f"{own[key]:.2f} ({own[key] / peer[key]:.2f})" for key in keys)
        return [
            name,
            label,
            peak,
            moved,
            own["count"],
            step,
            f"{own['seconds']:.0f}",
        ]

    def compiled(function, **options):
        return measure.in_process(function, "jax", name=name, tensor=tensor, **options)

    peer, label = compiled(stock), "FSDP" if tensor == 1 else "FSDP + tensor"
    yield row("Stock, hand FSDP" if tensor == 1 else "Stock, hand Megatron rules", peer)
    yield row(label, compiled(ours))
    if name == "small":
        yield row(f"{label}, without flash attention", compiled(ours, flash_attention=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS + LONGEST, default=MODELS + LONGEST)
    cases = [(name, 1) for name in parser.parse_args().only]
    cases[1:1] = [(name, 2) for name, _ in cases if name == "small"]
    rows = (row for case in cases for row in rows_for(*case))
    measure.print_table(["Model", "Layout", *COLUMNS], rows)


if __name__ == "__main__":
    main()
