"""Keras's trainers and callbacks."""

from typing import Any

import keras

from keras_dist.compat.layers import all_layers
from keras_dist.compat.lookup import View, keras_module, name_in, private
from keras_dist.compat.losses import given_metrics
from keras_dist.core.types import Function, Transform

JAX_STATE, JAX_STATE_IS_SYNCED = "_jax_state", "_jax_state_synced"


def trainer_module() -> Any:
    return keras_module(f"backend.{keras.backend.backend()}.trainer")


def why_not_jitted(model: keras.Model) -> str:
    """Returns why a model's step is not compiled, and the remedy. Keras may turn jit off itself."""
    unable = [layer for layer in all_layers(model) if not layer.supports_jit]
    if unable and not model.run_eagerly:
        return (
            f"its layer {unable[-1].name!r} ({type(unable[-1]).__name__}) has supports_jit=False. "
            "Move that layer into the data pipeline."
        )
    return "it has run_eagerly=True or jit_compile=False. Compile it without those."


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Returns the model's metrics, with those from `compile` that Keras lists only after a step."""
    found = [*model.metrics, *given_metrics(model)]
    return [metric for metric in found if isinstance(metric, keras.metrics.Metric)]


def tracked_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the metrics that the model's layers hold, whatever its `metrics` lists."""
    return [metric for layer in model._flatten_layers() for metric in layer._metrics]


def model_of(callback: keras.callbacks.Callback) -> keras.Model:
    """Returns a callback's model, without the sync of every variable that `.model` causes."""
    return getattr(callback, "_model", None)


class ModelView(View):
    initial_epoch, nested_state = private("_initial_epoch"), private("_create_nested_dict")
    step_loop = private("_make_function")
    """Makes the function that runs the steps of one execution."""


def has_tf_strategy(model: keras.Model) -> bool:
    return bool(getattr(model, "_distribute_strategy", None))


def stacked_step_loop(
    step: Function, jit: Transform, count: int, concatenate: Transform | None
) -> Function:
    """Returns Keras 3.16's function that runs `count` steps on JAX. `jit` wraps its scan."""
    build_scan, build_loop = (
        getattr(trainer_module(), name_in(trainer_module(), f"_build_multi_step_{part}"))
        for part in ("scan", "iterator_step")
    )
    scan = jit(build_scan(step, count, bool(concatenate)))
    joined = concatenate and concatenate(trainer_module()._concatenate_outputs)
    return build_loop(step, scan, count, bool(concatenate), joined)


class BackupView(View):
    weights_path, metadata_path = private("_weights_path"), private("_training_metadata_path")
    epoch, last_batch = private("_current_epoch"), private("_last_batch_seen")
    is_due, load = private("_should_save_on_batch"), private("_load_model")


def predict_in_order(callbacks: keras.callbacks.CallbackList) -> None:
    """Makes the callbacks of `predict` run synchronously, not in Keras's thread pool."""
    callbacks._async_predict = False


def overridden(model: keras.Model, *names: str) -> str | None:
    """Returns the first of these methods of `keras.Model` that the model has replaced."""
    own = (getattr(type(model), x, None) is not getattr(keras.Model, x, None) for x in names)
    return next(
        (x for x, is_own in zip(names, own, strict=True) if is_own or x in vars(model)), None
    )


def takes_training(model: keras.Model) -> bool:
    return model._call_has_training_arg
