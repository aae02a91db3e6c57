"""Quantizing on load and 8-bit AdamW, in real runs with pretrained models, which it downloads."""

import argparse
import contextlib

from benchmarks import measure
from benchmarks.checkpoints import measured

_SMOLLM2, _GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "hf://distilbert/distilgpt2"
_STEPS, _ROWS, _LENGTH = 200, 2, 64


def _shard(devices):
    import keras

    import keras_dist as kd

    kd.use_virtual_devices(devices)
    mesh = kd.DeviceMesh((-1,), ("fsdp",))
    keras.distribution.set_distribution(kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp"))


def loaded(on_load):
    """Virtual devices live in the process's memory, so its growth covers them and the host."""
    _shard(2)
    import huggingface_hub
    import numpy as np
    from keras_hub.models import Llama3Backbone

    import keras_dist as kd

    folder = huggingface_hub.snapshot_download(_SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    models = []

    def load():
        with kd.quantize_on_load("int4") if on_load else contextlib.nullcontext():
            models.append(Llama3Backbone.from_preset(folder, dtype="float32"))
        if not on_load:
            models[0].quantize("int4")

    _, growth = measured(load, mapped_files=False)  # The file is only mapped.
    held = sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in models[0].weights)
    largest = 4 * models[0].vocabulary_size * models[0].hidden_dim
    return [f"{x:.0f}" for x in (growth, held / 2**20, (held + 2 * largest) / 2**20)]


def tuned(name):
    """Returns the mean loss of the last 20 steps, and the bytes of the optimizer's state."""
    _shard(1)
    import keras
    import numpy as np
    from keras_hub import models

    import keras_dist as kd
    from examples.finetune_gpt2 import read_text, windows

    model = models.GPT2CausalLM(models.GPT2Backbone.from_preset(_GPT2, dropout=0.0), None)
    kind = keras.optimizers.AdamW if name == "AdamW" else kd.optimizers.AdamW8bit
    model.compile(kind(5e-5), weighted_metrics=None)
    tokens = np.asarray(models.GPT2Tokenizer.from_preset(_GPT2)(read_text(None)), "int32")
    text = windows(tokens, _LENGTH, _STEPS * _ROWS).reshape(_STEPS, _ROWS, -1)
    losses = []
    for x in text:
        model.reset_metrics()
        inputs = {"token_ids": x[:, :-1], "padding_mask": np.ones_like(x[:, 1:])}
        losses.append(model.train_on_batch(inputs, x[:, 1:], return_dict=True)["loss"])
    state = sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in model.optimizer.variables)
    return [f"{np.mean(losses[:20]):.4f}", f"{np.mean(losses[-20:]):.4f}", f"{state / 2**20:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["loading", "tuning"])
    parser.add_argument("--backend", choices=["jax", "tensorflow"], default="jax")
    only, backend = parser.parse_args().only, parser.parse_args().backend
    if only != "tuning":
        ways = {"Loading, then quantize": False, "quantize_on_load": True}
        rows = ([x, *measure.in_process(loaded, backend, on_load=own)] for x, own in ways.items())
        measure.print_table(["Way", "Growth, MiB", "Model", "With two float tables"], rows)
    if only != "loading":
        rows = ([x, *measure.in_process(tuned, backend, name=x)] for x in ("AdamW", "AdamW8bit"))
        measure.print_table(["Optimizer", "First 20 steps", "Last 20", "State, MiB"], rows)


if __name__ == "__main__":
    main()
