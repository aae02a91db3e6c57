"""Fine-tunes distilgpt2 with its weights and optimizer state sharded over the devices.

KERAS_BACKEND=jax python examples/finetune_gpt2.py [text file]
KERAS_BACKEND=tensorflow python examples/finetune_gpt2.py [text file]
"""

import argparse
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np

import keras_dist as kd


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--sequence-length", type=positive, default=64)
    parser.add_argument("--prompt", default="The for statement is used to")
    parser.add_argument("--max-length", type=positive, default=48, help="of the generated text")
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--one-device", action="store_true", help="do not shard, to compare")
    arguments = parser.parse_args()
    try:
        arguments.text = read_text(arguments.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 or UTF-16 text: {error}")
    return arguments


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    is_wide = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    return path.read_text("utf-16" if is_wide else "utf-8-sig")


def shard() -> None:
    kd.use_virtual_devices(4)  # They are used where there is no accelerator.
    mesh = kd.DeviceMesh((-1,), ("fsdp",))
    keras.distribution.set_distribution(kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp"))


def windows(tokens: np.ndarray, length: int, count: int) -> np.ndarray:
    """Stretches of the text, from random places, each one token longer than `length`."""
    if len(tokens) <= length:
        raise SystemExit(f"The text has {len(tokens)} tokens, and needs more than {length}.")
    starts = np.random.default_rng(0).integers(0, len(tokens) - length, count)
    return tokens[starts[:, None] + np.arange(length + 1)]


def main() -> None:
    arguments = parse_arguments()
    if not arguments.one_device:
        shard()
    import keras_hub  # It starts the backend, which fixes the number of virtual devices.

    keras.utils.set_random_seed(0)
    dropout = {"dropout": 0.0} if arguments.no_dropout else {}
    backbone = keras_hub.models.GPT2Backbone.from_preset(arguments.preset, **dropout)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(arguments.preset)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(keras.optimizers.Adam(5e-5), sampler="greedy")
    kd.summary(model)

    tokens = np.asarray(preprocessor.tokenizer(arguments.text), "int32")
    text = windows(tokens, arguments.sequence_length, arguments.steps * arguments.batch_size)
    x = {"token_ids": text[:, :-1], "padding_mask": np.ones_like(text[:, :-1])}

    def sample(title: str) -> None:
        model.preprocessor = preprocessor
        generated = model.generate(arguments.prompt, max_length=arguments.max_length)
        model.preprocessor = None
        print(textwrap.fill(f"{title}: {' '.join(generated.split())}", 100), flush=True)

    sample("Before")
    losses = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: losses.append((step, float(logs["loss"])))
    )
    verbose = int(sys.stdout.isatty())  # In a file, the progress bar takes a line for each step.
    model.fit(
        x, text[:, 1:], arguments.batch_size, shuffle=False, verbose=verbose, callbacks=[record]
    )
    print(textwrap.fill(" ".join(["Losses:", *(f"{x:.5f}" for _, x in sorted(losses))]), 100))
    sample("Generated")


if __name__ == "__main__":
    main()
