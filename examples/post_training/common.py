"""What the post-training examples share: the mesh, SmolLM2, made-up chats, backups and export."""

import argparse
import json
import shutil
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
from tokenizers import Tokenizer

import keras_dist as kd

HELD_OUT = 8
_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


class Job:
    """Reads the command line, and sets the distribution."""

    def __init__(self, description: str, microbatches: int = 1, can_quantize: bool = False) -> None:
        parser = argparse.ArgumentParser(description=description.splitlines()[0])
        parser.add_argument("folder", type=Path, help="for the backups, and then the export")
        parser.add_argument(
            "--model",
            default="HuggingFaceTB/SmolLM2-135M-Instruct",
            help="a Llama in Hugging Face's format: its name there, or a folder",
        )
        parser.add_argument("--steps", type=positive, default=8)
        parser.add_argument("--backup-every", type=positive, default=4, metavar="STEPS")
        if can_quantize:
            parser.add_argument("--quantize", choices=["int4", "int8", "none"], default="int4")
        self.arguments = parser.parse_args()
        self.steps, self.source = self.arguments.steps, Path(self.arguments.model)
        if not self.source.is_dir():
            name = self.arguments.model
            self.source = Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
        self.config = json.loads((self.source / "config.json").read_bytes())
        self.tokenizer = Tokenizer.from_file(str(self.source / "tokenizer.json"))

        kd.use_virtual_devices(2)  # They are used where there is no accelerator.
        mesh = kd.DeviceMesh((-1,), ("fsdp",))
        keras.distribution.set_distribution(
            kd.FullyShardedDataParallel(
                mesh, batch_dim_name="fsdp", microbatches=microbatches, fused_loss=True
            )
        )
        self.rows = 2 * mesh.devices.size * microbatches
        keras.utils.set_random_seed(0)

    def load(self, **changes: int) -> keras.Model:
        # KerasHub starts the backend, which fixes the number of virtual devices.
        from keras_hub.models import Llama3Backbone, Llama3CausalLM

        backbone = Llama3Backbone.from_preset(
            str(self.source),
            dtype="float32",
            layer_norm_epsilon=self.config["rms_norm_eps"],  # KerasHub 0.32 does not read it.
            **changes,
        )
        return Llama3CausalLM(backbone, preprocessor=None)

    def chat(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        """Returns a chat's tokens, and a weight for each that is 1 only in the answer."""
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, reply = (self.tokenizer.encode(x).ids for x in (prompt, f"{answer}<|im_end|>"))
        return prompt + reply, [0] * len(prompt) + [1] * len(reply)

    def packed_chats(self, length: int) -> list[tuple]:
        """Returns the rows to train on and the held-out ones, weighted on the answers alone."""
        chats = [self.chat(ask, short) for ask, short, _ in sums(5 * self.rows * self.steps)]
        parts = (zip(*own, strict=True) for own in (chats[HELD_OUT:], chats[:HELD_OUT]))
        return [kd.pack(documents, length, weights=weights) for documents, weights in parts]

    def fit(self, model: keras.Model, train: tuple, held_out: tuple, measure: str) -> None:
        """Trains from the last backup on, and prints the held-out loss before and after."""

        def show(when: str) -> None:
            loss = model.test_on_batch(*held_out, return_dict=True)["loss"]
            print(f"{when}: held-out {measure} {loss:.4f}", flush=True)

        backup = keras.callbacks.BackupAndRestore(
            str(self.arguments.folder / "backup"), self.arguments.backup_every
        )
        progress = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda step, logs: print(
                f"Step {step + 1}: mean loss {logs['loss']:.4f}", flush=True
            )
        )
        x, y, weights = keras.tree.map_structure(lambda a: a[: self.rows * self.steps], train)
        show("Before")
        options = {"shuffle": False, "verbose": 0, "callbacks": [backup, progress]}
        model.fit(x, y, self.rows, sample_weight=weights, **options)
        model.reset_metrics()
        show("After")

    def export(self, model: keras.Model) -> None:
        folder = self.arguments.folder / "export"
        model.export_to_transformers(str(folder))
        if kd.process_id() == 0:
            # KerasHub's own export of the tokenizer would lose the chat template.
            for path in self.source.glob("tokenizer*.json"):
                shutil.copyfile(path, folder / path.name)
            exported = json.loads((folder / "config.json").read_bytes())
            (folder / "config.json").write_text(json.dumps(self.config | exported, indent=2))
            print(f"Open it with transformers' from_pretrained({str(folder)!r}).")


def sums(count: int) -> list[tuple[str, str, str]]:
    """Returns questions, each with a short answer and a wordy one. The first never recur."""
    numbers = np.random.default_rng(0).permutation(10_000)
    numbers = [*numbers[:HELD_OUT], *np.resize(numbers[HELD_OUT:], count)]
    return [
        (f"Add {a} and {b}.", f"Total: {a + b}", f"The sum of {a} and {b} is {a + b}.")
        for a, b in (divmod(number, 100) for number in numbers)
    ]
