"""Fine-tunes a Llama on one long document for each step, which all devices share.

KERAS_BACKEND=jax python examples/finetune_long_context.py --preset llama3_8b_en --length 131072

With no preset it makes a tiny model that reads bytes, and runs on virtual devices.
"""

import argparse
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
    parser.add_argument("--preset", help="of a KerasHub language model")
    parser.add_argument("--length", type=positive, default=4096, help="tokens in a document")
    parser.add_argument("--steps", type=positive, default=10)
    return parser.parse_args()


def model_and_tokens(preset: str | None, text: str) -> tuple[keras.Model, np.ndarray]:
    from keras_hub import models  # It starts the backend, which fixes the number of devices.

    if preset is None:
        backbone = models.LlamaBackbone(256, 1, 4, 32, 64, 2)
        model = models.LlamaCausalLM(backbone, preprocessor=None)
        model.compile(keras.optimizers.AdamW(1e-2))
        return model, np.array(list(text.encode()), "int32")
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = models.CausalLM.from_preset(preset, dtype="mixed_bfloat16")
    model.compile(keras.optimizers.AdamW(1e-5))
    tokenizer, model.preprocessor = model.preprocessor.tokenizer, None
    return model, np.asarray(tokenizer(text), "int32")


def main() -> None:
    arguments = parse_arguments()
    kd.use_virtual_devices(4)  # They are used where there is no accelerator.
    mesh = kd.DeviceMesh((1, -1), ("fsdp", "context"))
    keras.distribution.set_distribution(
        kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp", context_axis="context")
    )

    keras.utils.set_random_seed(0)
    # Python's language reference, repeated if it is too short.
    model, tokens = model_and_tokens(arguments.preset, "\n".join(topics.values()))
    text = np.resize(tokens, (arguments.steps, arguments.length + 1))
    x = {"token_ids": text[:, :-1], "padding_mask": np.ones_like(text[:, :-1])}

    show = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: print(
            f"Step {step + 1}: mean loss {logs['loss']:.4f}"
        )
    )
    model.fit(x, text[:, 1:], batch_size=1, shuffle=False, verbose=0, callbacks=[show])
    kd.summary(model)


if __name__ == "__main__":
    main()
