"""`keras-dist search`."""

import argparse

from keras_dist.tools.job_arguments import Job, Verdict, add_job_arguments, run_on_job

SUMMARY = "Find the best mesh for a job. Exits with 0 if one fits, 1 if none does, 2 on an error."
add_arguments = add_job_arguments


def run(arguments: argparse.Namespace) -> int:
    def search(job: Job) -> Verdict:
        from keras_dist.tools.search import run_search  # noqa: PLC0415

        options = arguments.memory_limit, arguments.microbatches, arguments.step
        found = run_search(
            *job,
            *options,
            verbose=True,
            offload=arguments.offload,
            node_bandwidth=arguments.node_bandwidth,
        )
        return Verdict(found[0].fits, str(found), found.to_dict())

    return run_on_job(arguments, search)
