"""How long `AutoParallel` takes to plan a Llama-3 8B, tracing included, and in how much memory."""

import resource
import time

from benchmarks import measure

CASES = [(8, (16, 4)), (32, (16, 4)), (80, (16, 4)), (32, (2, 8, 4))]


class _Planned(BaseException):
    """Compiling is no part of planning."""


def run(depth, shape):
    import keras

    import keras_dist as kd
    from benchmarks import jobs

    names = ("data", "fsdp", "tensor")[-len(shape) :]
    mesh = kd.HybridMesh(shape, (1,) * len(shape), names, kd.tpu_devices("v5p-128"))

    class Timed(kd.AutoParallel):
        def plan_step(self, *arguments):
            start = time.perf_counter()
            super().plan_step(*arguments)
            raise _Planned(time.perf_counter() - start)

    distribution = Timed(mesh, batch_dim_name=names[:-1])
    sizes = {"vocabulary": 128256, "key_heads": 8}
    job = jobs.llama_job("", 64, 2048, depth, 4096, 32, 14336, **sizes)
    try:
        kd.dry_run(
            lambda: job.build(keras.optimizers.AdamW()), *job.batch, distribution=distribution
        )
    except _Planned as planned:
        plan, memory = distribution.plan, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        gain = plan.predicted.seconds / plan.baselines["FSDP"].seconds
        return [
            f"{planned.args[0]:.0f}",
            f"{memory:.1f}",
            plan.decisions,
            f"{plan.gap:.1%}",
            f"{gain:.2f}",
        ]


def main():
    rows = [
        [
            depth,
            "x".join(map(str, shape)),
            *measure.in_process(run, "jax", depth=depth, shape=shape),
        ]
        for depth, shape in CASES
    ]
    header = [
        "Layers",
        "Mesh",
        "Seconds",
        "Host GiB",
        "Decisions",
        "Gap",
        "Predicted time / FSDP's",
    ]
    measure.print_table(header, rows)


if __name__ == "__main__":
    main()
