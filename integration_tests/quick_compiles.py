"""Most programs of the tests run once, so time spent on their machine code is wasted."""

import importlib.metadata

_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def compile_quickly(environment):
    environment.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # XLA aborts on a flag that it does not know, as it would in TensorFlow or in a later JAX.
    is_for_jax = environment.get("KERAS_BACKEND") == "jax"
    if is_for_jax and importlib.metadata.version("jaxlib").startswith("0.10."):
        environment["XLA_FLAGS"] = f"{_FLAGS} {environment.get('XLA_FLAGS', '')}"
