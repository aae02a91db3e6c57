"""Routes `dot_product_attention`, and attention that layers write out, to the sharded op."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import keras
from keras import ops

from keras_dist import compat
from keras_dist.adapters import plain_paths, registry
from keras_dist.adapters.hub_models import PROBES
from keras_dist.adapters.overrides import is_from_keras
from keras_dist.backends import backend
from keras_dist.backends.kernels import AttentionOptions
from keras_dist.cluster.topology import platform_of
from keras_dist.core import scores
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.formatting import format_bytes
from keras_dist.core.scores import is_long as are_long
from keras_dist.core.types import Function, Nested, Size, Tensor
from keras_dist.model.policy import Policy, active_policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.ops.attention import op
from keras_dist.ops.attention.decoding import attend_to_cache
from keras_dist.ops.attention.formulas import Builder, Cast
from keras_dist.ops.attention.own_scores import Notes, Recognizer, builder_for, product_of
from keras_dist.ops.manual.local_tensors import is_local, on_shard
from keras_dist.ops.remat.recompute import ESCAPE, recomputed
from keras_dist.runtime.trace import current_trace, tracing

_SHORT = "the plain formula, because the sequence is short"


@dataclass
class _Call:
    """The state of one call of a registered attention layer."""

    policy: Policy
    notes: Notes | None
    """The ops traced so far. None if the call is not being searched for attention."""
    has_kernels: bool = False
    """Whether fused kernels apply, which makes shorter sequences worth recognizing too."""
    is_decoding: bool = False
    owners: dict[int, keras.Layer] = field(default_factory=dict)
    """The layer that computed each softmax, by the id of its result."""
    repeats: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """In `generate`: each tensor whose heads are repeats, and its source, by the former's id."""


def dot_product_attention(original: Function, /, *args: object, **kwargs: object) -> Tensor:
    policy, call = active_policy(), current_trace().attention
    if policy is None:
        return original(*args, **kwargs)
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    operands = [given[name] for name in ("query", "key", "value", "bias", "mask")]
    if any(isinstance(x, keras.KerasTensor) for x in operands):
        return compat.symbolic_attention(**given)
    query, key, value = map(ops.convert_to_tensor, operands[:3])
    bias, mask = (x if x is None else ops.convert_to_tensor(x) for x in operands[3:])
    if len(query.shape) != 4 or len(key.shape) != 4:
        return original(*args, **kwargs)
    flash, soft_cap = given["flash_attention"], given["attn_logits_soft_cap"]
    if current_trace().generation and query.shape[1] == 1 and not given["is_causal"]:
        sources = [call.repeats[id(x)][1] for x in (key, value) if call and id(x) in call.repeats]
        if len(sources) == 2 and sources[0].shape[2] == sources[1].shape[2]:
            key, value = sources
        return attend_to_cache(query, key, value, bias, mask, given["scale"], soft_cap)
    # On an accelerator, Keras would call a kernel whatever the layouts are.
    mesh, kernels = policy.abstract_mesh, backend().kernels
    has_kernels = kernels and (platform_of(mesh) != "cpu" or kernels.exist_for(mesh))
    is_needed = has_kernels or soft_cap is not None
    is_long = are_long(query.shape[1], key.shape[1])
    dtype = keras.backend.result_type(*(x.dtype for x in (query, key, value)))
    # A symbolic scope needs only shapes, and some sizes may be unknown there.
    if compat.in_symbolic_scope() and (is_needed or is_long):
        return ops.cast(query[..., :1] * 0 + value[:, :1, :1] * 0, dtype)
    is_known = _knows_sizes([query, key, value, bias, mask], is_long or soft_cap is not None)
    can_tile = is_known and backend().origins.can_read() and not on_shard()
    if not is_needed and not (is_long and (can_tile or backend().kernels)):
        _note_path(_SHORT if not is_long else "the plain formula, because its ops cannot be read")
        return original(*args, **kwargs)
    use_kernels = keras.config.is_flash_attention_enabled() is not False if flash is None else flash
    options = AttentionOptions(bool(given["is_causal"]), soft_cap, use_kernels=bool(use_kernels))
    if call and call.notes:
        key, value = (call.notes.without_repeats(x, 2) for x in (key, value))
        if key.shape[2] != value.shape[2]:
            key, value = operands[1:3]
    cast = [ops.cast(x, dtype) for x in (query, key, value)]
    split = _split(policy, query.shape[0], query.shape[2])
    result, path, builder = op.dot_product_attention(
        cast, bias, mask, given["scale"], options, split
    )
    _note_path(path)
    _warn_of_dense_ops(policy, builder)
    return result


def _split(policy: Policy, batch: int, heads: int) -> op.Split:
    is_whole = not backend().manual.is_in_native_region()
    rule: Policy | AxisRoles = (
        generation.roles if (generation := current_trace().generation) else policy
    )
    axes = (*rule.attention_axes(batch, heads), policy.roles.sequence) if is_whole else None
    return op.Split(policy.abstract_mesh, axes, policy.strict)


def _note_path(path: str) -> None:
    if (call := current_trace().attention) and call.is_decoding:
        return  # The prefill's path is the one worth knowing.
    if path and not compat.in_symbolic_scope() and (layer := _attending_layer()) is not None:
        layer_record(layer).attention = path


def paths_in(model: keras.Layer) -> dict[str, str]:
    """Returns, by layer path, which attention implementation the latest trace used, and why."""
    found = {name: layer_record(x).attention for name, x in compat.layers_by_path(model).items()}
    return {name: path for name, path in found.items() if path}


def _knows_sizes(tensors: Sequence[Tensor], is_long: bool) -> bool:
    is_known = all(x is None or all(isinstance(n, int) for n in x.shape) for x in tensors)
    if not is_known and not compat.in_symbolic_scope():
        backend().origins.require_sizes(is_long)
    return is_known


def layer_call(
    original: Function, layer: keras.Layer, /, *args: object, **kwargs: object
) -> Nested:
    policy, outer = policy_of(layer), current_trace().attention
    if not policy or policy is not active_policy() or registry.find(layer)[1] != registry.ATTENTION:
        return original(layer, *args, **kwargs)
    tensors = list(filter(backend().arrays.is_tensor, keras.tree.flatten((args, kwargs))))
    if not tensors or compat.in_symbolic_scope() or (outer and outer.notes):
        return original(layer, *args, **kwargs)
    longest = max(map(_tokens_in, tensors), key=lambda count: count or math.inf)
    is_long = are_long(longest, longest)
    kernels = backend().kernels
    has_kernels = bool(kernels and kernels.exist_for(policy.abstract_mesh))
    has_kernels = has_kernels and layer.compute_dtype in ("bfloat16", "float16")
    is_large = is_long or (has_kernels and (longest or 0) ** 2 >= scores.KERNEL_SCORES)
    is_read = _knows_sizes(tensors, is_long) and is_large and backend().origins.can_read()
    # Scores that are returned are needed whole, so the tiles would only add work.
    is_read = is_read and not kwargs.get("return_attention_scores")
    is_decoding = bool(current_trace().generation) and _is_one_token(tensors)
    is_read = is_read and not is_decoding
    is_read = is_read and layer.built and not is_local()
    if is_read and layer_record(layer).lets_tensors_escape:
        plain_paths.note(layer, "its own scores and masks", ESCAPE)
        is_read = False
    call = _Call(policy, Notes() if is_read else None, has_kernels, is_decoding)
    with tracing(attention=call):
        if call.notes is None:
            return original(layer, *args, **kwargs)
        run, layers = functools.partial(original, layer), compat.layers_in_order(layer)
        result = recomputed(backend().origins.readable, run, (args, kwargs), layers)
    for key, (_, held) in call.notes.softmaxes.items():
        _warn_of_scores(policy, call.owners[key], tuple(held.shape))
    return result


def _is_one_token(tensors: Sequence[Tensor]) -> bool:
    return all(x.shape[1] == 1 for x in tensors if len(x.shape) == 3)


def _tokens_in(x: Tensor) -> Size:
    """Returns an upper bound on the tokens in `x`, which may be an image or a key-value cache."""
    sizes = tuple(x.shape)[1:-1]
    if not all(isinstance(size, int) for size in sizes):
        return None
    return math.prod(sizes) if len(sizes) == 2 else max(sizes, default=1)


def _reading(x: Tensor) -> _Call | None:
    call = current_trace().attention
    return call if call and call.notes and backend().arrays.is_traced(x) else None


def _is_large(x: Tensor) -> bool:
    if len(x.shape) <= 2:
        return False
    call, sides = _reading(x), tuple(x.shape)[-2:]
    has_kernels = call is not None and call.has_kernels
    return are_long(*sides) or (has_kernels and math.prod(sides) >= scores.KERNEL_SCORES)


def einsum(original: Function, /, subscripts: str, *operands: Tensor, **kwargs: object) -> Tensor:
    return _product(subscripts, operands, original(subscripts, *operands, **kwargs))


def matmul(original: Function, x1: Tensor, x2: Tensor) -> Tensor:
    return _product(None, (x1, x2), original(x1, x2))


def _product(equation: str | None, operands: Sequence[Tensor], result: Tensor) -> Tensor:
    call = _reading(result)
    if not call or not call.notes or not (product := product_of(equation, operands, result)):
        return result
    call.notes.products[id(result)] = product
    if not call.notes.softmaxes or not _is_large(operands[0]):
        return result
    with tracing(attention=None):
        recognizer = Recognizer(call.notes, product)
        tiled = recognizer.attention(_split(call.policy, *recognizer.builder.shape[:2]))
    if recognizer.path:
        _note_path(recognizer.path)
    if tiled is None:
        return result
    _warn_of_dense_ops(call.policy, recognizer.builder)
    return tiled


def softmax(original: Function, x: Tensor, axis: int = -1) -> Tensor:
    result, policy = original(x, axis), active_policy()
    if policy is None or axis not in (-1, len(result.shape) - 1):
        return result
    if current_trace().attention and len(result.shape) > 2:
        unknown = "the plain formula, because it is no attention that we know"
        _note_path(unknown if _is_large(result) else _SHORT)
    elif len(result.shape) > 3 and is_from_keras(getattr(_attending_layer(), "call", None)):
        is_square = result.shape[-1] == result.shape[-2]
        _note_path("the plain formula, because its class is not one that we know" * is_square)
    if not _is_large(result):
        return result
    call, shape, layer = _reading(result), tuple(result.shape), _attending_layer()
    is_attention = current_trace().attention or len(shape) > 3 or shape[1] == shape[2]
    if call and call.notes:
        call.notes.softmaxes[id(result)], call.owners[id(result)] = (result, x), layer
    elif is_attention and not compat.in_symbolic_scope():
        _warn_of_scores(policy, layer, shape)  # Any other softmax is likely over classes.
    return result


def repeat(original: Function, x: Tensor, repeats: object, axis: int | None = None) -> Tensor:
    result = original(x, repeats, axis)
    if (call := _reading(result)) and call.notes and isinstance(repeats, int) and axis is not None:
        call.notes.repeats[id(result)] = result, x, axis % len(result.shape)
    is_decoding = current_trace().generation and isinstance(repeats, int) and axis == 2
    if is_decoding and (call := current_trace().attention):
        call.repeats[id(result)] = result, x
    return result


def any_or_all(
    original: Function, x: Tensor, axis: Nested = None, keepdims: bool = False
) -> Tensor:
    """Reduces a large mask's rows in tiles. Layers do this to find fully masked rows."""
    call = _reading(x)
    if not call or not _is_large(x) or axis not in (-1, len(x.shape) - 1):
        return original(x, axis, keepdims)
    negated = ops.logical_not if original.__name__ == "all" else Cast("bool")
    with tracing(attention=None):
        found = _any_in_row(call.policy, x, negated)
    return ops.reshape(negated(found), (*x.shape[:-1], 1) if keepdims else x.shape[:-1])


def rows_that_see(policy: Policy, mask: Tensor) -> Tensor:
    """Returns `any(mask, -1, keepdims=True)` from tiles for a large mask, and else `mask`."""
    if not _is_large(mask) or not backend().arrays.is_traced(mask) or on_shard():
        return mask

    def by_tiles(mask: Tensor) -> list[Tensor]:
        return [ops.reshape(_any_in_row(policy, mask, Cast("bool")), (*mask.shape[:-1], 1))]

    is_known = isinstance(mask.shape[0], int)
    return backend().origins.readable(by_tiles, [mask])[0] if is_known else mask


def _any_in_row(policy: Policy, x: Tensor, to_flags: Function) -> Tensor:
    builder, index = builder_for(tuple(x.shape))
    flags = builder.apply(to_flags, builder.read(x, index))
    return op.any_in_row(_split(policy, *builder.shape[:2]), builder, flags)


def _attending_layer() -> keras.Layer | None:
    layers = (x for x in compat.open_scope_owners()[::-1] if isinstance(x, keras.Layer))
    return next((layer for layer in layers if type(layer) is not keras.layers.Softmax), None)


def _warn_of_scores(policy: Policy, layer: keras.Layer | None, shape: Sequence[Size]) -> None:
    rows, columns = (size or 0 for size in shape[-2:])
    if are_long(rows, columns):
        fault = (
            f"holds {rows} x {columns} scores ({format_bytes(4 * rows * columns)}) for every head "
            "and example. Use keras.ops.dot_product_attention or one of Keras's attention layers, "
            "without return_attention_scores, in a compiled step."
        )
        _warn_once(policy, layer, fault)


def _warn_of_dense_ops(policy: Policy, builder: Builder | None) -> None:
    if builder and builder.dense_ops and are_long(*builder.shape[2:]):
        fault = (
            f"holds a mask or bias of {builder.shape[2]} x {builder.shape[3]}, because its op "
            f"{builder.dense_ops[0]!r} cannot be computed tile by tile. Make it by elementwise ops "
            "on positions, such as ids[:, :, None] == ids[:, None, :]."
        )
        _warn_once(policy, _attending_layer(), fault)


def _warn_once(policy: Policy, layer: keras.Layer | None, fault: str) -> None:
    if layer is not None:
        message = f"The attention layer {layer.path or layer.name!r} {fault}"
        plain_paths.warn_once(layer, "scores", message, policy)


def answer_probe(original: Callable[[], bool]) -> bool:
    """Answers KerasHub's platform checks for the mesh, since a dry run has only CPUs."""
    call, asked = current_trace().attention, PROBES[original.__name__]
    if call is None:
        return original()
    return asked == platform_of(call.policy.abstract_mesh)
