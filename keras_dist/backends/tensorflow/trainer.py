"""Running the steps of Keras's TensorFlow trainer, which take global batches and shard them."""

import contextlib
import gc
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import keras
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from keras_dist import compat
from keras_dist.backends.batches import Replay, elements_of, longest_of, shapes_of, take
from keras_dist.backends.step_protocol import StepInputs, StepSettings
from keras_dist.backends.tensorflow import arrays, execution, tracer
from keras_dist.backends.tensorflow.accumulation import watch_variables as watch_variables
from keras_dist.backends.tensorflow.flops import model_flops
from keras_dist.backends.tensorflow.generation import generator as generator
from keras_dist.backends.tensorflow.lowering import Partitioned
from keras_dist.backends.tensorflow.memory import temporary_bytes
from keras_dist.core import scores
from keras_dist.core.spec import used_axes
from keras_dist.core.types import Device, Function, Nested, Shape, StepKind, Transform, unchanged
from keras_dist.runtime import signals
from keras_dist.runtime.trace import tracing

_ASKED_FOR_XLA = "_keras_dist_asked_for_xla"
_REFUSALS_FOR_STATIC_SHAPES = 2
"""Retraces until shapes are static, as attention and regions need. The fused loss needs one."""


def take_inputs(model: keras.Model, kind: StepKind, arguments: Sequence[Nested]) -> StepInputs:
    (source,) = arguments
    if kind == "predict":
        return StepInputs(source, lambda: (source,))
    # Inside the graph, an iterator would hide from the partitioner how many rows there are.
    batches = take(source, model.steps_per_execution)
    return StepInputs(batches, lambda: (Replay(batches, source),))


class TensorFlowRunner:
    """Runs a step in one traced function, or in one per batch shape if it needs static sizes."""

    def __init__(
        self, model: keras.Model, settings: StepSettings, stock: Callable[[], Function]
    ) -> None:
        if compat.has_tf_strategy(model) or tf.distribute.has_strategy():
            raise ValueError(
                f"The model {model.name!r} is under both a tf.distribute strategy and one of "
                "keras_dist's distributions. Build and train it outside strategy.scope()."
            )
        # Where there is a GPU, Keras turns XLA on by itself. Here that would compile each device's
        # ops between every two transfers, and take several times as long to the first step.
        if tf.config.list_physical_devices("GPU") and not vars(model).get(_ASKED_FOR_XLA):
            model.jit_compile = False
        self._model, self._settings, self._stock = model, settings, stock
        self._general = self._make()
        self._functions: dict[tuple[str, str], Function] = {}
        self._refusals = 0

    def __call__(self, inputs: StepInputs) -> Nested:
        model, (source,) = self._model, inputs.arguments()
        if self._settings.kind == "predict":
            results = self._run(source, None)
        else:
            # Some of Keras's results depend on which sizes are known while tracing, and it traces
            # with the dataset's shapes where it reads batches in the graph.
            in_graph = compat.IS_KERAS_3_15 or model.steps_per_execution > 1
            spec = source.element_spec if in_graph and not model.run_eagerly else None
            results = [self._run(batch, spec) for batch in inputs.batches][-1]
        # Callbacks and Keras's concatenation get ordinary tensors, and devices do not keep them.
        return keras.tree.map_structure(execution.to_plain, results)

    def lower(self, inputs: StepInputs) -> Partitioned:
        batch = max(inputs.batches, key=elements_of)
        model, (kind, _, transform, *_) = self._model, self._settings
        block, _ = tracer.trace_step(model, kind, batch)
        flops = model_flops(block, self._settings.roles.mesh)
        return Partitioned(tracer.concrete_step(model, kind, batch, transform), flops)

    def peak_bytes(self, inputs: StepInputs) -> int:
        model, settings = self._model, self._settings
        batch = max(inputs.batches, key=elements_of)
        block, _ = tracer.trace_step(model, settings.kind, batch, settings.transform)
        state, by_shape = 0, dict[Shape, int]()
        for variable in (*model.variables, *model.optimizer.variables):
            stored = compat.stored_value(variable)
            placement = arrays.placement_of(stored)
            count = placement.mesh.count(used_axes(placement.spec)) if placement else 1
            by_shape.setdefault(tuple(stored.shape), count)
            state += stored.shape.num_elements() * stored.dtype.size // count
        by_rows = settings.roles.mesh.count(settings.roles.tokens)
        return state + temporary_bytes(block, lambda value: by_shape.get(value.dims, by_rows))

    def _make(self) -> Function:
        kind, transform = self._settings.kind, self._settings.transform
        if kind == "predict":
            return signals.allowed()(transform(self._stock()))
        step = signals.allowed()(transform(getattr(self._model, f"{kind}_step")))
        loop = compat.ModelView(self._model).step_loop(step)
        return lambda batch: loop(iter([batch]))

    def _run(self, batch: Nested, spec: Nested) -> Nested:
        """Runs one batch. If tracing fails on an unknown size, retries with more sizes known."""
        longest = longest_of(batch)
        is_long = scores.is_long(longest, longest)  # Short traces store attention scores.
        while True:
            shapes = shapes_of(batch) if self._refusals else ""
            can_refuse = self._refusals < _REFUSALS_FOR_STATIC_SHAPES
            signature = spec if can_refuse else None
            if (key := (shapes, repr((signature, is_long)))) not in self._functions:
                made = self._make() if shapes or is_long else self._general
                self._functions[key] = (
                    made if signature is None else tf.function(made, [signature], autograph=False)
                )
            errors: list[Exception] = []
            known_batch, may_be_long = batch if shapes else None, is_long if can_refuse else None
            trace = tracing(size_errors=errors, batch=known_batch, may_be_long=may_be_long)
            try:
                # Ctrl-C would corrupt TensorFlow's cache of traces. It is allowed within a trace.
                with trace, signals.held():
                    return self._functions[key](batch)
            except Exception:
                if not errors or not can_refuse:
                    raise
            self._refusals += 1


runner = TensorFlowRunner


def sync(model: keras.Model) -> None:
    """Does nothing, since the steps assign to the variables directly."""


@contextlib.contextmanager
def contexts_restored() -> Iterator[None]:
    """Restores TensorFlow's graph stacks and eager mode if Ctrl-C leaves them half changed."""
    state = context.context()._thread_local_data
    stacks = ops._default_graph_stack.stack, context.context().context_switches.stack
    is_eager, depths = state.is_eager, list(map(len, stacks))
    try:
        yield
    except BaseException as error:
        if any(isinstance(each, KeyboardInterrupt) for each in _causes(error)):
            # Half-closed context managers must end now, and not at some later collection.
            for each in _causes(error):
                traceback.clear_frames(each.__traceback__)
            gc.collect()
            state.is_eager = is_eager
            for stack, depth in zip(stacks, depths, strict=True):
                del stack[depth:]
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _no_context(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


moving_variables = optimizer_state = metrics_state = _no_context


def scheduling(model: keras.Model, settings: StepSettings) -> Transform:
    return unchanged


def stacks_batches(model: keras.Model) -> bool:
    return False


def reads_ahead(platform: str) -> bool:
    return True


def memory_shortage(error: BaseException) -> None:
    """Returns None: no compiler sees the whole step, so none refuses it as too large."""


def note_jit_compile(
    original: Function, model: keras.Model, /, *args: object, **kwargs: object
) -> None:
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    original(model, *args, **kwargs)
    vars(model)[_ASKED_FOR_XLA] = given.get("jit_compile") is True


def stock_data_parallel(devices: Sequence[Device]) -> AbstractContextManager[object]:
    return tf.distribute.MirroredStrategy([f"/{device}" for device in devices]).scope()
