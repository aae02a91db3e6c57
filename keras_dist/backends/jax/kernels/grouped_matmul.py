"""Choosing the kernel that multiplies consecutive groups of rows, each by its own matrix."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import gpus, shardings
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.comparison import fault_of
from keras_dist.backends.jax.kernels.megablox import Megablox
from keras_dist.backends.jax.kernels.ragged_dot import RaggedDot
from keras_dist.backends.kernels import Trusts
from keras_dist.core.mesh import Mesh
from keras_dist.core.types import Device, Function, Nested, Tensor

_SIZES = (130, 0, 7, 300, 75)


class GroupedMatmul(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, rows: Tensor, matrices: Tensor, sizes: Tensor, share: float) -> Tensor:
        """Multiplies each group of rows by its matrix.

        `sizes` ends with an extra group, whose rows give zeros. `share` is the expected fraction of
        rows in the other groups.
        """


def kernel_for(device: Device, dtype: str) -> GroupedMatmul | None:
    if device.platform == "tpu":
        return Megablox() if dtype in ("bfloat16", "float32") else None
    is_recent = gpus.is_nvidia(device) and gpus.capability_of(device)[0] in (9, 10)
    is_half = dtype in ("bfloat16", "float16")
    return RaggedDot(device) if is_recent and is_half and tokamax_library.version() else None


def choose(mesh: Mesh, dtype: str, trusts: Trusts) -> GroupedMatmul | None:
    device = shardings.own_device(mesh)
    kernel = kernel_for(device, dtype)
    return kernel if kernel and trusts(GroupedTrial(kernel, device, dtype)) else None


@dataclass(frozen=True)
class GroupedTrial:
    """Tests a grouped matmul on uneven groups, an empty group and rows in no group."""

    kernel: GroupedMatmul
    device: Device
    dtype: str

    def __str__(self) -> str:
        return f"{self.kernel.name} grouped matmul ({self.dtype})"

    def fault(self) -> str | None:
        def by_formula(rows: Tensor, matrices: Tensor, *_: object) -> Tensor:
            groups = np.repeat(np.eye(len(_SIZES), len(matrices), dtype="float32"), _SIZES, 0)
            return jnp.einsum("rg,rk,gkn->rn", groups, rows, matrices)

        def with_gradients(multiply: Function) -> Function:
            def run(rows: Tensor, matrices: Tensor, sizes: Tensor, upstream: Tensor) -> Nested:
                result, pull_back = jax.vjp(lambda *x: multiply(*x, sizes, 1), rows, matrices)
                names = "result", "rows' gradient", "weights' gradient"
                return dict(zip(names, (result, *pull_back(upstream)), strict=True))

            return run

        random, count = np.random.default_rng(0), sum(_SIZES)
        shapes = (count, 256), (len(_SIZES) - 1, 256, 384), (count, 384)
        rows, matrices, upstream = (random.normal(size=x).astype(self.dtype) for x in shapes)
        inputs = rows, matrices, np.array(_SIZES, "int32"), upstream
        own, plain = with_gradients(self.kernel), with_gradients(by_formula)
        return fault_of(own, plain, inputs, self.device, self.dtype)
