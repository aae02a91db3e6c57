"""JAX's rows of the patch table."""

import sys
from logging import DEBUG, WARNING

from keras_dist import compat
from keras_dist.backends.jax import (
    arrays,
    compilation_cache,
    compiler,
    gpus,
    traces,
    trainer,
    trainer_state,
)
from keras_dist.backends.jax.kernels import convolutions, extremes, scatters
from keras_dist.backends.jax.kernels.cross_entropy import sparse_crossentropy
from keras_dist.backends.jax.processes import PROCESSES, gloo_on_loopback
from keras_dist.compat import targets
from keras_dist.compat.patch import Patch
from keras_dist.runtime.trace import current_trace

_STATE = [f"{targets.TRAINER}.{name}" for name in (compat.JAX_STATE, compat.JAX_STATE_IS_SYNCED)]
_GPU_CHECKS = (
    "check_cudnn_version() check_compute_capability(capability) "
    "is_cuda_compute_capability_equal(capability)"
).split()


def _has_peers() -> bool:
    return PROCESSES.count() > 1


# fmt: off
PATCHES = [
    Patch(targets.PLACE_JAX_BATCH, trainer.place_batch, "Lays out each batch by its own shape."),
    Patch(targets.READ_JAX_STATE, trainer_state.get_state, "A failed step must lose no weights."),
    Patch(targets.SYNC_JAX_STATE, trainer_state.sync_uninterrupted,
          "Ctrl-C must not leave only some variables with the last step's values."),
    Patch(_STATE, trainer_state.PerCall, "Threads that predict would overwrite each other's state.",
          action="add"),
    Patch(targets.PREDICT, trainer_state.with_private_state, "Each prediction gets its own state."),
    Patch("jax:jit", compiler.jit, "KerasHub compiles `generate` itself, and would gather.",
          when=lambda: "keras_hub" in sys.modules),
    Patch(["jax:vjp", "jax._src.api:vjp(fun)"], traces.vjp,
          "A step in microbatches that clips its gradients must get the whole batch's.",
          applies=lambda _: current_trace().derivatives),
    Patch(targets.SPARSE_CROSSENTROPY, sparse_crossentropy,
          "Keras one-hot encodes the labels, in a tensor as large as the logits."),
    Patch(["jax.lax:conv_general_dilated", "jax.lax:conv_transpose"], convolutions.convolve,
          "XLA counts replicas twice in a convolution's gradient.", when=convolutions.has_fault),
    Patch("jax.numpy:correlate", convolutions.correlate,
          "XLA counts replicas twice in a correlation's gradient.", when=convolutions.has_fault),
    Patch("jax._src.lax.slicing:scatter_add(operand, scatter_indices)",
          scatters.with_signed_indices,
          "XLA aborts on the gradient of a sort if the batch does not divide evenly.",
          applies=lambda _: current_trace().allows_uneven_shards, optional=WARNING),
    Patch("jax._src.interpreters.mlir:_platform_specific_lowerings", extremes.with_rules_for_cpus,
          "A maximum across CPUs drops NaN.", action="replace", optional=WARNING),
    Patch([f"jax._src.cudnn.fused_attention_stablehlo:{x}" for x in _GPU_CHECKS], gpus.answer_check,
          "cuDNN's checks ask the process's own GPU, which a dry run lacks.", optional=DEBUG),
    Patch("jax._src.array:ArrayImpl.__array__(self, dtype)", arrays.convert_to_numpy,
          "JAX refuses to give NumPy an array that spans processes.", _has_peers, optional=DEBUG),
    Patch("jax._src.array:ArrayImpl.__reduce__(self)", arrays.pickle,
          "JAX refuses to pickle an array that spans processes.", _has_peers, optional=DEBUG),
    Patch("jax._src.compiler:_get_cache_key(options, backend, computation, devices)",
          compilation_cache.key, "On CPUs, a cached program deadlocks with a peer's new one.",
          _has_peers, optional=DEBUG),
    Patch("jax._src.compiler:_cache_read(module_name, cache_key)", compilation_cache.read,
          "On CPUs, a cached program runs a loop's collectives out of order, and deadlocks.",
          compilation_cache.forgets_order, optional=WARNING),
    Patch("jax._src.lib:_jax.make_gloo_tcp_collectives", gloo_on_loopback,
          "The CPUs of a local job would talk over the host's outer interface.",
          when=lambda: PROCESSES.is_loopback, optional=WARNING),
]
# fmt: on
