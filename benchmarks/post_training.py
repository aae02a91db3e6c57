"""DPO, distillation, packing and microbatches beside plain tuning, by XLA's GPU compiler."""

import argparse
import time

import keras
import numpy as np
from keras import ops

import keras_dist as kd
from benchmarks import measure
from benchmarks.gpu import figures_of, start_clock
from benchmarks.jobs import GPU_JOBS, token_batch

CASES = {
    "many words": ["DPO", "distillation"],
    "8B": ["DPO", "packed", "4 microbatches"],
}
_OPTIONS = {"many words": {"fused_loss": True}, "8B": {"remat": "full"}}


class Pair(keras.Model):
    """A model, and a frozen one of the same size and dtype."""

    def __init__(self, build, kind):
        super().__init__()
        self.student, self.teacher = build(None), build(None)
        self.teacher.trainable, self.kind, self.built = False, kind, True
        self.compile(keras.optimizers.AdamW())

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        if self.kind == "distillation":
            return ops.mean(kd.ops.kl_divergence(self.teacher(x), y_pred, 2.0))
        gains = kd.ops.token_log_probs(y_pred, y) - kd.ops.token_log_probs(self.teacher(x), y)
        gains = ops.sum(gains, 1)
        return -ops.mean(ops.log_sigmoid(0.1 * (gains[::2] - gains[1::2])))


def compiled(name, kind):
    import keras_hub  # noqa: F401  Its import is no part of the time.

    job, count = GPU_JOBS[name], 4 if kind == "4 microbatches" else 1
    rows, length = job.batch[1].shape
    x, y = token_batch(rows * count, length)

    def build():
        if kind in ("DPO", "distillation"):
            return Pair(job.build, kind)
        model = job.build(keras.optimizers.AdamW())
        if kind == "packed":
            model, loss = kd.packed(model), model.loss
            model.compile(keras.optimizers.AdamW(), loss)
        return model

    if kind == "packed":
        x["segment_ids"] = x.pop("padding_mask")
    mesh = kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices(job.topology))
    fsdp = kd.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", microbatches=count, **_OPTIONS[name]
    )
    clock = start_clock()
    report = kd.dry_run(build, x, y, distribution=fsdp)
    return {**figures_of(report.compiled, mesh, clock), "step": 1e3 * report.step_seconds}


def rows_for(name, kinds):
    plain = None
    for kind in ["plain tuning", *kinds]:
        own = measure.in_process(compiled, "jax", name=name, kind=kind)
        plain, digits = plain or own, {"peak": 2, "step": 0, "bytes": 1, "seconds": 0}
        yield [
            name,
            kind,
            *(f"{own[k]:.{n}f} ({own[k] / plain[k]:.2f})" for k, n in digits.items()),
        ]


def packing(count=1_000_000):
    """Lengths are log-normal with a median of 245 tokens, like those of chats."""
    tokens = np.ones(8192, "int32")
    for length in (1024, 4096):
        sizes = np.random.default_rng(0).lognormal(5.5, 0.8, count).clip(1, length).astype(int)
        documents, start = [tokens[:size] for size in sizes], time.perf_counter()
        rows = len(kd.pack(documents, length)[1])
        yield [length, f"{sizes.sum() / rows / length:.2%}", f"{time.perf_counter() - start:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "pack"], default=[*CASES, "pack"])
    only = parser.parse_args().only
    if "pack" in only:
        measure.print_table(["Length", "Filled", "Seconds for a million documents"], packing())
    columns = ["Peak, GiB", "Estimated step, ms", "Collectives, GiB", "CPU seconds"]
    rows = (row for name in only if name in CASES for row in rows_for(name, CASES[name]))
    measure.print_table(["Model", "Job", *columns], rows)


if __name__ == "__main__":
    main()
