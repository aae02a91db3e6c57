"""The `keras-dist` command. It imports Keras only once a backend is chosen."""

import argparse
from collections.abc import Sequence

import keras_dist
from keras_dist.tools import dry_run_command, launcher, search_command
from keras_dist.tools.check import command as check_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("keras-dist", description="Sharded training for Keras 3.")
    parser.add_argument("--version", action="version", version=keras_dist.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    modules = {
        "search": search_command,
        "dry-run": dry_run_command,
        "launch": launcher,
        "check": check_command,
    }
    for name, module in modules.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
