"""Teaches a small Llama to count by GRPO. It trains under FSDP, and samples under a tensor axis.

KERAS_BACKEND=jax python examples/post_training/grpo.py
"""

import argparse

import keras
import numpy as np
from keras import ops

import keras_dist as kd

DIGITS, LENGTH, PROMPTS, GROUP = 8, 6, 8, 8


def reward(tokens: np.ndarray) -> np.ndarray:
    """The share of each row's new tokens that count on by one, with 0 after the last digit."""
    return np.mean(tokens[:, 1:] == (tokens[:, :-1] + 1) % DIGITS, axis=1)


def policy_gradient(tokens, logits):
    """Keras weighs each token by its advantage. Samples are used once, so no ratio is clipped."""
    return -kd.ops.token_log_probs(logits, ops.cast(tokens, "int32"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    kd.use_virtual_devices(2)  # They are used where there is no accelerator.
    import keras_hub  # It starts the backend, which fixes the number of virtual devices.

    def build(mesh_shape: tuple[int, int]) -> keras.Model:
        mesh = kd.DeviceMesh(mesh_shape, ("fsdp", "tensor"))
        with kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", tensor_axis="tensor").scope():
            backbone = keras_hub.models.LlamaBackbone(DIGITS, 1, 8, 64, 128, 8)
            return keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)

    keras.utils.set_random_seed(0)
    policy, actor = build((-1, 1)), build((1, -1))
    policy.compile(keras.optimizers.Adam(0.003), policy_gradient, weighted_metrics=None)
    actor.compile(sampler=keras_hub.samplers.RandomSampler(seed=0))

    for step in range(1, steps + 1):
        kd.copy_weights(policy, actor)
        prompts = np.zeros((PROMPTS * GROUP, LENGTH), "int32")
        prompts[:, 0] = np.random.randint(DIGITS, size=PROMPTS).repeat(GROUP)
        is_prompt = np.tile(np.arange(LENGTH) == 0, (len(prompts), 1))
        given = {"token_ids": prompts, "padding_mask": is_prompt}
        tokens = actor.generate(given, stop_token_ids=None)["token_ids"]

        # A sample's advantage is its reward, relative to the others for the same prompt.
        rewards = reward(tokens).reshape(PROMPTS, GROUP)
        spread = rewards.std(1, keepdims=True) + 1e-4
        advantages = (rewards - rewards.mean(1, keepdims=True)) / spread
        x = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, :-1])}
        policy.train_on_batch(x, tokens[:, 1:], advantages.reshape(-1, 1).repeat(LENGTH - 1, 1))
        if step == 1 or step % 10 == 0:
            print(f"Step {step}: mean reward {rewards.mean():.2f}", flush=True)


if __name__ == "__main__":
    main()
