"""`search` beside XLA's GPU compiler for every candidate, and beside real steps on virtual CPUs."""

MODELS = ["small", "many words", "one sequence", "experts"]
ROLES = ("data", "fsdp", "expert", "context", "tensor")


def _builder(name):
    import keras

    from benchmarks.jobs import GPU_JOBS

    job = GPU_JOBS[name]
    return lambda: job.build(keras.optimizers.AdamW()), job.batch


def compiled(name, meshes):
    import keras_dist as kd

    (build, batch), figures = _builder(name), []
    for sizes, remat in meshes:
        mesh = kd.DeviceMesh(tuple(sizes), ROLES, kd.gpu_devices("h100-8"))
        axes = {f"{role}_axis": role for role in ROLES[2:]}
        distribution = kd.FullyShardedDataParallel(
            mesh, batch_dim_name="fsdp", extra_data_axis="data", remat=remat, **axes
        )
        report = kd.dry_run(build, *batch, distribution=distribution, verbose=False)
        figures.append(report.to_dict())
    return figures
