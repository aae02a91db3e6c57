"""The host memory and time of `keras-dist dry-run` for presets, the compiler's included."""

import contextlib
import io
import json
import resource
import tempfile
import time
from pathlib import Path

from benchmarks import measure

# The architecture of KerasHub's preset llama3_8b_en, whose download needs an account.
LLAMA_8B = {
    "module": "keras_hub.src.models.llama3.llama3_backbone",
    "class_name": "Llama3Backbone",
    "registered_name": "keras_hub>Llama3Backbone",
    "config": {
        "vocabulary_size": 128256,
        "num_layers": 32,
        "num_query_heads": 32,
        "num_key_value_heads": 8,
        "hidden_dim": 4096,
        "intermediate_dim": 14336,
    },
}


def run(preset, options):
    from keras_dist.tools.cli import main

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["dry-run", preset, *options.split(), "--dtype-policy", "mixed_bfloat16", "--json"])
    seconds, report = time.perf_counter() - start, json.loads(printed.getvalue())
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{seconds:.0f}", f"{host:.1f}", f"{report['peak_bytes'] / 2**30:.2f}"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        cases = {
            "Llama-3 8B": (folder, "--topology h100-8 --batch-shape 8x8192 --optimizer adamw"),
            "Llama-3 8B, LoRA": (folder, "--topology h100-8 --batch-shape 8x8192 --lora 16"),
            "distilgpt2": ("hf://distilbert/distilgpt2", "--topology l4-4 --batch-shape 8x512"),
        }
        rows = (
            [name, f"`{options}`", *measure.in_process(run, "jax", preset=preset, options=options)]
            for name, (preset, options) in cases.items()
        )
        measure.print_table(
            ["Preset", "Options", "Seconds", "Host GiB", "Peak on a chip, GiB"], rows
        )


if __name__ == "__main__":
    main()
