"""Tunes SmolLM2 on packed chats, with a loss on the answers alone.

KERAS_BACKEND=jax python examples/post_training/chats.py FOLDER
"""

import keras
from common import Job

import keras_dist as kd

LENGTH = 96


def main() -> None:
    job = Job(__doc__, microbatches=2)
    model = job.load()
    packed = kd.packed(model)
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    packed.compile(keras.optimizers.AdamW(5e-5), loss)
    job.fit(packed, *job.packed_chats(LENGTH), "loss of the answers")
    job.export(model)


if __name__ == "__main__":
    main()
