"""Comparing a kernel with the plain formula on a device, also while a step is being traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import gpus, shardings
from keras_dist.core.types import Device, Function, Nested, Tensor

_TOLERANCES = {"bfloat16": 0.03, "float16": 0.01, "float32": 0.03}
"""Limits on the relative error norm. A TPU multiplies float32 in bfloat16 by default."""
_WORST_OVER_TYPICAL = 4
"""The limit on one entry's error, in tolerances, relative to the largest entry."""
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""A trial runs once, and tuning its matmuls would take most of its time."""


def fault_of(
    kernel: Function, formula: Function, inputs: Nested, device: Device, dtype: str
) -> str | None:
    """Returns how `kernel` fails or differs from `formula` in float32, or None if they agree.

    Both return a dict of named results. On a compile-only device, the kernel is only lowered.
    """
    on_device = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("one",)), jax.P())
    # A step calls kernels in a region, and Pallas lowers some only there.
    mesh, whole = on_device.mesh, on_device.spec
    kernel = jax.shard_map(kernel, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    jit = functools.partial(jax.jit, compiler_options=_UNTUNED if gpus.is_nvidia(device) else None)
    with jax.core.eval_context():
        try:
            if not shardings.can_run(device):
                shapes = jax.tree.map(
                    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_device), inputs
                )
                jax.jit(kernel).lower(*shapes)
                return None
            actual = jax.device_get(jit(kernel)(*jax.device_put(inputs, on_device)))
        except Exception as error:  # noqa: BLE001  Any failure means another path is used.
            return f"it failed with {type(error).__name__}: {str(error).strip()[:300]}"
        with jax.default_matmul_precision("highest"):
            wide = jax.device_put(jax.tree.map(_widened, inputs), on_device)
            expected = jax.device_get(jit(formula)(*wide))
    for name, right in expected.items():
        difference, tolerance = _widened(actual[name]) - right, _TOLERANCES[dtype]
        typical = np.linalg.norm(difference) / np.linalg.norm(right)
        worst = np.abs(difference).max() / np.abs(right).max()
        if not (typical <= tolerance and worst <= _WORST_OVER_TYPICAL * tolerance):
            return f"its {name} is off by {typical:.1%}, and by {worst:.1%} at worst"
    return None


def _widened(x: Tensor) -> Tensor:
    return x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) else x
