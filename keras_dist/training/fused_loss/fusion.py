"""Computing a step's loss and metrics from the head's input, which leaves the logits dead code."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
from keras import ops

from keras_dist import compat
from keras_dist.adapters import heads
from keras_dist.backends import backend
from keras_dist.cluster.topology import platform_of
from keras_dist.core.formatting import format_bytes
from keras_dist.core.types import Function, Nested, Shape, StepKind, Tensor, Transform
from keras_dist.model.policy import Policy
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import padded_axes
from keras_dist.ops.loss.tiles import Measure, Results, TiledHead
from keras_dist.ops.loss.tiling import FEWEST_LOGITS, Tiling, tiling_for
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


def note_logits(
    original: Function, operation: keras.Operation, /, *args: object, **kw: object
) -> Nested:
    return heads.call(functools.partial(original, operation), operation, (args, kw))


def note_cast(
    original: Function, policy: keras.DTypePolicy, /, x: Tensor, autocast: bool, dtype: str
) -> Tensor:
    result = original(policy, x, autocast, dtype)
    if current_trace().fused_loss and result is not x and backend().arrays.is_traced(x):
        cast = functools.partial(original, policy, autocast=autocast, dtype=dtype)
        heads.note_function(cast, ((x,), {}), result, True)
    return result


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
        if fusion and fusion.model is model and y is not None:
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
    if fusion is None or fusion.metrics is None or not backend().arrays.is_traced(y_pred):
        return original(loss, y_true, y_pred, sample_weight)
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

    def per_token(labels: Tensor, logits: Tensor) -> Tensor:
        return loss.call(*(ops.convert_to_tensor(x, loss.dtype) for x in (labels, logits)))

    like = per_token(y_true, y_pred)  # Only its shape and its mask are used.

    def reduce(values: Tensor) -> Tensor:
        twin = compat.with_function(
            loss, lambda *_: compat.with_notes_of(like, ops.reshape(values, ops.shape(like)))
        )
        return original(twin, y_true, y_pred, sample_weight)

    # The reduction is linear, so its gradient anywhere is the weight of each token.
    weights = scale = None
    if fusion.loss_scale:
        scale, zeros = ops.cast(fusion.loss_scale(), like.dtype), ops.zeros(tokens, like.dtype)
        (weights,), _ = backend().autodiff.gradient(
            lambda x: (ops.sum(reduce(x)) * scale, ()), [zeros]
        )
    measures = [Measure(compat.function_of(metric), labels) for metric, labels in metrics]
    projection = heads.projection_of(compat.origin_of(y_pred), fusion.policy)
    head = TiledHead(projection, tokens, tiling, not fusion.policy.plans)
    results = head.run([Measure(per_token, y_true), *measures], weights)
    for (metric, _), values in zip(metrics, results.values[1:], strict=True):
        fusion.values[id(metric)] = values
    total = reduce(results.values[0])
    return total if scale is None else _with_gradients(total, results, scale)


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
    count, width, mesh = math.prod(tokens), head.hidden.shape[-1], policy.abstract_mesh
    itemsize = np.dtype(head.layer.compute_dtype).itemsize
    is_free = policy.plans and backend().traits.has_uneven_shards
    gathered, split = (
        tiling_for(
            policy.head_roles(),
            count,
            width,
            classes,
            on_cpus=platform_of(mesh) == "cpu",
            splits_head=splits_head,
            padded_axes=None if is_free else padded_axes(head.layer, classes),
        )
        for splits_head in (False, True)
    )
    if not backend().autodiff.CAN_VECTORIZE and (gathered.class_axes or policy.plans):
        gathered = split  # Otherwise the head's gradient would be reduced after every tile.
    # From the fastest path to the smallest.
    needs: dict[Tiling | None, int] = {}
    if not _prefers_tiles(policy):
        own_head = 2 * width * classes // mesh.count(gathered.class_axes)
        needs[None] = (count * classes // len(mesh.devices) + own_head) * itemsize
    needs |= {each: each.bytes_held(width, classes, itemsize) for each in (gathered, split)}
    smallest = min(needs, key=needs.__getitem__)
    chosen = next((each for each, size in needs.items() if size <= fusion.room), smallest)
    if chosen != smallest:
        fusion.reducible_bytes = max(fusion.reducible_bytes, needs[chosen])
    if chosen is None:
        fusion.paths.append(
            _plain(
                "that is faster, and "
                + ("the logits fit" if smallest else "tiles would save nothing")
            )
        )
    else:
        how = " that travel to its shards" * bool(chosen.gathered_axes)
        fusion.paths.append(
            f"fused with {head.layer.name!r}, in {chosen.tiles} tiles{how}, because its logits "
            f"would take {format_bytes(4 * count * classes)}"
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
    if values is not None:
        like = compat.function_of(metric)(y_true, y_pred)
        metric = compat.with_function(metric, lambda *_: ops.reshape(values, ops.shape(like)))
    return original(metric, y_true, y_pred, *args, **kw)
