"""Tensor lists and optionals, in which loops and conditionals keep their intermediates.

Each device has a container of its own, which holds that device's shards.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from keras_dist.backends.tensorflow.spmd.inference import constant
from keras_dist.backends.tensorflow.spmd.ir import UNKNOWN, VARIANT, Attrs, Info, Shape


class Access(NamedTuple):
    """Which of an op's inputs and outputs are elements."""

    writes: int | None = None
    reads: int | None = None
    stacked: bool = False
    """Whether the tensor holds all the elements, along its first dimension."""
    element_shape: int | None = None


ACCESSES = {
    "EmptyTensorList": Access(element_shape=0),
    "TensorListReserve": Access(element_shape=0),
    "TensorListFromTensor": Access(writes=0, stacked=True, element_shape=1),
    "TensorListPushBack": Access(writes=1),
    "TensorListSetItem": Access(writes=2),
    "TensorListPopBack": Access(reads=1, element_shape=1),
    "TensorListGetItem": Access(reads=0, element_shape=2),
    "TensorListStack": Access(reads=0, stacked=True, element_shape=1),
    "TensorListLength": Access(),
    "TensorListResize": Access(),
    "OptionalFromValue": Access(writes=0),
    "OptionalGetValue": Access(reads=0),
    "OptionalNone": Access(),
    "OptionalHasValue": Access(),
}


def access_of(op_type: str, inputs: Sequence[Info], output_count: int) -> Access | None:
    if op_type in ("AddN", "ZerosLike") and inputs[0].dtype == VARIANT:
        return Access()
    if op_type.startswith("Optional") and max(len(inputs), output_count) > 1:
        return None
    return ACCESSES.get(op_type)


def refine(op_type: str, attrs: Attrs, inputs: Sequence[Info], results: list[Info]) -> list[Info]:
    """Adds what is known of the elements to the results that shape inference gave."""
    if op_type == "TensorListElementShape":
        element = inputs[0].content or UNKNOWN
        return [constant(element.shape, results[0].dtype)] if element.is_static else results
    access = access_of(op_type, inputs, len(results))
    if access is None:
        return results
    sources = [x for i, x in enumerate(inputs) if x.dtype == VARIANT and i != access.writes]
    container = Info(VARIANT, ())
    for source in sources:
        container = source.join(container) if source is not sources[0] else source
    container = _updated(op_type, attrs, inputs, access, container)
    if op_type == "TensorListLength" and container.length is not None:
        return [constant(container.length, results[0].dtype)]
    refined = [container if result.dtype == VARIANT else result for result in results]
    if access.reads is not None:
        refined[access.reads] = _element(inputs, access, container, results[access.reads])
    return refined


def _updated(op_type: str, attrs: Attrs, inputs: Sequence[Info], access: Access, old: Info) -> Info:
    content, length = old.content, old.length
    if access.writes is not None:
        element = inputs[access.writes]
        if access.stacked:
            length = element.shape[0] if element.shape else None
            inner = UNKNOWN if element.dtype == VARIANT else None
            element = Info(element.dtype, element.shape and element.shape[1:], content=inner)
        content = content.join(element) if content else element
    if op_type in ("TensorListReserve", "TensorListResize"):
        length = None if inputs[1].const is None else int(inputs[1].const)
    grows = "resize_if_index_out_of_bounds" in attrs and attrs["resize_if_index_out_of_bounds"].b
    if grows or op_type in ("TensorListPushBack", "TensorListPopBack"):
        length = None
    if op_type == "TensorListReserve" and content is None:
        declared = Info(attrs["element_dtype"].type, _declared_shape(inputs[0]))
        content = declared if declared.is_static else None
    # Only a stack or an optional gives back just what was put in: a list's gaps read as zeros.
    keeps_const = op_type.startswith("Optional") or op_type.endswith("Back")
    if content and not keeps_const and op_type != "TensorListLength":
        content = content.without_const()
    return Info(VARIANT, (), content=content, length=length)


def _element(inputs: Sequence[Info], access: Access, container: Info, inferred: Info) -> Info:
    element = container.content
    if element is None and access.element_shape is not None:
        element = Info(inferred.dtype, _declared_shape(inputs[access.element_shape]))
    if element is None or element.dtype != inferred.dtype or element.shape is None:
        return inferred
    if not access.stacked:
        return element
    count = container.length
    if count is None and inferred.shape:
        count = inferred.shape[0]
    return replace(inferred, shape=(count, *element.shape))


def _declared_shape(operand: Info) -> Shape:
    if operand.const is None or operand.const.ndim == 0:
        return None
    return tuple(None if size < 0 else int(size) for size in operand.const)
