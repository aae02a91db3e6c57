"""Computing a step's loss and metrics from the head's input, which leaves the logits dead code."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.cluster.topology import platform_of
from keras_dist.core.formatting import format_bytes
from keras_dist.core.hardware import GIB
from keras_dist.core.types import Function, Nested, Shape, StepKind, Tensor, Transform
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.ops.loss import passes
from keras_dist.ops.loss.tiles import Measure, Results, TiledHead
from keras_dist.ops.loss.tiling import FEWEST_LOGITS, Tiling
from keras_dist.runtime.trace import UnknownSizeError, current_trace, tracing
from keras_dist.training.fused_loss import eligibility


@dataclass
class _Fusion:
    """One trace of a step."""

    model: keras.Model
    policy: Policy
    room: float
    """The bytes of a device that the loss may take."""
    loss_scale: Callable[[], Tensor] | None
    """None in a step that takes no gradients."""
    metrics: list[tuple[keras.Metric, Tensor, Tensor]] | None = None
    """While the model's loss is computed: each metric, with its labels and its output."""
    values: dict[int, Tensor] = field(default_factory=dict)
    """What the tiles have computed for each metric, by its id."""
    label_shapes: dict[int, Shape] = field(default_factory=dict)
    """By the labels' ids, where the trace leaves their sizes open."""
    paths: list[str] = field(default_factory=list)
    reducible_bytes: int = 0
    """The most that a loss takes for which there is a path that takes less."""

    @property
    def is_stock(self) -> bool:
        """Whether Keras's own code reduces the loss, so that each token's weight is known early."""
        return not compat.overridden(self.model, *eligibility.READERS)


def applies(model: keras.Model, kind: StepKind, policy: Policy) -> bool:
    return kind != "predict" and not eligibility.model_obstacle(model, policy)


def transform(model: keras.Model, kind: StepKind, policy: Policy, room: float) -> Transform:
    """Each loss takes the fastest path that needs at most `room` bytes, or else the smallest."""

    def wrap(step: Function) -> Function:
        def run(*arguments: Nested) -> Nested:
            def loss_scale() -> Tensor:
                with backend().trainer.optimizer_state(model, arguments):
                    return model.optimizer.scale_loss(ops.ones(()))

            fusion = _Fusion(model, policy, room, loss_scale if kind == "train" else None)
            with tracing(fused_loss=fusion):
                results = step(*arguments)
            paths = layer_record(model).loss_paths
            paths[kind] = max(fusion.paths, key=_is_fused, default=_plain(eligibility.NO_HEAD))
            if kind == "train":
                layer_record(model).loss_bytes = fusion.reducible_bytes
            return results

        return run

    return wrap


def describe(model: keras.Model, policy: Policy) -> str:
    """Which path the loss takes, and why."""
    paths = layer_record(model).loss_paths
    traced = next(
        (paths[k] for k in ("train", "test") if getattr(model, f"{k}_function") and k in paths),
        None,
    )
    if traced and not eligibility.model_obstacle(model, policy):
        return traced
    if obstacle := eligibility.expected_obstacle(model, policy):
        return _plain(obstacle)
    when = "are large" if _prefers_tiles(policy) else "would not fit"
    return f"fused with the output projection, in tiles, for any batch whose logits {when}"


def _prefers_tiles(policy: Policy) -> bool:
    """A CPU is faster with tiles that stay in its cache. An accelerator only pays for the loop."""
    return policy.fused_loss != "auto" or platform_of(policy.abstract_mesh) == "cpu"


def _plain(obstacle: str) -> str:
    return f"plain, because {obstacle}"


def _is_fused(path: str) -> bool:
    return path.startswith("fused")


def compute_loss(
    original: Function,
    model: keras.Model,
    /,
    x: Nested = None,
    y: Nested = None,
    y_pred: Nested = None,
    *args: object,
    **kwargs: object,
) -> Tensor:
    fusion = current_trace().fused_loss
    with contextlib.ExitStack() as stack:
        if fusion and fusion.model is model and y is not None and fusion.is_stock:
            fusion.metrics = compat.metrics_by_output(model, y, y_pred)
            if (batch := current_trace().batch) is not None:
                pairs = zip(*map(keras.tree.flatten, (y, batch[1])), strict=True)
                fusion.label_shapes = {id(x): tuple(getattr(own, "shape", ())) for x, own in pairs}
            stack.callback(setattr, fusion, "metrics", None)
        return original(model, x, y, y_pred, *args, **kwargs)


def call_loss(
    original: Function,
    loss: keras.Loss,
    y_true: Nested,
    y_pred: Nested,
    sample_weight: Nested = None,
) -> Tensor:
    fusion = current_trace().fused_loss
    if not backend().arrays.is_traced(y_pred):
        return original(loss, y_true, y_pred, sample_weight)
    if compat.origin_of(y_pred) is not None and eligibility.loss_obstacle(loss):
        # Keras's cast would lose the note that `keras_dist.ops` need in a user's own loss.
        y_pred = compat.with_notes_of(y_pred, ops.convert_to_tensor(y_pred, loss.dtype), own=False)
    if fusion is None or fusion.metrics is None:
        is_known = not eligibility.loss_obstacle(loss)
        values = _in_shared_pass(_per_token(loss), y_true, y_pred) if is_known else None
        own = loss if values is None else _reducing(loss, values, y_true, y_pred)
        return original(own, y_true, y_pred, sample_weight)
    metrics = [
        (metric, labels)
        for metric, labels, output in fusion.metrics
        if output is y_pred and eligibility.reads_outputs(metric)
    ]
    if obstacle := _obstacle(fusion, loss, metrics, y_true, y_pred):
        fusion.paths.append(_plain(obstacle))
        return original(loss, y_true, y_pred, sample_weight)
    tokens = _tokens_of(fusion, y_true, y_pred)
    if (tiling := _choose_tiling(fusion, y_pred, tokens)) is None:
        return original(loss, y_true, y_pred, sample_weight)

    def reduce(values: Tensor) -> Tensor:
        return original(_reducing(loss, values, y_true, y_pred), y_true, y_pred, sample_weight)

    # The reduction is linear, so its gradient anywhere is the weight of each token.
    weights: Sequence[Tensor] = ()
    scale, logits = None, compat.origin_of(y_pred)
    if fusion.loss_scale:
        scale, zeros = ops.cast(fusion.loss_scale(), loss.dtype), ops.zeros(tokens, loss.dtype)
        weights, _ = backend().autodiff.gradient(
            lambda x: (ops.sum(reduce(x)) * scale, ()), [zeros]
        )

    def measure(function: Function, labels: Tensor) -> Measure:
        return Measure(lambda own, tile: function(own, logits.finish(tile)), labels)

    measures = [measure(compat.function_of(metric), labels) for metric, labels in metrics]
    head = TiledHead([logits.head.projection()], tokens, tiling, logits.head.knows_layouts)
    results = head.run([measure(_per_token(loss), y_true), *measures], weights)
    for (metric, _), values in zip(metrics, results.values[1:], strict=True):
        fusion.values[id(metric)] = values
    total = reduce(results.values[0])
    return total if scale is None else _with_gradients(total, results, scale)


def _per_token(loss: keras.Loss) -> Function:
    return lambda *given: loss.call(*(ops.convert_to_tensor(x, loss.dtype) for x in given))


def _reducing(loss: keras.Loss, values: Tensor, y_true: Tensor, y_pred: Tensor) -> keras.Loss:
    """Returns a twin of the loss that takes the tokens' values as given."""
    like = _per_token(loss)(y_true, y_pred)  # Only its shape and its mask are used.
    return compat.with_function(
        loss, lambda *_: compat.with_notes_of(like, ops.reshape(values, ops.shape(like)))
    )


def _in_shared_pass(function: Function, y_true: Tensor, y_pred: Tensor) -> Tensor | None:
    """Returns a function's value for each token, where the user's code calls Keras's own."""
    fusion, logits = current_trace().fused_loss, compat.origin_of(y_pred)
    if logits is None or not backend().arrays.is_tensor(y_true) or passes.obstacle(y_pred):
        return None
    if fusion and fusion.is_stock and not any(map(_is_fused, fusion.paths)):
        return None  # The logits exist anyway.
    tokens, mesh = tuple(y_pred.shape[:-1]), logits.head.policy.abstract_mesh
    is_large = (
        math.prod(y_pred.shape) // len(mesh.devices) >= FEWEST_LOGITS or logits.head.frozen.terms
    )
    if not is_large or tuple(y_true.shape) not in (tokens, (*tokens, 1)):
        return None
    return passes.per_token(function, ops.reshape(y_true, tokens), [y_pred])


def _obstacle(
    fusion: _Fusion,
    loss: keras.Loss,
    metrics: list[tuple[keras.Metric, Tensor]],
    y_true: Tensor,
    y_pred: Tensor,
) -> str | None:
    logits = compat.origin_of(y_pred)
    if obstacle := eligibility.NO_HEAD if logits is None else logits.obstacle():
        return obstacle
    if logits.head is logits.head.frozen and fusion.loss_scale:
        return "the logits have no gradient"
    readers = (metric for metric, _ in metrics)
    if obstacle := eligibility.loss_obstacle(loss) or eligibility.metrics_obstacle(readers):
        return obstacle
    labels = [y_true, *(labels for _, labels in metrics)]
    if not all(map(backend().arrays.is_tensor, labels)):
        return "the labels are not a dense tensor"
    tokens = _tokens_of(fusion, y_true, y_pred)
    shapes = [_shape_of(fusion, x) for x in labels]
    if not tokens or any(shape not in (tokens, (*tokens, 1)) for shape in shapes):
        return "there is not one label for each token"
    each = math.prod(tokens) * y_pred.shape[-1] // len(fusion.policy.abstract_mesh.devices)
    return (
        f"the logits are small: {format_bytes(4 * each)} a device" if each < FEWEST_LOGITS else None
    )


def _shape_of(fusion: _Fusion, labels: Tensor) -> Shape:
    shape = fusion.label_shapes.get(id(labels), tuple(labels.shape))
    if None in shape:
        raise UnknownSizeError("The fused loss needs the batch's sizes. Pass fused_loss=False.")
    return shape


def _tokens_of(fusion: _Fusion, y_true: Tensor, y_pred: Tensor) -> Shape:
    """The logits' shape without the classes. A size that is left open is that of the labels."""
    sizes = zip(
        y_pred.shape[:-1], (*_shape_of(fusion, y_true), *[1] * len(y_pred.shape)), strict=False
    )
    return tuple(known if own is None else own for own, known in sizes)


def _choose_tiling(fusion: _Fusion, y_pred: Tensor, tokens: Shape) -> Tiling | None:
    """None for the plain path. It notes the choice."""
    head, policy, classes = compat.origin_of(y_pred).head, fusion.policy, y_pred.shape[-1]
    tilings, mesh = head.tilings(tokens), policy.abstract_mesh
    needs: dict[Tiling | None, int] = {}  # From the fastest path to the smallest.
    if not _prefers_tiles(policy):
        own_head = 2 * head.hidden.shape[-1] * classes // mesh.count(next(iter(tilings)).class_axes)
        itemsize = np.dtype(head.layer.compute_dtype).itemsize
        needs[None] = (math.prod(tokens) * classes // len(mesh.devices) + own_head) * itemsize
    needs.update(tilings.items())
    smallest = min(needs, key=needs.__getitem__)
    # Whoever asks for microbatches or offloading is trading time for memory, unless for a pipeline.
    is_tight = policy.offload or (policy.microbatches > 1 and not policy.roles.stages)
    room = min(fusion.room, GIB) if is_tight else fusion.room
    chosen = next((each for each, size in needs.items() if size <= room), smallest)
    if chosen != smallest:
        fusion.reducible_bytes = max(fusion.reducible_bytes, needs[chosen])
    why = "the logits fit" if smallest else "tiles would save nothing"
    fusion.paths.append(
        head.path_for(chosen, tokens) if chosen else _plain(f"that is faster, and {why}")
    )
    return chosen


def _with_gradients(total: Tensor, results: Results, scale: Tensor) -> Tensor:
    @ops.custom_gradient
    def attach(total: Tensor, *operands: Tensor) -> tuple[Tensor, Function]:
        def backward(upstream: Tensor) -> tuple[Tensor, ...]:
            factor = ops.mean(upstream) / scale
            pairs = zip(results.gradients, operands, strict=True)
            return upstream, *(
                ops.cast(ops.cast(g, factor.dtype) * factor, x.dtype) for g, x in pairs
            )

        return total, backward

    return attach(total, *results.operands)


def update_metric(
    original: Function,
    metric: keras.Metric,
    /,
    y_true: Nested,
    y_pred: Nested,
    *args: object,
    **kw: object,
) -> Nested:
    fusion = current_trace().fused_loss
    values = fusion.values.pop(id(metric), None) if fusion else None
    if values is None and eligibility.is_tokenwise(metric) and backend().arrays.is_traced(y_pred):
        values = _in_shared_pass(compat.function_of(metric), y_true, y_pred)
    if values is not None:
        like = compat.function_of(metric)(y_true, y_pred)
        metric = compat.with_function(metric, lambda *_: ops.reshape(values, ops.shape(like)))
    return original(metric, y_true, y_pred, *args, **kw)
