"""Fine-tunes distilgpt2 on a 2x2 mesh: data parallel on one axis, tensor parallel on the other.

KERAS_BACKEND=jax python examples/finetune_gpt2.py [text file]
KERAS_BACKEND=tensorflow python examples/finetune_gpt2.py [text file]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np

import keras_dist as kd

RULES = {
    # The vocabulary's size, 50257, is odd, so the table is split along its width.
    "token_embedding/embeddings": (None, "model"),
    ".*/(query|key|value)/kernel": (None, "model", None),
    ".*/(query|key|value)/bias": ("model", None),
    ".*/attention_output/kernel": ("model", None, None),
    ".*/feedforward_intermediate_dense/kernel": (None, "model"),
    ".*/feedforward_intermediate_dense/bias": ("model",),
    ".*/feedforward_output_dense/kernel": ("model", None),
    "embeddings_add/output": ("batch", None, None),
}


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
    kd.use_virtual_devices(4)
    # Accelerators come first, if there are enough of them.
    devices = kd.list_devices() if len(kd.list_devices()) >= 4 else kd.list_devices("cpu")
    mesh = kd.DeviceMesh((2, 2), ("batch", "model"), devices[:4])
    layout_map = kd.LayoutMap(mesh)
    layout_map.update(RULES)
    keras.distribution.set_distribution(kd.ModelParallel(mesh, layout_map, batch_dim_name="batch"))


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
    losses = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: losses.append((step, float(logs["loss"])))
    )
    model.fit(x, text[:, 1:], arguments.batch_size, shuffle=False, callbacks=[record])
    print("Losses:", *(f"{loss:.5f}" for _, loss in sorted(losses)))

    model.preprocessor = preprocessor
    print("Generated:", model.generate(arguments.prompt, max_length=arguments.max_length))


if __name__ == "__main__":
    main()
