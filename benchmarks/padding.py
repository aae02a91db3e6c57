"""A table whose sizes do not divide, beside one whose sizes do, by XLA's GPU compiler."""

from benchmarks import measure


def compiled(words, width):
    import keras
    import numpy as np

    import keras_dist as kd

    def build():
        layers = [
            keras.layers.Embedding(words, width),
            keras.layers.Flatten(),
            keras.layers.Dense(8),
        ]
        model = keras.Sequential([keras.Input((16,), dtype="int32"), *layers])
        model.compile("adam", "mse")
        return model

    mesh = kd.DeviceMesh((-1,), ("fsdp",), kd.gpu_devices("h100-8"))
    batch = np.zeros((1024, 16), "int32"), np.zeros((1024, 8), "float32")
    fsdp = kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp")
    report = kd.dry_run(build, *batch, distribution=fsdp)
    state = 3 * 4 * (words * width + (16 * width + 1) * 8)
    return [
        f"{8 * (report.weight_bytes + report.optimizer_bytes) / state:.5f}",
        f"{report.peak_bytes / 2**20:.1f}",
        f"{sum(use.bytes for use in report.collectives) / 2**20:.1f}",
    ]


def main():
    header = ["Table", "A device's state over an eighth", "Peak, MiB", "Collectives, MiB"]
    rows = (
        [f"{words:,} x {width}", *measure.in_process(compiled, "jax", words=words, width=width)]
        for words, width in ((1_000_000, 128), (1_000_003, 127))
    )
    measure.print_table(header, rows)


if __name__ == "__main__":
    main()
