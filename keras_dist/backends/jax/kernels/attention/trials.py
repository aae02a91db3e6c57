"""Running an attention kernel on a small input beside the plain formula, gradients included."""

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from keras_dist.backends.jax.kernels.attention.calls import Call, Kernel
from keras_dist.backends.jax.kernels.attention.fused import Fused
from keras_dist.backends.jax.kernels.attention.masks import Band
from keras_dist.backends.jax.kernels.attention.paths import ByFormula, ByKernel, Changes, Inputs
from keras_dist.backends.jax.kernels.comparison import fault_of
from keras_dist.backends.kernels import Problem, Term
from keras_dist.core.types import Nested, Tensor

_BATCH, _TOKENS, _GROUPS, WINDOW = 3, 384, 2, 150
_NAMES = "output", *(f"{x}'s gradient" for x in ("query", "key", "value", "sink", "bias"))


@dataclass(frozen=True)
class _Leaf:
    number: int

    def __call__(self, _: None, leaves: Sequence[Tensor]) -> Tensor:
        return leaves[self.number][..., 0]

    @property
    def leaf_numbers(self) -> frozenset[int]:
        return frozenset([self.number])


@dataclass(frozen=True)
class AttentionTrial:
    kernel: Kernel
    call: Call
    is_grouped: bool = True
    has_sink: bool = False
    bias_varies: tuple[bool, bool] = (False, True)
    """Whether the bias varies along the batch, and along the heads."""

    @classmethod
    def like(cls, kernel: Kernel, call: Call, changes: Changes, problem: Problem) -> Self:
        """Returns a layer's trial. Layers that differ only in length or scale share one."""
        band = Band(*(side and WINDOW for side in call.band))
        call = dataclasses.replace(call, band=band, scale=call.width**-0.5)
        leaves = list(problem.leaves)
        shape = jax.eval_shape(changes.bias, leaves).shape if changes.biases else (1, 1)
        bias_varies = shape[0] > 1, shape[1] > 1
        return cls(kernel, call, problem.is_grouped, problem.scores.has_sink, bias_varies)

    def __str__(self) -> str:
        call = self.call
        extras = {
            call.form: call.form != "band",
            "soft cap": call.soft_cap,
            "bias": call.bias_dtype,
            "dropout": call.has_dropout,
            "sink": self.has_sink,
        }
        widths = "/".join(map(str, dict.fromkeys((call.width, call.value_width))))
        parts = [call.dtype, f"heads of {widths}", str(call.band)]
        parts += [name for name, applies in extras.items() if applies]
        return f"{self.kernel.name} attention ({', '.join(parts)})"

    def fault(self) -> str | None:
        call = self.call
        biases = (Term(_Leaf(2)),) if call.bias_dtype else ()
        kept = _Leaf(1) if call.has_dropout else None
        zeroes = call.has_dropout or self.has_sink
        changes = Changes(call.scale, call.soft_cap, biases, (), _Leaf(0), -1e9, kept, zeroes)
        fused = Fused(changes, (ByKernel(changes, self.kernel, call),), call.form != "band", 1, "")

        def by_kernel(x: Inputs, upstream: Tensor) -> Nested:
            output, saved = fused.forward(x)
            return _named(output, fused.backward(saved, upstream)[0])

        def by_formula(x: Inputs, upstream: Tensor) -> Nested:
            plain = ByFormula(changes)
            return _named(plain.forward(x)[0], plain.backward(x, None, None, upstream))

        return fault_of(by_kernel, by_formula, self._inputs(), call.device, call.dtype)

    def _inputs(self) -> tuple[Inputs, np.ndarray]:
        call, random = self.call, np.random.default_rng(0)
        heads = _GROUPS * (2 if self.is_grouped else 1)

        def normal(*shape: int, dtype: str = call.dtype, spread: float = 1) -> np.ndarray:
            return (spread * random.normal(size=shape)).astype(dtype)

        # Scores must be large enough for a cap to matter, and the weights far from even.
        query = normal(_BATCH, _TOKENS, heads, call.width, spread=2)
        key, value = (normal(_BATCH, _TOKENS, _GROUPS, n) for n in (call.width, call.value_width))
        sink = normal(_BATCH, heads, _TOKENS, dtype="float32") + 4 if self.has_sink else None
        leaves = [self._mask(random), random.random((_BATCH, heads, _TOKENS, _TOKENS)) > 0.25]
        if call.bias_dtype:
            outer = np.where(self.bias_varies, (_BATCH, heads), 1)
            leaves.append(normal(*outer, _TOKENS, _TOKENS, dtype=call.bias_dtype))
        x = Inputs(query, key, value, sink, [leaf[..., None] for leaf in leaves])
        return x, normal(_BATCH, _TOKENS, heads, call.value_width)

    def _mask(self, random: np.random.Generator) -> np.ndarray:
        """Returns a mask of the call's form, with fully masked rows if the form allows them."""
        band, form = self.call.band, self.call.form
        column = np.arange(_TOKENS)
        row = column[:, None]
        parts = [np.ones((_BATCH, _TOKENS, _TOKENS), bool)]
        parts += [] if band.left is None else [row - column <= band.left]
        parts += [] if band.right is None else [column - row <= band.right]
        if form in ("lengths", "spans"):
            parts.append(column < np.reshape([_TOKENS, 301, 77], (-1, 1, 1)))
        if form == "spans":
            parts.append(column >= np.reshape([130, 0, 3], (-1, 1, 1)))
        if form in ("segments", "ranges"):
            ids = (row >= np.array([[5, 200, 333], [0, 0, 0], [129, 130, 256]])[:, None]).sum(-1)
            is_real = (ids < 3)[:, None] | (np.arange(_BATCH) > 0)[:, None, None]
            parts += [ids[:, :, None] == ids[:, None, :], is_real]
        if form == "dense":
            parts += [random.random((_BATCH, _TOKENS, _TOKENS)) > 0.5, row % 100 != 7]
        return functools.reduce(operator.and_, parts)[:, None]


def _named(output: Tensor, gradients: Inputs) -> dict[str, Tensor]:
    found = output, *gradients[:4], *gradients.leaves[2:]
    # The output must be reported before the gradients, and JAX would sort a plain dict.
    return OrderedDict((name, x) for name, x in zip(_NAMES, found, strict=False) if x is not None)
