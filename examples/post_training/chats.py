"""Tunes SmolLM2 on packed chats, with a loss on the answers alone.

KERAS_BACKEND=jax python examples/post_training/chats.py FOLDER
"""

import keras
from common import HELD_OUT, Job, sums

import keras_dist as kd

LENGTH = 96


def main() -> None:
    job = Job(__doc__, microbatches=2)
    model = job.load()
    chats = [job.chat(question, short) for question, short, _ in sums(5 * job.rows * job.steps)]

    def rows(chats: list) -> tuple:
        documents, weights = zip(*chats, strict=True)
        return kd.pack(documents, LENGTH, weights=weights)

    packed = kd.packed(model)
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    packed.compile(keras.optimizers.AdamW(5e-5), loss)
    job.fit(packed, rows(chats[HELD_OUT:]), rows(chats[:HELD_OUT]), "loss of the answers")
    job.export(model)


if __name__ == "__main__":
    main()
