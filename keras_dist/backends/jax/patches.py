"""JAX's rows of the table of patches."""

import logging
import sys

from keras_dist import compat
from keras_dist.backends.jax import arrays, compiler, gpus, trainer, trainer_state
from keras_dist.backends.jax.kernels import convolutions, extremes
from keras_dist.backends.jax.kernels.cross_entropy import sparse_crossentropy
from keras_dist.backends.jax.processes import PROCESSES, cache_key, gloo_on_loopback
from keras_dist.compat import targets
from keras_dist.compat.patching import Patch

_CUDNN_CHECKS = "check_cudnn_version check_compute_capability is_cuda_compute_capability_equal"

PATCHES = [
    Patch(targets.PLACE_JAX_BATCH, trainer.place_batch, "Batches differ in their rows."),
    Patch(targets.READ_JAX_STATE, trainer_state.get_state, "A failed step must lose nothing."),
    Patch(targets.SYNC_JAX_STATE, trainer_state.sync_uninterrupted, "Nor must Ctrl-C."),
    Patch(
        [f"{targets.TRAINER}.{name}" for name in (compat.JAX_STATE, compat.JAX_STATE_IS_SYNCED)],
        trainer_state.PerCall,
        "Threads that predict would overwrite each other's state.",
        action="add",
    ),
    Patch(
        [f"{targets.TRAINER}.predict", f"{targets.TRAINER}.predict_on_batch"],
        trainer_state.with_private_state,
        "Gives each call that state.",
    ),
    Patch(
        "jax:jit",
        compiler.jit,
        "KerasHub compiles `generate` itself, and takes no compiler options.",
        when=lambda: "keras_hub" in sys.modules,
    ),
    Patch(targets.SPARSE_CROSSENTROPY, sparse_crossentropy, "Keras one-hot encodes the labels."),
    Patch(
        ["jax.lax:conv_general_dilated", "jax.lax:conv_transpose"],
        convolutions.convolve,
        "The partitioner counts replicas twice in a kernel's gradient.",
        when=convolutions.has_fault,
    ),
    Patch("jax.numpy:correlate", convolutions.correlate, "The same fault.", convolutions.has_fault),
    Patch(
        "jax._src.interpreters.mlir:_platform_specific_lowerings",
        extremes.with_rules_for_cpus,
        "A maximum across CPUs drops NaN.",
        action="replace",
        optional=logging.WARNING,
    ),
    Patch(
        [f"jax._src.cudnn.fused_attention_stablehlo:{name}" for name in _CUDNN_CHECKS.split()],
        gpus.answer_check,
        "They ask the process's own GPU, which a dry run does not have.",
        optional=logging.DEBUG,
    ),
    Patch(
        "jax._src.array:ArrayImpl.__array__",
        arrays.convert_to_numpy,
        "Keras and users convert results, which JAX refuses across processes.",
        when=lambda: PROCESSES.count() > 1,
        optional=logging.DEBUG,
    ),
    Patch(
        "jax._src.array:ArrayImpl.__reduce__",
        arrays.pickle,
        "JAX refuses to pickle an array that spans processes.",
        when=lambda: PROCESSES.count() > 1,
        optional=logging.DEBUG,
    ),
    Patch(
        "jax._src.compiler:_get_cache_key",
        cache_key,
        "On CPUs, a cached program deadlocks with a peer's that was just compiled.",
        when=lambda: PROCESSES.count() > 1,
        optional=logging.DEBUG,
    ),
    Patch(
        "jax._src.lib:_jax.make_gloo_tcp_collectives",
        gloo_on_loopback,
        "CPUs of a local job would talk over the host's outer interface.",
        when=lambda: PROCESSES.is_loopback,
        optional=logging.WARNING,
    ),
]
