"""`search` beside XLA's GPU compiler for every candidate, and beside real steps on virtual CPUs."""

import argparse
import statistics
import time

from benchmarks import measure

MODELS = ["small", "many words", "one sequence", "experts"]


def _ranking(name):
    import keras

    import keras_dist as kd
    from benchmarks.jobs import GPU_JOBS
    from keras_dist.tools.search import Ranking

    job = GPU_JOBS[name]

    def build():
        return job.build(keras.optimizers.AdamW())

    ranking = Ranking(build, lambda _: (*job.batch, None), kd.gpu_devices("h100-8"), None)
    return ranking.configurations, build, job.batch


def compiled(name):
    """Every mesh, with every setting of remat."""
    import keras_dist as kd

    (found, build, batch), steps, errors = _ranking(name), [], []
    for each in found:
        report = kd.dry_run(build, *batch, distribution=each.distribution, verbose=False)
        steps.append(report.step_seconds if report.fits else float("inf"))
        errors.append(each.predicted_peak_bytes / report.peak_bytes - 1)
    return [
        found[0].mesh,
        f"{steps[0] / min(steps):.3f}",
        f"{errors[0]:+.0%}",
        f"{min(errors):+.0%} to {max(errors):+.0%}",
        f"{sum(abs(error) <= 0.15 for error in errors)} of {len(errors)}",
    ]


def ranked(name):
    start = time.perf_counter()
    found = _ranking(name)[0]
    return [f"{time.perf_counter() - start:.1f}", len(found), found[0].mesh, found[0].remat]


def timed(name):
    import keras

    import keras_dist as kd

    kd.use_virtual_devices(4)
    from benchmarks import models

    _, x, y = getattr(models, name)()
    found = kd.search(lambda: getattr(models, name)()[0], x, y, devices=kd.list_devices())
    found, steps = [each for each in found if each.remat is None], []
    for each in found:
        keras.distribution.set_distribution(each.distribution)
        steps.append(measure.time_fit(getattr(models, name)()[0], x, y)["step"])
    agreement = statistics.correlation(range(len(found)), [sorted(steps).index(x) for x in steps])
    return [len(found), found[0].mesh, f"{steps[0] / min(steps):.2f}", f"{agreement:.2f}"]


TABLES = {
    compiled: (
        MODELS,
        ["Winner", "Its step over the best", "Error of its peak", "Of all", "Within 15%"],
    ),
    ranked: (["8B"], ["Seconds, imports included", "Configurations", "Winner", "Remat"]),
    timed: (["mlp", "transformer"], ["Meshes", "Winner", "Over the fastest", "Rank correlation"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = [function.__name__ for function in TABLES]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--models", nargs="+", help="by default, all of each table")
    arguments = parser.parse_args()
    for function, (names, header) in TABLES.items():
        if function.__name__ in arguments.only:
            chosen = (name for name in names if name in (arguments.models or names))
            rows = ([name, *measure.in_process(function, "jax", name=name)] for name in chosen)
            measure.print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
