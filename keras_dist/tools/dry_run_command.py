"""`keras-dist dry-run`."""

import argparse
import math
from typing import Any

import keras_dist
from keras_dist.tools.arguments import axis_size, positive
from keras_dist.tools.job_arguments import Job, Verdict, add_job_arguments, run_on_job

SUMMARY = "Compile a step for GPUs or TPUs. Exits with 0 if it fits, 1 if not, 2 on an error."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add = parser.add_argument
    add("--data", type=axis_size, default=1, help="the data axis's size inside a slice")
    add("--fsdp", type=axis_size, default=-1, help="by default, the rest of a slice")
    add("--tensor", type=axis_size, default=1)
    add("--context", type=axis_size, default=1, help="the size of the axis that splits sequences")
    add("--expert", type=axis_size, default=1, help="the size of the axis that splits experts")
    add(
        "--pipeline",
        type=positive,
        default=1,
        help="the stages, across the nodes where they divide",
    )
    add("--auto", action="store_true", help="use AutoParallel, and not FSDP")
    add("--remat", choices=["auto", "full", "none"], default="auto", help="what is computed again")


def run(arguments: argparse.Namespace) -> int:
    return run_on_job(arguments, lambda job: _dry_run(arguments, job))


def _dry_run(arguments: argparse.Namespace, job: Job) -> Verdict:
    from keras_dist.tools.dry_run import run_dry  # noqa: PLC0415

    sizes = arguments.data, arguments.fsdp, arguments.tensor
    across = math.gcd(arguments.pipeline, arguments.slices)
    if arguments.auto and arguments.pipeline > 1:
        raise ValueError("--pipeline needs FSDP, so leave out --auto.")
    mesh = keras_dist.HybridMesh.from_parallelism(
        *sizes,
        devices=job.devices,
        ici_context_parallelism=arguments.context,
        ici_expert_parallelism=arguments.expert,
        ici_pipeline_parallelism=arguments.pipeline // across,
        dcn_pipeline_parallelism=across,
    )
    remat = None if arguments.remat == "none" else arguments.remat
    options: dict[str, Any] = {"remat": remat, "memory_limit": arguments.memory_limit}
    options |= {"microbatches": arguments.microbatches or 1, "offload": arguments.offload}
    optional = "context", "expert", "pipeline"
    options |= {f"{name}_axis": name for name in optional if name in mesh.axis_names}
    distribution: Any
    if arguments.auto:
        distribution = keras_dist.AutoParallel(mesh, batch_dim_name=("data", "fsdp"), **options)
    else:
        distribution = keras_dist.FullyShardedDataParallel(
            mesh, batch_dim_name="fsdp", extra_data_axis="data", tensor_axis="tensor", **options
        )
    report = run_dry(
        job.build_model,
        job.batch_for,
        distribution,
        True,
        arguments.step,
        node_bandwidth=arguments.node_bandwidth,
    )
    text = "\n\n".join(map(str, filter(None, (report.plan, report))))
    return Verdict(report.fits, text, report.to_dict())
