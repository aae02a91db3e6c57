"""Teaches SmolLM2 to prefer short answers, by direct preference optimization.

KERAS_BACKEND=jax python examples/post_training/dpo.py FOLDER
"""

import keras
import numpy as np
from common import HELD_OUT, Job, sums
from keras import ops

import keras_dist as kd

BETA = 0.1


class Preferences(keras.Model):
    """Each chosen answer's row is followed by the rejected one's."""

    def __init__(self, policy: keras.Model, reference: keras.Model) -> None:
        super().__init__()
        self.policy, self.reference = policy, reference
        self.reference.trainable, self.built = False, True

    def call(self, x: dict):
        return self.policy(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        gain = kd.ops.token_log_probs(y_pred, y) - kd.ops.token_log_probs(self.reference(x), y)
        rewards = BETA * ops.sum(gain * sample_weight, axis=1)
        return -ops.mean(ops.log_sigmoid(rewards[::2] - rewards[1::2]))


def main() -> None:
    job = Job(__doc__)
    model = Preferences(job.load(), job.load())
    model.compile(keras.optimizers.AdamW(1e-5))
    pairs = sums(job.rows * job.steps // 2)
    chats = [job.chat(question, answer) for question, *answers in pairs for answer in answers]
    tokens, weights = (
        keras.utils.pad_sequences(own, padding="post") for own in zip(*chats, strict=True)
    )
    x = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, :-1])}
    data = x, tokens[:, 1:], weights[:, 1:].astype("float32")

    def part(rows: slice) -> tuple:
        return keras.tree.map_structure(lambda a: a[rows], data)

    job.fit(model, part(slice(2 * HELD_OUT, None)), part(slice(2 * HELD_OUT)), "DPO loss")
    job.export(model.policy)


if __name__ == "__main__":
    main()
