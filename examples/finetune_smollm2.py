"""Fine-tunes SmolLM2-135M within a memory limit, and saves a preset that needs no keras-dist.

KERAS_BACKEND=jax python examples/finetune_smollm2.py FOLDER

Stop it at any time. The same command then goes on from the last backup.
"""

import argparse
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
    parser.add_argument("folder", type=Path, help="for the backups, and then the preset")
    parser.add_argument("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--backup-every", type=positive, default=5, metavar="STEPS")
    parser.add_argument("--sequence-length", type=positive, default=256)
    parser.add_argument("--memory-limit", default="800MiB", help="for each device")
    return parser.parse_args()


def save_preset(model: keras.Model, preprocessor: keras.Layer, folder: str) -> None:
    """KerasHub 0.32 leaves two things out of a Llama's preset, which then does not open."""
    from keras_hub.models import Qwen3Tokenizer

    config = model.backbone.get_config() | {"tie_word_embeddings": True}
    model.backbone.get_config = config.copy
    # Llama's tokenizer would lose its special tokens. Qwen's has those of SmolLM2.
    own = preprocessor.tokenizer
    tokenizer = Qwen3Tokenizer(own.vocabulary, own.merges)
    model.preprocessor = type(preprocessor)(tokenizer, add_start_token=False)
    model.save_to_preset(folder)
    print(f"Open it with keras_hub.models.CausalLM.from_preset({folder!r}).")


def main() -> None:
    arguments = parse_arguments()
    kd.use_virtual_devices(4)  # They are used where there is no accelerator.
    mesh = kd.DeviceMesh((-1,), ("fsdp",))
    keras.distribution.set_distribution(
        kd.FullyShardedDataParallel(
            mesh, batch_dim_name="fsdp", memory_limit=arguments.memory_limit
        )
    )
    import keras_hub  # It starts the backend, which fixes the number of virtual devices.

    keras.utils.set_random_seed(0)
    model = keras_hub.models.CausalLM.from_preset(arguments.preset, dtype="float32")
    model.compile(keras.optimizers.AdamW(5e-5), sampler="greedy")
    preprocessor, model.preprocessor = model.preprocessor, None

    # Stretches of Python's language reference, one for each device in each step.
    tokens = np.asarray(preprocessor.tokenizer("\n".join(topics.values())), "int32")
    rows, length = mesh.devices.size, arguments.sequence_length
    starts = np.random.default_rng(0).integers(0, len(tokens) - length, rows * arguments.steps)
    text = tokens[starts[:, None] + np.arange(length + 1)]
    x = {"token_ids": text[:, :-1], "padding_mask": np.ones_like(text[:, :-1])}

    backup = keras.callbacks.BackupAndRestore(
        str(arguments.folder / "backup"), arguments.backup_every
    )
    show = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: print(
            f"Step {step + 1}: mean loss {logs['loss']:.4f}", flush=True
        )
    )
    model.fit(x, text[:, 1:], rows, shuffle=False, verbose=0, callbacks=[backup, show])
    kd.summary(model)

    save_preset(model, preprocessor, str(arguments.folder / "preset"))


if __name__ == "__main__":
    main()
