"""How the 8B's step grows with its one sequence, by XLA's GPU compiler. Nothing runs."""

import argparse

from benchmarks import measure
from benchmarks.large_models import ours


def rows(lengths):
    for length in lengths:
        own = measure.in_process(ours, "jax", name="8B", length=1024 * length, remat="full")
        yield [f"{1024 * length:,}", f"{own['temporaries']:.2f}", f"{own['peak']:.2f}", own["fits"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    lengths = [384, 448, 512]
    parser.add_argument("--lengths", nargs="+", type=int, default=lengths, help="times 1,024")
    columns = ["Tokens", "Temporaries, GiB", "Peak, GiB", "Fits"]
    measure.print_table(columns, rows(parser.parse_args().lengths))


if __name__ == "__main__":
    main()
