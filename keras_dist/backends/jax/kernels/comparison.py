"""Comparing a kernel with the plain formula on a device, also while a step is being traced."""

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import shardings
from keras_dist.core.types import Device, Function, Nested, Tensor

_TOLERANCES = {"bfloat16": 0.03, "float16": 0.01, "float32": 0.03}
"""Of an error's norm over the result's. A TPU multiplies float32 in bfloat16 by default."""
_WORST_OVER_TYPICAL = 4
"""No single entry may be further off than this many tolerances of the largest entry."""


def fault_of(
    kernel: Function, formula: Function, inputs: Nested, device: Device, dtype: str
) -> str | None:
    """Both functions give a dict of named results. The formula gets its inputs in float32.

    For a device that only compiles, the kernel is lowered and nothing is compared.
    """
    on_device = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("one",)), jax.P())
    with jax.core.eval_context():
        try:
            if not shardings.can_run(device):
                shapes = jax.tree.map(
                    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_device), inputs
                )
                jax.jit(kernel).lower(*shapes)
                return None
            actual = jax.device_get(jax.jit(kernel)(*jax.device_put(inputs, on_device)))
        except Exception as error:  # noqa: BLE001  Whatever a library raises, the next path serves.
            return f"it failed with {type(error).__name__}: {str(error).strip()[:300]}"
        with jax.default_matmul_precision("highest"):
            wide = jax.device_put(jax.tree.map(_widened, inputs), on_device)
            expected = jax.device_get(jax.jit(formula)(*wide))
    for name, right in expected.items():
        difference, tolerance = _widened(actual[name]) - right, _TOLERANCES[dtype]
        typical = np.linalg.norm(difference) / np.linalg.norm(right)
        worst = np.abs(difference).max() / np.abs(right).max()
        if not (typical <= tolerance and worst <= _WORST_OVER_TYPICAL * tolerance):
            return f"its {name} is off by {typical:.1%}, and by {worst:.1%} at worst"
    return None


def _widened(x: Tensor) -> Tensor:
    return x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) else x
