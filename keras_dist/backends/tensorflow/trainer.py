"""The TensorFlow trainer: its steps get whole batches as arguments, and split them."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.tensorflow.tensors import to_plain
from keras_dist.backends.tensorflow.tracer import trace_step
from keras_dist.compat.patching import Hooks
from keras_dist.hooks import calls
from keras_dist.sharding.batch_layout import lay_out_batch
from keras_dist.backends.batches import elements_of, peek, shapes_of
from keras_dist.layout import optimizers, placing
from keras_dist.model.inventory import is_built
from keras_dist.model.policy import Policy, using
from keras_dist.model.records import layer_record, policy_of
from keras_dist.parallel.manual.local_ops import UnknownSizeError


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.trainer_class(), "_make_function", _make_function)
    hooks.wrap(compat.trainer_class(), "make_predict_function", _make_predict_function)
    # Keras restores no loss or optimizer for a class whose `compile` is not the base class's.
    hooks.wrap(compat.Trainer, "compile", _compile)


def _compile(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    original(model, *args, **kwargs)
    layer_record(model).asked_for_xla = given.get("jit_compile") is True


def _make_function(original: Callable[..., Any], model: Any, step: Callable[..., Any]) -> Any:
    policy = _policy_for_step(model)
    if policy is None:
        return original(model, step)

    def make() -> Callable[[Any], Any]:
        function = original(model, lambda data: step(lay_out_batch(data, policy)))
        return lambda batch: function(iter([batch]))

    on_batch = _StepFunction(make, "train" if step == model.train_step else "test")

    def run(iterator: Any) -> Any:
        # Inside the graph, an iterator would hide from the partitioner how many rows there are.
        batches, _ = peek(model, iterator)
        # Some of Keras's results depend on which sizes are known while tracing.
        in_graph = compat.tensorflow_reads_batches_in_graph(model)
        spec = getattr(iterator, "element_spec", None) if in_graph else None
        return _run(model, policy, on_batch, batches, spec)

    return run


def _make_predict_function(original: Callable[..., Any], model: Any, force: bool = False) -> Any:
    policy = _policy_for_step(model)
    if policy is None or (model.predict_function is not None and not force):
        return original(model, force)

    def make() -> Callable[[Any], Any]:
        original(model, True)
        function, model.predict_function = model.predict_function, run
        return lambda batches: function(lay_out_batch(batches, policy))

    def run(batches: list[Any]) -> Any:
        return _run(model, policy, on_batches, batches)

    on_batches = _StepFunction(make, "predict")
    return None


class _StepFunction:
    """Keras's function or, once a manual region has needed every size, one for each shape."""

    def __init__(self, make: Callable[[], Callable[[Any], Any]], kind: str) -> None:
        self.kind, self.has_run = kind, False
        self._make = make
        self.forget_traces()

    def forget_traces(self) -> None:
        self._general = self._make()
        self._by_spec: dict[str, Any] = {}
        self._by_shapes: dict[str, Any] = {}

    def __call__(self, batch: Any, spec: Any = None) -> Any:
        if not self._by_shapes:
            refusals = UnknownSizeError.raised
            try:
                return self._traced_with(spec)(batch)
            except Exception:
                if UnknownSizeError.raised == refusals:
                    raise
        shapes = shapes_of(batch)
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = self._make()
        return self._by_shapes[shapes](batch)

    def _traced_with(self, spec: Any) -> Callable[[Any], Any]:
        if spec is not None and repr(spec) not in self._by_spec:
            self._by_spec[repr(spec)] = tf.function(self._general, [spec], autograph=False)
        return self._general if spec is None else self._by_spec[repr(spec)]


def _policy_for_step(model: Any) -> Policy | None:
    policy = policy_of(model)
    if policy and (model._distribute_strategy or tf.distribute.has_strategy()):
        raise ValueError(
            f"The model {model.name!r} is under both a tf.distribute strategy and {policy}. "
            "Build and train it outside strategy.scope()."
        )
    # Where there is a GPU, Keras turns XLA on by itself. Here that would compile each device's
    # ops between every two transfers, and take several times as long to the first step.
    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    if policy and has_gpu and not layer_record(model).asked_for_xla:
        model.jit_compile = False
    return policy


def _run(
    model: Any, policy: Policy, step: _StepFunction, batches: list[Any], spec: Any = None
) -> Any:
    optimizer = getattr(model, "optimizer", None)
    was_built = optimizer is None or optimizer.built
    was_reported = layer_record(model).reported
    with using(policy):
        with layer_record(model).lock:
            _prepare(model, policy, step, batches)
        try:
            results = (
                step(batches) if step.kind == "predict" else [step(b, spec) for b in batches][-1]
            )
        except BaseException:
            if not was_built:
                # A `tf.function` may make variables only in its first call, even if that failed.
                placing.forget_compiled_functions([model], ("train_function",))
            raise
    if not was_reported or (optimizer is not None and optimizer.built and not was_built):
        # The step may have made the slots, and in some models the weights too.
        layer_record(model).reported = False
        placing.review(model, policy)
    # Callbacks and Keras's concatenation get ordinary tensors, and devices do not keep them.
    return keras.tree.map_structure(to_plain, results)


def _prepare(model: Any, policy: Policy, step: _StepFunction, batches: list[Any]) -> None:
    if not layer_record(model).reported:
        _build(model, batches[0])
        placing.place_late_variables(model, policy)
        placing.review(model, policy)
        calls.before_first_step(model)
    largest = max(batches, key=elements_of)
    if not step.has_run and policy.wants_plan(model, step.kind):
        _plan(model, policy, step.kind, largest)
    elif policy.outgrows_plan(model, step.kind, largest):
        policy.plan_step(model, step.kind, largest)
        step.forget_traces()
    step.has_run = True


def _plan(model: Any, policy: Policy, kind: str, batch: Any) -> None:
    """The plan counts the slots, which Keras would make only in the step."""
    if kind == "train" and not all(x.built for x in optimizers.optimizers_of(model).values()):
        if type(model).train_step is not keras.Model.train_step:
            trace_step(model, kind, batch)  # Only it knows which optimizer trains which weights.
        elif is_built(model) and not model.optimizer.built:
            optimizers.build_provisionally(model.optimizer, model.trainable_variables)
    policy.plan_step(model, kind, batch)


def _build(model: Any, batch: Any) -> None:
    """Builds before the first step, so that rules are checked before any weight changes."""
    inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
    dense = all(hasattr(x, "__array__") for x in keras.tree.flatten(inputs))
    if model.built or not dense or model.run_eagerly:
        return
    # A model that cannot be called this way is built by its step, which reports real faults.
    with contextlib.suppress(Exception):
        symbolic = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)
        compat.compute_output_spec(model, symbolic)
