"""The fourth kind of step: KerasHub's `generate`, with its weights and its cache sharded."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np

from keras_dist import compat
from keras_dist.adapters import registry
from keras_dist.backends import backend
from keras_dist.backends.ownership import spans_processes
from keras_dist.cluster import meetings
from keras_dist.cluster.global_batch import batch_checksum
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.generation import cache_spec, roles_for
from keras_dist.core.types import Function, Nested, Shape, Tensor
from keras_dist.model import placing, preparation
from keras_dist.model.inventory import info_of
from keras_dist.model.policy import Policy, policy_of
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import current_trace, tracing
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.training.entry_points import is_on_mesh, under_own_distribution

_CACHES = ("cache", "past", "state")
"""KerasHub's names for the arguments that hold a cache have one of these words."""


@dataclass
class Generation:
    """One call of a language model's compiled `generate`."""

    roles: AxisRoles
    """Its batch axes are only those that divide the prompts."""
    variables: list[keras.Variable | None] = field(default_factory=list)
    """The variable behind each argument, on a backend whose step takes their values."""
    cache_bytes: dict[tuple[int, str], int] = field(default_factory=dict)
    """A device's bytes of each layer's caches. It is filled while the step is traced."""


class GenerateFunction:
    """Our `model.generate_function`."""

    def __init__(self, model: keras.Model, policy: Policy, stock: Callable[[], Function]) -> None:
        self._model, self._policy = model, policy
        limit = policy.compiler_memory_limit()
        self._run = backend().trainer.generator(model, policy.roles, limit, stock)

    def __call__(self, inputs: Nested, /, *args: Nested, **kwargs: Nested) -> Nested:
        model = self._model
        if model.run_eagerly or not hasattr(model, "sampler"):  # As for models that make images.
            return self._run(inputs, *args, **kwargs)
        shapes: list[Shape] = [getattr(x, "shape", ()) for x in keras.tree.flatten(inputs)]
        prompts = next((shape[0] for shape in shapes if len(shape)), 1)
        generation = Generation(roles_for(self._policy.roles, prompts))
        layer_record(model).cache_bytes = generation.cache_bytes
        with tracing(generation=generation):
            return self._run(inputs, *args, **kwargs)


def generate(original: Function, model: keras.Model, /, *args: object, **kwargs: object) -> Nested:
    policy = preparation.prepare(model)
    if policy is not None:
        seeds = [info_of(v) for v in getattr(getattr(model, "sampler", None), "variables", ())]
        if any(seed.record.policy is not policy for seed in seeds):
            for seed in seeds:
                seed.record.role, seed.decision = "state", None
            placing.place_all(seeds, policy)
            model.generate_function = None
        if spans_processes(policy.abstract_mesh):
            _check_same_prompts([args, kwargs])
    return under_own_distribution(original, model, *args, **kwargs)


def _check_same_prompts(inputs: Nested) -> None:
    def read(x: Nested) -> Nested:
        return list(x.as_numpy_iterator()) if hasattr(x, "as_numpy_iterator") else x

    leaves = keras.tree.flatten(list(map(read, keras.tree.flatten(inputs))))
    texts = [x for x in leaves if isinstance(x, str | bytes | int)]
    arrays = [x for x in leaves if hasattr(x, "__array__") and not is_on_mesh(x)]
    own = batch_checksum(arrays), meetings.checksum(texts)
    remedy = "Every process must call generate with the same prompts, and gets all the results."
    meetings.agree("the prompts", f"checksums {own}", remedy)


def make_generate_function(original: Function, model: keras.Model) -> Function:
    if (policy := policy_of(model)) is not None and model.generate_function is None:
        model.generate_function = GenerateFunction(model, policy, lambda: original(model))
    return original(model)


def keeps_a_cache(layer: keras.Operation) -> bool:
    kinds = registry.ATTENTION, registry.MIXES_TOKENS
    return current_trace().generation is not None and registry.find(layer)[1] in kinds


def shard_cache(
    original: Function, layer: keras.Layer, /, *args: Nested, **kwargs: Nested
) -> Nested:
    """Shards each cache that the layer is given, and the results that have its shape."""
    generation = current_trace().generation
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    names = {
        tuple(x.shape): name
        for name, own in given.items()
        for x in keras.tree.flatten(own)
        if any(word in name for word in _CACHES) and _may_be_cache(x)
    }

    def shard(x: Tensor) -> Tensor:
        if not _may_be_cache(x) or (shape := tuple(x.shape)) not in names:
            return x
        mesh, spec = generation.roles.mesh, cache_spec(generation.roles, shape)
        size = math.prod(mesh.shard_shape(shape, spec)) * np.dtype(keras.ops.dtype(x)).itemsize
        generation.cache_bytes[id(layer), names[shape]] = size
        return compat.with_notes_of(x, constrain(x, mesh, spec))

    if not names:
        return original(layer, *args, **kwargs)
    args, kwargs = keras.tree.map_structure(shard, (args, kwargs))
    return keras.tree.map_structure(shard, original(layer, *args, **kwargs))


def _may_be_cache(x: Tensor) -> bool:
    is_tensor = backend().arrays.is_tensor(x) and len(x.shape) > 3
    return is_tensor and "float" in keras.ops.dtype(x) and None not in tuple(x.shape)
