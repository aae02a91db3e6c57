"""A model's public methods run under its own distribution, wherever they are called."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend, cluster
from keras_dist.compat.patching import Hooks, wrapped
from keras_dist.hooks import adapters
from keras_dist.cluster.calls import calling
from keras_dist.training.layer_calls import exporting
from keras_dist.cluster.global_batch import check_same_batch, joined
from keras_dist.layout import placing
from keras_dist.model.inventory import lone_subject
from keras_dist.model.policy import active_policy, using
from keras_dist.model.records import policy_of
from keras_dist.specs import signals

STEPPING_METHODS = (
    "fit",
    "evaluate",
    "predict",
    "train_on_batch",
    "test_on_batch",
    "predict_on_batch",
)

_wrapped_generators: set[type] = set()


def register(hooks: Hooks) -> None:
    for name in STEPPING_METHODS:
        hooks.wrap(compat.trainer_class(), name, _under_own_distribution)
    for name in ("save", "save_weights", "load_weights"):
        hooks.wrap(keras.Model, name, _with_current_slots)
    hooks.wrap(compat.trainer_class(), "_symbolic_build", _uninterrupted_build)
    hooks.wrap(keras.Model, "export", _for_export)
    hooks.wrap(compat.export_archive_class(), "write_out", _for_export)
    hooks.wrap(compat.trainer_class(), "__init__", _model_init)


def _under_own_distribution(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    placing.sync(model)
    policy = placing.prepare(model)
    if policy is None:
        return original(model, *args, **kw)
    with using(policy), calling(original, model, policy, args, kw):
        if cluster.spans_processes(policy.grid) and original.__name__.endswith("_on_batch"):
            args, kw = _with_global_batch(original, model, policy, args, kw)
        if original.__name__ == "train_on_batch":
            adapters.warn_of_dead_adapters(model.trainable_variables)
        try:
            with compat.scopes_restored():
                return original(model, *args, **kw)
        finally:
            placing.sync(model)


def _uninterrupted_build(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    """A half-built optimizer would make its slots a second time."""
    optimizer = getattr(model, "optimizer", None)
    makes_slots = policy_of(model) and optimizer is not None and not optimizer.built
    with signals.held() if makes_slots else contextlib.nullcontext():
        return original(model, *args, **kw)


def _with_global_batch(method: Any, model: Any, policy: Any, args: Any, kwargs: Any) -> Any:
    bound = inspect.signature(method).bind(model, *args, **kwargs)
    parts = {
        name: bound.arguments[name]
        for name in ("x", "y", "sample_weight")
        if name in bound.arguments
    }
    if policy.auto_shard_dataset:
        check_same_batch([x for x in keras.tree.flatten(parts) if not _is_on_mesh(x)])
    else:
        bound.arguments.update(joined(parts, policy))
    return bound.args[1:], bound.kwargs


def _is_on_mesh(x: Any) -> bool:
    placement = backend().placement_of(x) if backend().is_tensor(x) else None
    return placement is not None and cluster.spans_processes(placement.mesh)


def _with_current_slots(original: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    placing.rebuild_stale_optimizer(model)
    return original(model, *args, **kw)


def _for_export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = exporting.set(True)
    try:
        with using(None if active_policy() else keras.distribution.distribution()):
            return original(*args, **kwargs)
    finally:
        exporting.reset(token)


def _model_init(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    _wrap_generate(type(model))
    original(model, *args, **kwargs)


def wrap_known_generators(base: Any = keras.Model) -> None:
    for subclass in base.__subclasses__():
        _wrap_generate(subclass)
        wrap_known_generators(subclass)


def _wrap_generate(model_class: type) -> None:
    """KerasHub's generating tasks are known by their methods, so that it need not be imported."""
    for owner in model_class.__mro__:
        if owner not in _wrapped_generators and {"generate", "make_generate_function"} <= set(
            vars(owner)
        ):
            _wrapped_generators.add(owner)
            owner.generate = wrapped(vars(owner)["generate"], _generate)  # type: ignore[attr-defined]


def _generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    policy = placing.prepare(model)
    if policy is not None:
        seeds = [lone_subject(v) for v in getattr(getattr(model, "sampler", None), "variables", ())]
        if any(seed.record.policy is not policy for seed in seeds):
            for seed in seeds:
                seed.record.role, seed.choice = "state", None
            placing.place_all(seeds, policy)
            model.generate_function = None
    return _under_own_distribution(original, model, *args, **kwargs)
