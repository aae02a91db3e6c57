"""Stock Keras's layouts beside ours, by the TPU compiler. Every figure is from compile time."""

import argparse

from benchmarks import measure
from benchmarks.compiles import compiled, ours, stock

COLUMNS = {
    "peak": "Peak, GiB",
    "listed": "M cycles, as listed",
    "cycles": "M cycles, loops unrolled",
    "collectives": "Collectives, GiB",
    "flops": "TFLOPs",
}


def print_figures(title, rows):
    cells = [[name, *(f"{figures[key]:.2f}" for key in COLUMNS)] for name, figures in rows.items()]
    measure.print_table([title, *COLUMNS.values()], cells)


def layouts(name):
    rows = {
        "Stock, hand FSDP": compiled(stock, name, layout="hand FSDP", tensor=1),
        "FSDP": compiled(ours, name),
        "FSDP, without flash attention": compiled(ours, name, flash_attention=False),
        "Stock, KerasHub's map": compiled(stock, name, layout="KerasHub's map", tensor=2),
        "Stock, hand Megatron": compiled(stock, name, layout="hand Megatron", tensor=2),
        "FSDP + tensor": compiled(ours, name, tensor=2),
        "FSDP + tensor, without flash attention": compiled(
            ours, name, tensor=2, flash_attention=False
        ),
    }
    if name == "2B":
        rows["FSDP, rematerialized"] = compiled(ours, "2B, rematerialized")
    print_figures(name, rows)


def attention():
    rows = {
        "8,192, stock hand FSDP": compiled(stock, "long", layout="hand FSDP", tensor=1),
        "8,192, FSDP": compiled(ours, "long"),
        "16,384, FSDP": compiled(ours, "longer"),
    }
    print_figures("Tokens", rows)


def seventy_billion():
    """Memory grows by the same amount with every layer, so two shallow models give the line."""
    rows = []
    for chips in (64, 256, 1024):
        low, high = (compiled(ours, f"70B {chips} {depth}", tensor=4)["peak"] for depth in (4, 8))
        rows.append([chips, *(f"{x:.2f}" for x in (low, high, low + (80 - 4) / 4 * (high - low)))])
    measure.print_table(["v5p chips", "4 layers, GiB", "8 layers, GiB", "80 layers, scaled"], rows)


PARTS = {
    "small": lambda: layouts("small"),
    "attention": attention,
    "2B": lambda: layouts("2B"),
    "70B": seventy_billion,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for part in parser.parse_args().only:
        PARTS[part]()


if __name__ == "__main__":
    main()
