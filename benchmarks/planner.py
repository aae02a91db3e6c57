"""`AutoParallel` beside hand layouts on the same chips, by the TPU compiler, at compile time."""

import argparse

from benchmarks import measure
from benchmarks.compiles import compiled, ours, stock

_ROWS = {"table_.*/embeddings": ("model", None)}
_WIDTH = {"table_.*/embeddings": (None, "model")}
_LLAMA = {"FSDP": ("hand FSDP", 1), "Megatron": ("hand Megatron", 2)}
# For each model: the memory limit in GiB, and each hand layout's rules and tensor size.
CASES = {
    "small": (2.5, _LLAMA),
    "2B": (13, _LLAMA),
    "long": (15, {"FSDP": ("hand FSDP", 1)}),
    "ResNet": (1, {"data parallel": ("data parallel", 1), "FSDP": ("hand FSDP", 1)}),
    "tables": (8, {"FSDP": ("hand FSDP", 1), "rows": (_ROWS, 8), "width": (_WIDTH, 8)}),
}


def compare(name):
    limit, layouts = CASES[name]
    hand = {
        label: compiled(stock, name, layout=layout, tensor=tensor)
        for label, (layout, tensor) in layouts.items()
    }
    best = min((x for x in hand if hand[x]["peak"] <= limit), key=lambda x: hand[x]["cycles"])
    plan = compiled(ours, name, tensor=2, planned=True, limit=f"{limit}GiB")
    return [
        name,
        limit,
        f"{hand[best]['cycles']:.1f} ({best})",
        f"{plan['cycles']:.1f} ({plan['cycles'] / hand[best]['cycles']:.2f})",
        *(f"{plan[f'predicted {key}']:.2f} / {plan[key]:.2f}" for key in ("peak", "collectives")),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    header = ["Model", "Limit, GiB", "Best hand layout, M cycles", "Plan, M cycles"]
    header += ["Peak, GiB: predicted / compiled", "Collectives, GiB: predicted / compiled"]
    measure.print_table(header, list(map(compare, parser.parse_args().only)))


if __name__ == "__main__":
    main()
