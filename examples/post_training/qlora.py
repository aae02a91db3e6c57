"""Tunes SmolLM2 by QLoRA: int4 weights that are quantized as they load, and float adapters.

KERAS_BACKEND=jax python examples/post_training/qlora.py FOLDER
"""

import contextlib

import keras
from common import Job

import keras_dist as kd

LENGTH, RANK = 96, 8


def main() -> None:
    job = Job(__doc__, can_quantize=True)
    mode = job.arguments.quantize
    with kd.quantize_on_load(mode) if mode != "none" else contextlib.nullcontext():
        model = job.load()
    model.backbone.enable_lora(RANK)
    packed = kd.packed(model)
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    packed.compile(kd.optimizers.AdamW8bit(2e-3), loss)
    job.fit(packed, *job.packed_chats(LENGTH), "loss of the answers")
    model.backbone.save_lora_weights(str(job.arguments.folder / "tuned.lora.h5"))


if __name__ == "__main__":
    main()
