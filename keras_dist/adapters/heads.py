"""Noting, on a traced tensor of logits, how any tile of it can be computed again.

Keras's own code is called again, on a twin of its layer as it was at the time. A user's code runs
once, and its ops are read from the trace.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, cast

import keras
import numpy as np
from keras import layers, ops

from keras_dist import compat
from keras_dist.adapters import overrides
from keras_dist.backends import backend
from keras_dist.backends.origins import Elementwise, View
from keras_dist.backends.scopes import using
from keras_dist.cluster.topology import platform_of
from keras_dist.core.formatting import format_bytes
from keras_dist.core.types import Function, Nested, Shape, Tensor, unchanged
from keras_dist.model.policy import Policy, active_policy, stored_spec
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import padded_axes
from keras_dist.ops.loss.passes import Logits, Source
from keras_dist.ops.loss.tiles import Projection, Weight
from keras_dist.ops.loss.tiling import Tiling, tiling_for
from keras_dist.ops.manual.local_tensors import is_local
from keras_dist.ops.remat.recompute import recomputed
from keras_dist.runtime.trace import current_trace

MANY_CLASSES = 4096
_PROJECTION = re.compile(r"([\w.]*)(\w),(?:\2(\w)|(\w)\2)->\1(?:\3|\4)")
_SOFTMAXES = (keras.activations.softmax, keras.activations.log_softmax)
_BASES = (layers.Dense, layers.ReversibleEmbedding, layers.EinsumDense)
_SMALL_HEAD = 2**30
"""The bytes up to which a user's own loss all-gathers a head. Beyond, the tokens travel to it."""
Scopes: TypeAlias = Callable[[], AbstractContextManager[None]]


class Head(Source):
    """One call of a layer that projects each token to its classes."""

    def __init__(
        self,
        layer: keras.Layer,
        hidden: Tensor,
        call: Function,
        scopes: Scopes,
        frozen: "Head | None",
    ) -> None:
        """`scopes` reopens that call's scopes, in which its weights have their values of then."""
        super().__init__(hidden, frozen)
        self.layer, self._call, self._scopes = layer, call, scopes
        self.policy = cast(Policy, active_policy())
        self.knows_layouts = not self.policy.plans
        self._projections: dict[object, Projection] = {}
        self._parts: dict[object, Head] = {}

    def part(self, key: object, choose: Function) -> "Head":
        """Returns the head of some of its tokens, which `choose` picks from the hidden states."""
        if (key := (key, backend().autodiff.scope())) not in self._parts:
            frozen: Any = self.frozen
            own = None if frozen is self else frozen.part(key[0], choose)
            with using(self.policy):
                self._parts[key] = Head(
                    self.layer, choose(self.hidden), self._call, self._scopes, own
                )
        return self._parts[key]

    def with_hidden(self, hidden: Tensor) -> "Head":
        frozen: Any = self.frozen
        if frozen is self:
            return Head(
                self.layer, backend().autodiff.primal_of(hidden), self._call, self._scopes, None
            )
        return Head(self.layer, hidden, self._call, self._scopes, frozen.with_hidden(hidden))

    def projection(self) -> Projection:
        if (scope := backend().autodiff.scope()) not in self._projections:
            self._projections[scope] = self._describe()
        return self._projections[scope]

    def _describe(self) -> Projection:
        layer, width = self.layer, self.hidden.shape[-1]
        with self._scopes():
            with compat.inner_stateless_scope((), ()) as scope:  # To see which weights it reads.
                self._call(ops.zeros((1, width), ops.dtype(self.hidden)))
            variables = list(scope.read.values())
            # In the compute dtype, so that it is the narrow copy that travels.
            weights = [
                Weight(backend().arrays.read(v.value), stored_spec(v, self.policy), v.trainable)
                for v in variables
            ]

        def project(hidden: Tensor, values: Sequence[Tensor]) -> Tensor:
            with self._scopes(), compat.inner_stateless_scope(variables, values):
                return self._call(hidden)

        path = compat.scope_path(layer) or layer.name
        return Projection(self.hidden, weights, classes_of(layer), project, path)

    def tilings(self, tokens: Shape) -> dict[Tiling, int]:
        """Returns each tiling's bytes on a device, from the fastest to the smallest."""
        policy, classes, width = self.policy, classes_of(self.layer), self.hidden.shape[-1]
        is_free = policy.plans and backend().traits.has_uneven_shards
        tiling = functools.partial(
            tiling_for,
            *(policy.head_roles(), math.prod(tokens), width, classes),
            on_cpus=platform_of(policy.abstract_mesh) == "cpu",
            padded_axes=None if is_free else padded_axes(self.layer, classes),
        )
        gathered, split = tiling(splits_head=False), tiling(splits_head=True)
        if not backend().autodiff.CAN_VECTORIZE and gathered.class_axes and not policy.plans:
            gathered = split  # Its logits change their layout anyway, and this takes less memory.
        itemsize = np.dtype(self.layer.compute_dtype).itemsize
        return {each: each.bytes_held(width, classes, itemsize) for each in (gathered, split)}

    def tiling(self, tokens: Shape) -> Tiling:
        sizes = self.tilings(tokens)
        step = current_trace().fused_loss
        room = min(_SMALL_HEAD, step.room if step else math.inf)
        chosen = next((x for x in sizes if sizes[x] <= room), min(sizes, key=sizes.__getitem__))
        if step:
            step.paths.append(self.path_for(chosen, tokens))
        return chosen

    def path_for(self, tiling: Tiling, tokens: Shape) -> str:
        how = " that travel to its shards" * bool(tiling.gathered_axes)
        size = format_bytes(4 * math.prod(tokens) * classes_of(self.layer))
        path = f"fused with {self.layer.name!r}, in {tiling.tiles} tiles{how}"
        return f"{path}, because its logits would take {size}"


def applies(_: object = None) -> bool:
    """Whether heads note their logits here."""
    return (policy := active_policy()) is not None and bool(policy.fused_loss)


def note_logits(
    original: Function, operation: keras.Operation, /, *args: object, **kw: object
) -> Nested:
    return call(functools.partial(original, operation), operation, (args, kw))


def note_cast(
    original: Function, policy: keras.DTypePolicy, /, x: Tensor, autocast: bool, dtype: str
) -> Tensor:
    result = original(policy, x, autocast, dtype)
    if result is not x and backend().arrays.is_traced(x):
        convert = functools.partial(original, policy, autocast=autocast, dtype=dtype)
        note_function(convert, ((x,), {}), result, True)
    return result


def classes_of(layer: keras.Operation) -> int:
    """The number that a layer projects to, if it is of a class that can be a head. Otherwise 0."""
    if not isinstance(layer, _BASES) or layer.quantization_mode == "float8":
        return 0  # That mode keeps a history of each call's largest values.
    if isinstance(layer, layers.EinsumDense):
        is_by_class = layer.bias_axes in (None, layer.equation[-1])
        is_head = is_by_class and _PROJECTION.fullmatch(layer.equation)
        return (layer.partial_output_shape[-1] or 0) if is_head else 0
    return layer.units if isinstance(layer, layers.Dense) else layer.input_dim


def call(function: Function, operation: keras.Operation, arguments: Nested) -> Nested:
    """Calls an operation through `function`, and notes how its output follows from logits."""
    (args, kwargs), is_traced = arguments, backend().arrays.is_traced
    if classes_of(operation) >= MANY_CLASSES and len(args) == 1 and is_traced(args[0]):
        is_lookup = isinstance(operation, layers.Embedding) and not kwargs.get("reverse")
        if not is_lookup and not is_local() and not compat.in_symbolic_scope():
            return _call_head(function, operation, arguments)
    if not _sources(arguments) or len(getattr(operation, "variables", ())) > 0:
        return function(*args, **kwargs)
    if not overrides.is_stock(operation):
        return _call_users_code(function, operation, arguments)
    twin, output = compat.twin_of(operation), function(*args, **kwargs)
    if is_traced(output) and compat.origin_of(output) is None:
        note_function(twin.call, arguments, output, _is_softmax(operation, kwargs))
    return output


def _call_head(function: Function, layer: keras.Layer, arguments: Nested) -> Tensor:
    (hidden,), kwargs = arguments
    base = next(kind for kind in _BASES if isinstance(layer, kind))
    method = "quantized_call" if layer.quantization_mode else "call"
    activation: Any = getattr(layer, "activation", None)
    is_users = activation is not None and not overrides.is_from_keras(activation)
    twin = compat.twin_of(layer, **{"activation": None} if is_users else {})
    ones, primal_of = (1,) * (len(hidden.shape) - 2), backend().autodiff.primal_of

    def again(rows: Tensor) -> Tensor:  # An einsum needs the rank that it had.
        logits = getattr(twin, method)(ops.reshape(rows, (*ones, *rows.shape)), **kwargs)
        return ops.reshape(logits, (rows.shape[0], logits.shape[-1]))

    value_of = functools.partial(_present_value, {})
    fixed = compat.scopes_with_present_values(twin, lambda v: primal_of(value_of(v)))
    frozen = Head(layer, primal_of(hidden), again, fixed, None)
    head = Head(layer, hidden, again, compat.scopes_with_present_values(twin, value_of), frozen)
    if cause := overrides.obstacle(layer, base, method) or overrides.obstacle(layer, base, "call"):
        output = function(hidden, **kwargs)
        return _noted(output, Logits(head, unchanged, functools.partial(_plain, layer, cause)))
    if not is_users:
        obstacle = functools.partial(_activation_obstacle, layer, activation, hidden)
        return _noted(function(hidden, **kwargs), Logits(head, unchanged, obstacle))

    def noting(product: Tensor) -> Tensor:
        _noted(product, Logits(head, unchanged, lambda: None))
        return _call_users_code(activation, layer, ((product,), {}))

    vars(layer)["activation"] = noting
    try:
        return function(hidden, **kwargs)
    finally:
        vars(layer)["activation"] = activation


def _call_users_code(function: Function, owner: keras.Operation, arguments: Nested) -> Nested:
    def reading(*args: object, **kwargs: object) -> Nested:
        output = function(*args, **kwargs)
        found.append(_read(output, head, {}) if backend().arrays.is_traced(output) else None)
        return output

    found: list[Logits | None] = []
    head = _sources(arguments)[0][1].head
    if layer_record(owner).lets_tensors_escape or not backend().origins.can_read():
        return function(*arguments[0], **arguments[1])
    inside = compat.layers_in_order(owner) if isinstance(owner, keras.Layer) else []
    output = recomputed(backend().origins.readable, reading, arguments, inside)
    cause = f"{owner.name!r} is no elementwise function of the logits and constants alone"
    return _noted(output, found[0] or Logits(head, unchanged, lambda: cause))


def _read(x: Tensor, head: Source, seen: dict[int, tuple[Tensor, Logits | None]]) -> Logits | None:
    """From the ops that made `x`. None unless they are elementwise in the logits of that head."""
    if id(x) not in seen:
        seen[id(x)] = x, _read_anew(x, head, seen)  # Holding it keeps its id.
    return seen[id(x)][1]


def _read_anew(x: Tensor, head: Source, seen: dict[int, Nested]) -> Logits | None:
    origins = backend().origins
    if (noted := compat.origin_of(x)) is not None:
        return noted if noted.head is head else None
    if not len(x.shape) and (value := origins.constant_of(x)) is not None:
        dtype = keras.backend.standardize_dtype(x.dtype)
        return Logits(head, lambda _: ops.convert_to_tensor(value, dtype), lambda: None)
    origin = origins.origin_of(x)
    if isinstance(origin, View):
        shape = tuple(origin.operand.shape)
        is_copy = shape == tuple(x.shape) and list(origin.dims) == list(range(len(shape)))
        return _read(origin.operand, head, seen) if is_copy or not shape else None
    if not isinstance(origin, Elementwise):
        return None
    function, read = origin.function, [_read(each, head, seen) for each in origin.operands]
    if len(parts := list(filter(None, read))) < len(read):
        return None
    return Logits(
        head,
        lambda tile: function(*(part.finish(tile) for part in parts)),
        lambda: next(filter(None, (part.obstacle() for part in parts)), None),
    )


def note_function(function: Function, arguments: Nested, output: Tensor, is_known: bool) -> None:
    """For a function of logits that is Keras's own. `is_known` says that it is tokenwise."""
    leaves, sources = keras.tree.flatten(arguments), _sources(arguments)
    if not sources or any(origin.head is not sources[0][1].head for _, origin in sources):
        return
    origins = {id(x): origin for x, origin in sources}

    def apply(value_of: Callable[[Logits], Tensor]) -> Tensor:
        given = [value_of(origins[id(x)]) if id(x) in origins else x for x in leaves]
        args, kwargs = keras.tree.pack_sequence_as(arguments, given)
        with compat.inner_stateless_scope((), ()):  # A loss that it adds has been added.
            return function(*args, **kwargs)

    def obstacle() -> str | None:
        if earlier := next(filter(None, (origin.obstacle() for _, origin in sources)), None):
            return earlier
        like = sources[0][0]
        if is_known or backend().autodiff.is_elementwise(lambda x: apply(lambda _: x), like):
            return None
        return "what follows the head is not elementwise"

    def finish(tile: Tensor) -> Tensor:
        return apply(lambda origin: origin.finish(tile))

    compat.set_origin(output, Logits(sources[0][1].head, finish, obstacle))


def _present_value(read: dict[int, Tensor], variable: keras.Variable) -> Tensor:
    if id(variable) not in read:
        read[id(variable)] = backend().arrays.read(compat.uncast_value(variable))
    return read[id(variable)]


def _sources(arguments: Nested) -> list[tuple[Tensor, Logits]]:
    traced = filter(backend().arrays.is_traced, keras.tree.flatten(arguments))
    return [(x, origin) for x in traced if (origin := compat.origin_of(x)) is not None]


def _noted(output: Nested, logits: Logits) -> Nested:
    if backend().arrays.is_traced(output):
        compat.set_origin(output, logits)
    return output


def _plain(layer: keras.Layer, cause: str) -> str:
    return f"in the head {layer.name!r}, {cause}"


def _activation_obstacle(
    layer: keras.Layer, activation: Function | None, like: Tensor
) -> str | None:
    if activation in (None, *_SOFTMAXES) or backend().autodiff.is_elementwise(activation, like):
        return None
    return _plain(layer, "the activation is not elementwise")


def _is_softmax(operation: keras.Operation, kwargs: dict[str, object]) -> bool:
    if type(operation) is layers.Softmax:
        return keras.tree.flatten(operation.axis) == [-1] and kwargs.get("mask") is None
    return type(operation) is layers.Activation and operation.activation in _SOFTMAXES
