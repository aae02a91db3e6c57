"""`quantize_on_load`: a weight that will be quantized gets no storage, and no float values.

Such a variable looks like a float one to whatever loads the model. What is assigned to it is
quantized at once, and when a layer has all its values, it gets its quantized variables.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.adapters.quantization.layers import MODES, install
from keras_dist.adapters.quantization.values import float_weights, quantized
from keras_dist.backends.scopes import is_dry_run
from keras_dist.checkpoint.state import file_state
from keras_dist.core.export import export
from keras_dist.core.formatting import bullet_list
from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.activation import patches
from keras_dist.runtime.reporting import users_stacklevel
from keras_dist.runtime.trace import current_trace, tracing

_NOTE = "_keras_dist_deferred"


@dataclass(eq=False)
class _Pending:
    """A layer that was built in the scope, and the quantized values that it has so far."""

    layer: keras.Layer
    config: Any
    values: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(eq=False)
class _Deferred:
    """Stands for a weight's initializer."""

    owner: _Pending
    name: str
    initializer: Function

    def __call__(self, shape: Any, dtype: str | None = None) -> Tensor:
        return self.initializer(shape, dtype=dtype)


@dataclass
class _Scope:
    config: Any
    layers: dict[int, _Pending] = field(default_factory=dict)
    has_built: bool = False


@export
def quantize_on_load(mode: str) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which models are quantized tensor by tensor, as they are built or loaded.

    The result is what `model.quantize(mode)` would leave, but the float weights never exist
    together. Load a preset or a file of float weights inside the scope. Layers that get no values
    there are initialized and quantized when it ends.

    Args:
        mode: "int8" or "int4".

    ```python
    with keras_dist.quantize_on_load("int4"):
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16)])
    ```
    """
    if mode not in MODES:
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"mode must be one of {MODES}, but is {mode!r}.")
    return _scope(mode)


@contextlib.contextmanager
def _scope(mode: str) -> Iterator[None]:
    patches.install()
    quantizers = keras.quantizers
    kind = (
        quantizers.Int8QuantizationConfig if mode == "int8" else quantizers.Int4QuantizationConfig
    )
    with tracing(quantizing=(scope := _Scope(kind()))):
        yield
        _finish()
    if not scope.has_built:
        message = (
            "No layer was built inside quantize_on_load, so none is quantized. Build it there."
        )
        warnings.warn(message, stacklevel=users_stacklevel())


def is_active(_: object = None) -> bool:
    return current_trace().quantizing is not None


def add_weight(original: Function, layer: keras.Layer, /, *args: Nested, **kwargs: Any) -> Nested:
    scope = current_trace().quantizing
    scope.has_built = True
    if layer.quantization_mode or (layer.built and id(layer) not in scope.layers):
        return original(layer, *args, **kwargs)
    owner = scope.layers.setdefault(id(layer), _Pending(layer, scope.config))
    name = next((x for x in float_weights(layer) if x.lstrip("_") == kwargs.get("name")), None)
    if name is None or "int" in str(kwargs.get("dtype")) or compat.sublayers(layer):
        return original(layer, *args, **kwargs)
    if scope.config.mode == "int8" and layer.compute_dtype == "float16":
        raise ValueError(
            f"Keras refuses int8 for {layer.name!r}, which computes in float16. Use 'int4', or "
            "another dtype policy."
        )
    deferred = _Deferred(owner, name, keras.initializers.get(kwargs["initializer"]))
    variable = original(layer, *args, **kwargs | {"initializer": deferred})
    setattr(variable, _NOTE, deferred)
    variable.__class__ = compat.without_value(variable.__class__, _read, _write)
    return variable


def run_initializer(original: Function, variable: keras.Variable, initializer: Function) -> None:
    if isinstance(initializer, _Deferred):
        compat.VariableView(variable).storage = None
    else:
        original(variable, initializer)


def _read(variable: keras.Variable) -> Tensor:
    deferred = vars(variable)[_NOTE]
    if deferred.name in deferred.owner.values or deferred.owner.layer.quantization_mode:
        raise ValueError(
            f"{variable.path!r} was quantized as it was loaded, so its float values are gone. Load "
            "this model outside quantize_on_load, and then call model.quantize()."
        )
    if is_dry_run() or compat.in_symbolic_scope():
        return keras.ops.zeros(variable.shape, variable.dtype)
    return keras.ops.convert_to_tensor(deferred(variable.shape, variable.dtype), variable.dtype)


def _write(variable: keras.Variable, value: Tensor) -> None:
    deferred, shape = vars(variable)[_NOTE], tuple(np.shape(value))
    if shape != tuple(variable.shape):
        raise ValueError(
            f"{variable.path!r} has shape {tuple(variable.shape)}, but is given a value of {shape}."
        )
    owner, name = deferred.owner, deferred.name
    if is_dry_run() or file_state().only_checks:
        return
    array = np.asarray(value)
    if array.dtype.kind in "iu":
        raise ValueError(
            f"{variable.path!r} is given integers, as from a quantized model's file. Build the "
            "model inside quantize_on_load, and load that file after it."
        )
    owner.values |= quantized(owner.layer, name, array, variable.dtype, owner.config)
    if owner.layer.quantization_mode or set(float_weights(owner.layer)) <= set(owner.values):
        install(owner.layer, owner.config, owner.values)
        owner.values = {}


def refuse_floats(original: Function, variable: keras.Variable, value: Tensor) -> Nested:
    """A second load in the scope would find quantized variables, and round its floats to them."""
    if variable.dtype == "int8" and "float" in str(getattr(value, "dtype", "")):
        raise ValueError(
            f"{variable.path!r} is quantized by now, and cannot take float values. Inside "
            "quantize_on_load, load a model's weights once, before it is used."
        )
    return original(variable, value)


def _deferred_in(model: keras.Model) -> list[keras.Variable]:
    return [weight for weight in model.weights if _NOTE in vars(weight)]


def without_slots(original: Function, model: keras.Model, /, config: Nested) -> Nested:
    """The optimizer that a file brings along would make float slots for every weight."""
    with contextlib.ExitStack() as stack:
        for weight in _deferred_in(model):
            stack.callback(setattr, weight, "trainable", weight.trainable)
            weight.trainable = False
        return original(model, config)


def refuse_state_tree(original: Function, model: keras.Model, /, *args: Any, **kw: Any) -> Nested:
    if _deferred_in(model):
        raise ValueError(
            f"An Orbax checkpoint or a state tree of {model.name!r} holds all its floats together. "
            "Inside quantize_on_load, load a preset, a .weights.h5 or a .keras file."
        )
    return original(model, *args, **kw)


def finish_first(original: Function, /, *args: Nested, **kwargs: Nested) -> Nested:
    _finish()
    return original(*args, **kwargs)


def _finish() -> None:
    scope, kept = current_trace().quantizing, []
    for key, owner in list(scope.layers.items()):
        layer, mode = owner.layer, owner.config.mode
        if not layer.built:
            continue
        del scope.layers[key]
        if layer.quantization_mode:
            continue
        if float_weights(layer) and not compat.sublayers(layer):
            for name in set(float_weights(layer)) - set(owner.values):
                if not is_dry_run():
                    getattr(layer, name).assign(getattr(layer, name).numpy())
            install(layer, owner.config, {})
        elif compat.sublayers(layer):  # `Model.quantize` leaves such a layer's own weights alone.
            kept += [layer.path] * any(v.ndim > 1 for v in compat.own_variables(layer))
        else:
            try:
                layer.quantize(mode)
            except (NotImplementedError, AttributeError):  # As `Model.quantize` does.
                kept += [layer.path] * any(weight.ndim > 1 for weight in layer.weights)
    if kept:
        message = (
            f"Keras cannot quantize these layers, so they keep their floats:{bullet_list(kept)}"
        )
        warnings.warn(message.rstrip(), stacklevel=users_stacklevel())
