"""The TensorFlow trainer: its steps get whole batches as arguments, and split them."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_dist import compat
from keras_dist.backends.tensorflow.tensors import to_plain
from keras_dist.hooks.batches import lay_out_batch
from keras_dist.hooks.wrapping import Hooks
from keras_dist.layout import placing
from keras_dist.layout.policy import Policy, using
from keras_dist.layout.records import layer_record, policy_of


def register(hooks: Hooks) -> None:
    hooks.wrap(compat.trainer_class(), "_make_function", _make_function)
    hooks.wrap(compat.trainer_class(), "make_predict_function", _make_predict_function)


def _make_function(original: Callable[..., Any], model: Any, step: Callable[..., Any]) -> Any:
    policy = _policy_for_step(model)
    if policy is None:
        return original(model, step)
    function = original(model, lambda data: step(lay_out_batch(data, policy)))

    def on_batch(batch: Any) -> Any:
        return function(iter([batch]))

    traced: dict[str, Any] = {}

    def run(iterator: Any) -> Any:
        # Inside the graph, an iterator would hide from the partitioner how many rows there are.
        batches = list(itertools.islice(iterator, model.steps_per_execution))
        if not batches:
            raise StopIteration
        call = on_batch
        if hasattr(iterator, "element_spec") and compat.tensorflow_reads_batches_in_graph(model):
            # Some of Keras's results depend on which sizes are known while tracing.
            spec = iterator.element_spec
            if repr(spec) not in traced:
                traced[repr(spec)] = tf.function(on_batch, [spec], autograph=False)
            call = traced[repr(spec)]
        return _run(model, policy, batches[0], lambda: [call(batch) for batch in batches][-1])

    return run


def _make_predict_function(original: Callable[..., Any], model: Any, force: bool = False) -> Any:
    policy = _policy_for_step(model)
    if policy is None or (model.predict_function is not None and not force):
        return original(model, force)
    original(model, force)
    function = model.predict_function

    def run(batches: list[Any]) -> Any:
        return _run(model, policy, batches[0], lambda: function(lay_out_batch(batches, policy)))

    model.predict_function = run
    return None


def _policy_for_step(model: Any) -> Policy | None:
    policy = policy_of(model)
    if policy and (model._distribute_strategy or tf.distribute.has_strategy()):
        raise ValueError(
            f"The model {model.name!r} is under both a tf.distribute strategy and {policy}. "
            "Build and train it outside strategy.scope()."
        )
    return policy


def _run(model: Any, policy: Policy, batch: Any, step: Callable[[], Any]) -> Any:
    optimizer = getattr(model, "optimizer", None)
    was_built = optimizer is None or optimizer.built
    was_reported = layer_record(model).reported
    with using(policy):
        if not was_reported:
            _build(model, batch)
            placing.place_late_variables(model, policy)
            placing.review(model, policy)
        try:
            results = step()
        except Exception:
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
