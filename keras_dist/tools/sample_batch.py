"""Makes a dummy batch for a compiled model from a shape alone."""

from typing import Any

import keras
import numpy as np

from keras_dist import compat


def sample_batch(
    model: keras.Model,
    shape: tuple[int, ...],
    label_shape: tuple[int, ...] | None,
    dtype: str | None,
    own_shapes: dict[str, tuple[int, ...]],
) -> tuple[Any, Any, None]:
    names = [declared.name for declared in getattr(model, "inputs", None) or ()]
    if unknown := own_shapes.keys() - names:
        raise ValueError(f"The model has no input {min(unknown)!r}. Its inputs are {names}.")

    def input_like(declared: Any) -> Any:
        given = own_shapes.get(declared.name, shape)
        is_exact = len(names) == 1 or declared.name in own_shapes
        if not is_exact and len(declared.shape) != len(shape):  # Such as images beside tokens.
            given = shape[:1]
        # Sizes that the model fixes stay, so that one shape can serve several inputs.
        sizes = [own or size for own, size in zip(declared.shape, given, strict=False)]
        sizes += declared.shape[len(given) :]
        if None in sizes or (is_exact and tuple(sizes[: len(given)]) != given):
            raise ValueError(
                f"The batch shape {given} does not fit the model's input {declared.name!r} of "
                f"shape {declared.shape}. Give it every size, by --batch-shape or --input-shape."
            )
        return keras.KerasTensor(sizes, dtype or declared.dtype)

    x = keras.KerasTensor(shape, dtype or "float32")
    if getattr(model, "inputs", None):
        is_sequential = isinstance(model, keras.Sequential)
        x = keras.tree.map_structure(input_like, model.inputs[0] if is_sequential else model.input)
    if model.loss is None:
        return x, None, None
    outputs = compat.compute_output_spec(model, x)
    losses = keras.tree.flatten(model.loss)
    if isinstance(model.loss, dict) and not isinstance(outputs, dict):
        losses = [model.loss.get(name) for name in getattr(model, "output_names", model.loss)]
    flat = keras.tree.flatten(outputs)
    labels = []
    for output, loss in zip(flat, losses * len(flat), strict=False):
        is_sparse = "sparse" in str(getattr(loss, "__name__", loss)).lower()
        own_shape = output.shape[:-1] if is_sparse else output.shape
        labels.append(np.zeros(label_shape or own_shape, "int32" if is_sparse else "float32"))
    return x, keras.tree.pack_sequence_as(outputs, labels), None
