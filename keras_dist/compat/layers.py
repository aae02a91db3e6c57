"""Private attributes of Keras's layers and tensors."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_dist.compat.lookup import internal
from keras_dist.core.types import Function, Tensor

Functional: Any = internal("models.functional", "Functional")
Operation: Any = internal("ops.operation", "Operation")
compute_output_spec: Function = internal("backend", "compute_output_spec")
_MASKING = "backend.common.masking"
get_keras_mask: Callable[[Tensor], Tensor] = internal(_MASKING, "get_keras_mask")
set_keras_mask: Callable[[Tensor, Tensor], None] = internal(_MASKING, "set_keras_mask")
_get_note: Function = internal("backend.common.tensor_attributes", "get_tensor_attr")
_set_note: Function = internal("backend.common.tensor_attributes", "set_tensor_attr")
_ORIGIN, _RECIPE = "_keras_dist_origin", "_keras_dist_recipe"


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def layers_in_order(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a layer and all its sublayers, depth first. `all_layers` reverses nested ones."""
    found: dict[int, keras.Layer] = {}
    pending = [layer]
    while pending:
        if id(own := pending.pop()) not in found:
            found[id(own)] = own
            pending += reversed(own._layers)
    return list(found.values())


def layers_by_path(model: keras.Layer) -> dict[str, keras.Layer]:
    """Returns all layers by their paths. A repeated path gets the suffix `#2`, `#3`, ..."""
    found, counts = {}, Counter[str]()
    for layer in layers_in_order(model):
        counts[name := scope_path(layer) or layer.name] += 1
        found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = layer
    return found


def was_made_under_remat(layer: keras.Layer) -> bool:
    return layer._remat_mode is not None


def first_symbolic_inputs(layer: keras.Layer) -> list[keras.KerasTensor]:
    """The `KerasTensor`s of the layer's first call in a Functional model."""
    return list(layer._inbound_nodes[0].input_tensors) if layer._inbound_nodes else []


def producer_of(tensor: Tensor) -> tuple[Any, list[keras.KerasTensor]] | None:
    """The operation that made a `KerasTensor`, and its inputs."""
    history = getattr(tensor, "_keras_history", None)
    if history is None or history.operation is None:  # It does not come from an `Input`.
        return None
    node = history.operation._inbound_nodes[history.node_index]
    return history.operation, list(node.input_tensors)


def scope_path(layer: keras.Layer) -> str | None:
    """The path of the layer's name scope. It is fixed when the layer is first built or called."""
    parent = layer._parent_path
    return None if parent is None else f"{parent}/{layer.name}".lstrip("/")


def symbolic_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Calls `dot_product_attention` symbolically. Keras's function refuses a soft cap off TPUs."""
    operands = {name: options.pop(name) for name in ("bias", "mask", "scale")}
    operation = internal("ops.nn", "DotProductAttention")(**options)
    return operation.symbolic_call(query, key, value, **operands)


def plain_tensor(array: np.ndarray) -> Tensor:
    return keras.ops.convert_to_tensor(array, array.dtype.name)


def with_notes_of(x: Tensor, result: Tensor, own: bool = True) -> Tensor:
    """Copies the Keras mask, cached logits and origin of `x` to `result`, and returns `result`."""
    # AutoGraph converts this function, and would warn of assignment expressions.
    mask, origin = get_keras_mask(x), origin_of(x)
    if mask is not None:
        set_keras_mask(result, mask)
    if hasattr(x, "_keras_logits"):
        result._keras_logits = x._keras_logits
    if origin is not None and own:
        set_origin(result, origin)
    return result


def origin_of(x: Tensor) -> Any:
    """Returns what `set_origin` recorded about how a traced tensor was computed, or None."""
    return _get_note(x, _ORIGIN)


def set_origin(x: Tensor, origin: Any) -> None:
    _set_note(x, _ORIGIN, origin)
    if hasattr(x, "primal"):  # That is what JAX's `grad` returns of an auxiliary result.
        _set_note(x.primal, _ORIGIN, origin.without_gradient())


def recipe_of(x: Tensor) -> Callable[[], Tensor] | None:
    """Returns the function that `set_recipe` stored to trace this tensor again, or None."""
    return _get_note(x, _RECIPE)


def set_recipe(x: Tensor, recipe: Callable[[], Tensor]) -> None:
    _set_note(x, _RECIPE, recipe)


def twin_of(operation: Any, **changes: object) -> Any:
    """Returns a shallow copy of a layer or op, with `changes` to its attributes."""
    twin = object.__new__(type(operation))
    vars(twin).update(vars(operation), **changes)
    return twin


def base_kernel(layer: keras.Layer) -> keras.Variable:
    """Returns the kernel of a `Dense` or `EinsumDense`, without its LoRA update."""
    return layer._kernel


def with_kernel(layer: keras.Layer, kernel: Tensor, activation: Function) -> keras.Layer:
    """Returns a copy of a `Dense` or `EinsumDense` with this kernel and activation, and no LoRA."""
    return twin_of(layer, _kernel=kernel, activation=activation, lora_enabled=False)


def base_table(layer: keras.Layer) -> keras.Variable:
    """Returns the table of an `Embedding`, without its LoRA update."""
    return layer._embeddings


def with_table(layer: keras.Layer, table: Tensor) -> keras.Layer:
    """Returns a copy of a `ReversibleEmbedding` with this table, no LoRA and no soft cap."""
    return twin_of(layer, _embeddings=table, logit_soft_cap=None, lora_enabled=False)


def take_from_owner(loss: Tensor, candidates: Sequence[Any]) -> keras.Layer:
    """Unregisters a loss from the layer that added it (or else the last), and returns the layer."""
    layers = [x for x in candidates if isinstance(x, keras.Layer)]
    nearby = itertools.chain(layers, (inner for x in layers for inner in all_layers(x)))
    owner = next((x for x in nearby if id(loss) in x._loss_ids), layers[-1])
    owner._loss_ids.discard(id(loss))
    return owner


def disown_when_freed(layer: keras.Layer, loss: Tensor) -> None:
    """Keras knows a layer's losses by their ids, which Python gives to later tensors."""
    if id(loss) in layer._loss_ids:
        weakref.finalize(loss, layer._loss_ids.discard, id(loss))


def rotary_tables(layer: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the cosines and sines of a KerasHub rotary layer, for the length of `like`."""
    return layer._compute_cos_sin_embedding(like)


def rotate(layer: Any, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    return layer._apply_rotary_pos_emb(x, cosines, sines)


def is_ours(layer: keras.Layer) -> bool:
    return str(type(layer).call.__module__).startswith("keras_dist.")
