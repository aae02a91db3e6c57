"""What TensorFlow's op registry says about an op's attributes and results."""

import functools
from collections.abc import Iterable
from typing import Any

from tensorflow.python.framework import op_def_library, op_def_registry

from keras_dist.backends.tensorflow.spmd.ir import Attrs


@functools.cache
def op_def(op_type: str) -> Any:
    """Returns an op's definition, or None if the name is that of a function."""
    return op_def_registry.get(op_type)


@functools.cache
def _defaults(op_type: str) -> dict[str, Any]:
    attrs = op_def(op_type).attr
    return {attr.name: attr.default_value for attr in attrs if attr.HasField("default_value")}


@functools.cache
def _attr_types(op_type: str) -> dict[str, str]:
    return {attr.name: attr.type for attr in op_def(op_type).attr}


def takes_functions(op_type: str) -> bool:
    return any("func" in kind for kind in _attr_types(op_type).values())


def complete_attrs(op_type: str, attrs: Attrs) -> dict[str, Any]:
    """Returns the op's declared attributes with defaults filled in, and drops all others."""
    own = _attr_types(op_type)
    return _defaults(op_type) | {name: attrs[name] for name in attrs if name in own}


def frozen(attrs: Attrs) -> tuple[tuple[str, bytes], ...]:
    """Returns the attributes in a hashable form."""
    return tuple(sorted((name, value.SerializeToString()) for name, value in attrs.items()))


def attr_values(op_type: str, values: Attrs) -> dict[str, Any]:
    """Converts Python values to `AttrValue`s. None means the default or, for a shape, any rank."""
    kinds = _attr_types(op_type)
    return {
        name: _attr_value(kinds[name], name, tuple(value) if isinstance(value, list) else value)
        if kinds[name] in ("type", "int", "bool")
        else op_def_library.value_to_attr_value(value, kinds[name], name)
        for name, value in values.items()
        if value is not None or kinds[name] == "shape"
    }


@functools.lru_cache(maxsize=1024)
def _attr_value(kind: str, name: str, value: Any) -> Any:
    return op_def_library.value_to_attr_value(value, kind, name)


def flat_args(args: Iterable[Any], attrs: Attrs) -> list[tuple[str, int, int]]:
    """Returns the argument name, index in that argument and dtype of each input or output."""
    flat = []
    for arg in args:
        if arg.type_list_attr:
            dtypes = list(attrs[arg.type_list_attr].list.type)
        else:
            dtype = attrs[arg.type_attr].type if arg.type_attr else arg.type
            dtypes = [dtype] * (attrs[arg.number_attr].i if arg.number_attr else 1)
        flat += [(arg.name, index, dtype) for index, dtype in enumerate(dtypes)]
    return flat
