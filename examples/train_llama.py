"""Trains a Llama from scratch on a TPU VM, a pod or several slices: FSDP, with tensor parallelism.

python examples/train_llama.py --size 8b --tensor 2 --remat    (on every host)
python examples/train_llama.py --tensor 2                      (a tiny one, on virtual devices)
python examples/train_llama.py --size 8b --remat --slices 2 --dry-run v5p-128
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np

import keras_dist as kd

# Vocabulary, layers, query heads, width, feed-forward width, key-value heads.
SIZES = {
    "tiny": (256, 2, 4, 64, 256, 2),
    "1b": (128256, 16, 32, 2048, 8192, 8),
    "8b": (128256, 32, 32, 4096, 14336, 8),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--tensor", type=positive, default=1, help="the tensor axis's size")
    parser.add_argument("--slices", type=positive, help="by default, as many as there are")
    parser.add_argument(
        "--remat", action="store_true", help="recompute every block, even if it fits"
    )
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch-size", type=positive, help="default: one for each device")
    parser.add_argument("--sequence-length", type=positive, help="default: 2048, or 64 if tiny")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "keras-dist-llama")
    parser.add_argument("--dry-run", metavar="TOPOLOGY", help="only compile, for such slices")
    return parser.parse_args()


def make_mesh(arguments: argparse.Namespace) -> kd.DeviceMesh:
    slices, tensor = arguments.slices, arguments.tensor
    devices = kd.tpu_devices(arguments.dry_run, slices or 1) if arguments.dry_run else None
    if devices is None and jax.default_backend() == "cpu" and kd.num_processes() == 1:
        # Virtual devices are all in one slice, so here the slices are only pretended.
        return kd.DeviceMesh((slices or 1, -1, tensor), ("data", "fsdp", "tensor"))
    return kd.HybridMesh.from_parallelism(
        ici_tensor_parallelism=tensor, dcn_data_parallelism=slices or -1, devices=devices
    )


def build_model(size: str) -> keras.Model:
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    model = LlamaCausalLM(LlamaBackbone(*SIZES[size]), preprocessor=None)
    model.compile(keras.optimizers.AdamW(3e-3 if size == "tiny" else 3e-4))
    return model


def byte_windows(count: int, length: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Stretches of Python's language reference, with each byte as a token."""
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype("int32")
    starts = np.random.default_rng(0).integers(0, len(text) - length, count)
    tokens = text[starts[:, None] + np.arange(length + 1)]
    return {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, 1:])}, tokens[:, 1:]


def main() -> None:
    arguments = parse_arguments()
    jax.config.update("jax_compilation_cache_dir", str(arguments.cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    kd.use_virtual_devices(8)  # Accelerators, if there are any, are used instead.
    kd.initialize()
    mesh = make_mesh(arguments)
    distribution = kd.FullyShardedDataParallel(
        mesh,
        batch_dim_name="fsdp",
        extra_data_axis="data",
        tensor_axis="tensor",
        remat="full" if arguments.remat else "auto",
    )
    keras.utils.set_random_seed(0)
    is_tiny = arguments.size == "tiny"
    keras.config.set_dtype_policy("float32" if is_tiny else "mixed_bfloat16")
    rows = arguments.batch_size or mesh.devices.size
    length = arguments.sequence_length or (64 if is_tiny else 2048)
    if arguments.dry_run:
        report = kd.dry_run(
            lambda: build_model(arguments.size),
            *byte_windows(rows, length),
            distribution=distribution,
        )
        raise SystemExit(not report.fits)

    keras.distribution.set_distribution(distribution)
    model = build_model(arguments.size)
    x, y = byte_windows(rows * arguments.steps, length)
    model.fit(x, y, batch_size=rows, shuffle=False, callbacks=[kd.callbacks.Throughput()])


if __name__ == "__main__":
    main()
