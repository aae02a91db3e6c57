"""Variables that take their layout from a kernel: LoRA's factors and quantization's parts."""

import re
from collections.abc import Sequence

import keras

from keras_dist import compat
from keras_dist.core.derived_specs import DimMap, align_by_size
from keras_dist.core.spec import Spec, pad, used_axes
from keras_dist.model.policy import VariableInfo

_COMPANION = re.compile(r"lora_(?P<factored>.+)_[ab]|(?P<scaled>.+)_(?:scale|zero)|zero_point")


def kernel_of(info: VariableInfo) -> keras.Variable:
    """Returns the kernel whose layout this LoRA factor, scale or zero point follows, or None."""
    match = _COMPANION.fullmatch(info.variable.name)
    if match is None or info.layer is None:
        return None
    name = match["factored"] or match["scaled"] or "kernel"
    kernels = [variable for variable in compat.own_variables(info.layer) if variable.name == name]
    if not kernels or (not match["factored"] and "int" not in kernels[-1].dtype):
        return None
    return kernels[-1]


def shared_dims(name: str, shape: Sequence[int], kernel: keras.Variable) -> DimMap:
    rank, kernel_shape = len(shape), tuple(kernel.shape)
    if name.startswith("lora_") and name.endswith("_b"):
        return (*[None] * (rank - 1), len(kernel_shape) - 1)
    if name.startswith("lora_") and rank == len(kernel_shape):
        return (*range(rank - 1), None)
    if rank == len(kernel_shape) == 2 and 1 not in shape:
        return (0, 1)  # Group-wise scales: one dimension is grouped, the other may be packed.
    # An embedding has a scale for each row, and a projection one for each column.
    return align_by_size(shape, kernel_shape, from_end=kernel.name != "embeddings")


def as_stored(info: VariableInfo, spec: Spec) -> Spec:
    """Translates a kernel's layout to the matrix into which 4-bit quantization packs it."""
    variable, layer = info.variable, info.layer
    if variable.name != "kernel" or variable.dtype not in ("int8", "uint8") or len(info.shape) != 2:
        return spec
    if isinstance(layer, keras.layers.EinsumDense):
        inputs, letters, _ = equation_terms(layer)
        if len(spec) > len(letters):
            return spec
        axes = dict(zip(letters, pad(spec, len(letters)), strict=True))
        if len(letters) > 2:
            spec = tuple(
                used_axes(tuple(axes[c] for c in letters if (c in inputs) == summed))
                for summed in (True, False)
            )
    # GPTQ and AWQ store the transpose.
    return pad(spec, 2)[::-1] if variable.dtype == "uint8" and len(spec) <= 2 else spec


def equation_terms(layer: keras.Layer) -> tuple[str, str, str]:
    """An `EinsumDense`'s letters for its input, its kernel and its output."""
    inputs, kernel, output = re.split(",|->", layer.equation.replace(" ", ""))
    return inputs, kernel, output
