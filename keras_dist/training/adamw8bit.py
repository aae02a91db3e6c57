"""AdamW with its moments in 8 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_dist.backends import backend
from keras_dist.core.export import export_in
from keras_dist.core.types import Shape, Tensor
from keras_dist.model.allocation import next_slot
from keras_dist.model.records import SlotLink

_BLOCK = 32
"""So few elements share a scale that any mesh's shards hold whole blocks."""
_GOLDEN_RATIO = 0.6180339887


class _Moment(NamedTuple):
    """A tensor as `scale * sign(code) * (abs(code) / top) ** power`, with a scale per block."""

    codes: keras.Variable
    scales: keras.Variable
    top: int
    power: int

    def read(self) -> Tensor:
        codes = _in_blocks(ops.cast(self.codes, "float32") / self.top)
        sizes = codes * ops.abs(codes) if self.power == 2 else ops.square(ops.square(codes))
        dim = _blocked_dim(self.codes.shape)
        scales = ops.expand_dims(ops.cast(self.scales, "float32"), dim + 1)
        return _from_blocks(sizes * scales, self.codes.shape)

    def encode(self, x: Tensor, dither: Tensor) -> tuple[Tensor, Tensor]:
        blocks, dim = _in_blocks(x), _blocked_dim(x.shape)
        # Rounded to bfloat16, a scale must still cover its block.
        scales = ops.cast(ops.max(ops.abs(blocks), dim + 1) * (1 + 2**-8), "bfloat16")
        sizes = ops.divide_no_nan(
            ops.abs(blocks), ops.expand_dims(ops.cast(scales, "float32"), dim + 1)
        )
        sizes = ops.sqrt(sizes) if self.power == 2 else ops.sqrt(ops.sqrt(sizes))
        # A second moment that is rounded to 0 would make the next update huge.
        codes = ops.clip(ops.floor(sizes * self.top + dither), int(self.power == 4), self.top)
        return ops.cast(_from_blocks(codes * ops.sign(blocks), x.shape), self.codes.dtype), scales


def _blocked_dim(shape: Shape) -> int:
    whole = [dim for dim, size in enumerate(shape) if size % _BLOCK == 0]
    return whole[-1] if whole else max(range(len(shape)), key=list(shape).__getitem__)


def _in_blocks(x: Tensor) -> Tensor:
    shape, dim = tuple(x.shape), _blocked_dim(x.shape)
    if extra := -shape[dim] % _BLOCK:
        x = ops.pad(x, [(0, extra * (own == dim)) for own in range(len(shape))])
    return ops.reshape(x, (*shape[:dim], (shape[dim] + extra) // _BLOCK, _BLOCK, *shape[dim + 1 :]))


def _from_blocks(x: Tensor, shape: Shape) -> Tensor:
    shape, dim = tuple(shape), _blocked_dim(shape)
    x = ops.reshape(x, (*shape[:dim], x.shape[dim] * _BLOCK, *shape[dim + 1 :]))
    return x[(*[slice(None)] * dim, slice(shape[dim]))] if shape[dim] % _BLOCK else x


@export_in("optimizers")
@keras.saving.register_keras_serializable("keras_dist")
class AdamW8bit(keras.optimizers.AdamW):
    """Keras's `AdamW`, whose moments take about 2 bytes for each weight in place of 8.

    Each block of 32 elements has a scale, and each element a code of 8 bits. The update is computed
    in float32, so only what is carried to the next step is rounded. It needs no distribution.

    Args:
        args: As for `keras.optimizers.AdamW`.
        kwargs: Likewise.

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32)])
    model.compile(keras_dist.optimizers.AdamW8bit(1e-3, weight_decay=0.01), "mse")
    ```
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, var_list: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super(keras.optimizers.Adam, self).build(var_list)
        names = ["momentum", "velocity", *["velocity_hat"] * bool(self.amsgrad)]
        self._slots = [
            []
            if self._overwrite_variable_with_gradient(v)
            else [x for name in names for x in self._add(v, name)]
            for v in var_list
        ]

    def _add(self, weight: keras.Variable, name: str) -> list[keras.Variable]:
        shape = tuple(weight.shape) or (1,)
        dim, dims = _blocked_dim(shape), tuple(range(weight.ndim)) or (None,)
        blocks = (*shape[:dim], -(-shape[dim] // _BLOCK), *shape[dim + 1 :])
        kinds = {
            name: (shape, "int8" if name == "momentum" else "uint8"),
            f"{name}_scale": (blocks, "bfloat16"),
        }
        slots = []
        for own, (sizes, dtype) in kinds.items():
            with next_slot.set((self, SlotLink(weight, own, dims))):
                path = f"{weight.path.replace('/', '_')}_{own}"
                slots.append(self.add_variable(sizes, dtype=dtype, aggregation="none", name=path))
        return slots

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        slots = self._slots[self._get_variable_index(variable)]
        moments = [
            _Moment(slots[n], slots[n + 1], 255 if n else 127, 4 if n else 2)
            for n in range(0, len(slots), 2)
        ]
        gradient = ops.reshape(ops.cast(backend().arrays.read(gradient), "float32"), slots[0].shape)
        first, second, *largest = (moment.read() for moment in moments)
        first += (gradient - first) * (1 - self.beta_1)
        second += (ops.square(gradient) - second) * (1 - self.beta_2)
        values = [first, second, *(ops.maximum(x, second) for x in largest)]
        step = ops.cast(self.iterations + 1, "float32")
        rate = ops.cast(learning_rate, "float32") * ops.sqrt(1 - ops.power(self.beta_2, step))
        update = (
            rate
            / (1 - ops.power(self.beta_1, step))
            * first
            / (ops.sqrt(values[-1]) + self.epsilon)
        )
        self.assign_sub(variable, ops.cast(ops.reshape(update, variable.shape), variable.dtype))
        # The threshold for rounding up moves evenly from step to step. Rounding to the nearest code
        # would lose every change of less than half a code, as all of a second moment's are.
        dither = ops.mod(ops.cast(self.iterations % 4181, "float32") * _GOLDEN_RATIO + 0.5, 1)
        for moment, value in zip(moments, values, strict=True):
            codes, scales = moment.encode(value, dither)
            self.assign(moment.codes, codes)
            self.assign(moment.scales, scales)
