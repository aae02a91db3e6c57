"""Distills SmolLM2 into a model that starts as its first quarter of blocks.

KERAS_BACKEND=jax python examples/post_training/distillation.py FOLDER
"""

from pydoc_data.topics import topics

import keras
import numpy as np
from common import HELD_OUT, Job
from keras import ops

import keras_dist as kd

LENGTH, TEMPERATURE = 64, 2.0


class Distiller(keras.Model):
    def __init__(self, student: keras.Model, teacher: keras.Model) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.teacher.trainable, self.built = False, True

    def call(self, x: dict):
        return self.student(x)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        divergence = kd.ops.kl_divergence(self.teacher(x), y_pred, TEMPERATURE)
        return TEMPERATURE**2 * ops.mean(divergence)


def main() -> None:
    job = Job(__doc__)
    student = job.load(num_layers=max(1, job.config["num_hidden_layers"] // 4))
    model = Distiller(student, job.load())
    model.compile(keras.optimizers.AdamW(3e-4))

    # Stretches of Python's language reference.
    tokens = np.asarray(job.tokenizer.encode("\n".join(topics.values())).ids, "int32")
    text = np.random.default_rng(0).permutation(np.resize(tokens, (len(tokens) // LENGTH, LENGTH)))

    def rows(text: np.ndarray) -> tuple:
        return {"token_ids": text, "padding_mask": np.ones_like(text)}, text, np.ones(len(text))

    job.fit(model, rows(text[HELD_OUT:]), rows(text[:HELD_OUT]), "divergence")
    job.export(student)


if __name__ == "__main__":
    main()
