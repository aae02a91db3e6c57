"""The only importer of `keras.src`: one name for each internal, whatever the Keras version."""

import contextlib
import copy
import importlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np

SUPPORTED_KERAS = "3.15 and 3.16"
_IS_OLD = keras.__version__.startswith("3.15.")


def unsupported_keras(missing: str) -> ImportError:
    return ImportError(
        f"keras-dist needs Keras's internal {missing}, which Keras {keras.__version__} does not "
        f"have. It supports Keras {SUPPORTED_KERAS}: pip install 'keras>=3.15,<3.17'."
    )


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"keras.src.{name}")
    except ImportError as error:
        raise unsupported_keras(f"module {name}") from error


def name_in(owner: Any, *names: str) -> str:
    """The first of `names` that this Keras has."""
    for name in names:
        if hasattr(owner, name):
            return name
    raise unsupported_keras(f"{getattr(owner, '__name__', owner)}.{names[0]}")


def _internal(module: str, *names: str) -> Any:
    owner = _module(module)
    return getattr(owner, name_in(owner, *names))


Distribution: Any = _internal("distribution.distribution_lib", "Distribution")
BaseOptimizer: Any = _internal("optimizers.base_optimizer", "BaseOptimizer")
Functional: Any = _internal("models.functional", "Functional")
Function: Any = _internal("ops.function", "Function")
Operation: Any = _internal("ops.operation", "Operation")
current_path: Callable[[], str] = _internal("backend.common.name_scope", "current_path")
in_stateless_scope: Callable[[], bool] = _internal(
    "backend.common.stateless_scope", "in_stateless_scope"
)
in_symbolic_scope: Callable[[], bool] = _internal(
    "backend.common.symbolic_scope", "in_symbolic_scope"
)
compute_output_spec: Callable[..., Any] = _internal("backend", "compute_output_spec")
get_keras_mask: Callable[[Any], Any] = _internal("backend.common.masking", "get_keras_mask")
set_keras_mask: Callable[[Any, Any], None] = _internal("backend.common.masking", "set_keras_mask")

Trainer: Any = _internal("trainers.trainer", "BaseTrainer", "Trainer")
DataAdapter: Any = _internal("trainers.data_adapters.data_adapter", "DataAdapter")
EpochIterator: Any = _internal("trainers.epoch_iterator", "EpochIterator")

adapters_module = _module("trainers.data_adapters")
files_module = _module("utils.file_utils")
io_module = _module("utils.io_utils")
legacy_saving_module = _module("legacy.saving.legacy_h5_format")
remat_module = _module("backend.common.remat")
saving_api_module = _module("saving.saving_api")
saving_module = _module("saving.saving_lib")
backend_module = _module("backend")
layer_module = _module("layers.layer")
seed_module = _module("random.seed_generator")
_global_state = _module("backend.common.global_state")


def backend_distribution_module() -> ModuleType:
    return _module(f"backend.{keras.backend.backend()}.distribution_lib")


def trainer_module() -> ModuleType:
    return _module(f"backend.{keras.backend.backend()}.trainer")


def trainer_class() -> Any:
    module = trainer_module()
    return getattr(module, name_in(module, "JAXTrainer", "TensorFlowTrainer", "Trainer"))


def jax_batch_placer_name() -> str:
    """The function of the JAX trainer that puts a batch on the devices."""
    return name_in(trainer_module(), "_data_to_jax_arrays_on_devices", "_distribute_data")


def tensorflow_reads_batches_in_graph(model: Any) -> bool:
    """Whether Keras traces a step with the dataset's shapes, and not with a batch's own."""
    return not model.run_eagerly and (_IS_OLD or model.steps_per_execution > 1)


def why_not_jitted(model: Any) -> str:
    """Keras also turns `jit_compile` off by itself."""
    unable = [layer for layer in all_layers(model) if not layer.supports_jit]
    if unable and not model.run_eagerly:
        return (
            f"its layer {unable[-1].name!r} ({type(unable[-1]).__name__}) has supports_jit=False. "
            "Move that layer into the data pipeline."
        )
    return "it has run_eagerly=True or jit_compile=False. Compile it without those."


def export_archive_class() -> Any:
    """The base of the classes that `keras.export.ExportArchive()` returns."""
    names = ("BaseSavedModelExportArchive", "SavedModelExportArchive")
    return _internal("export.saved_model_export_archive", *names)


def open_scope_owners() -> list[Any]:
    """The layers, metrics and optimizers whose name scopes are open, outermost first."""
    stack = _global_state.get_global_attribute("name_scope_stack") or ()
    return [scope.caller for scope in stack if scope.caller is not None]


def uninitialized_variables() -> list[Any]:
    """The variables that Keras will allocate when the outermost `StatelessScope` ends."""
    return _global_state.get_global_attribute("uninitialized_variables", [], set_to_default=True)


def own_variables(layer: Any) -> list[Any]:
    """A layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: Any) -> list[Any]:
    return list(layer._layers)


def all_layers(layer: Any) -> list[Any]:
    return layer._flatten_layers()


def was_made_under_remat(layer: Any) -> bool:
    return layer._remat_mode is not None


def first_symbolic_inputs(layer: Any) -> list[Any]:
    """The `KerasTensor`s of the layer's first call in a Functional model."""
    return list(layer._inbound_nodes[0].input_tensors) if layer._inbound_nodes else []


def producer_of(tensor: Any) -> tuple[Any, list[Any]] | None:
    """The operation that made a `KerasTensor`, and its inputs."""
    history = getattr(tensor, "_keras_history", None)
    if history is None:
        return None
    node = history.operation._inbound_nodes[history.node_index]
    return history.operation, list(node.input_tensors)


def scope_path(layer: Any) -> str | None:
    """The path of the layer's name scope. It is fixed when the layer is first built or called."""
    parent = layer._parent_path
    return None if parent is None else f"{parent}/{layer.name}".lstrip("/")


def metrics_of(model: Any) -> list[Any]:
    """With those given to `compile`, which Keras lists only after the first step."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    found = [*model.metrics, *keras.tree.flatten(given)]
    return [metric for metric in found if isinstance(metric, keras.metrics.Metric)]


def model_of(callback: Any) -> Any:
    """Reading `callback.model` would write the step's state back to every variable."""
    return getattr(callback, "_model", None)


def optimized_weights(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def optimizer_registries(optimizer: Any) -> list[Any]:
    """The sets in which an optimizer notes the variables that it has seen."""
    return list(optimizer._tracker.stored_ids.values())


def stateless_scope() -> Any:
    return _global_state.get_global_attribute("stateless_scope")


def value_in_stateless_scope(variable: Any) -> Any:
    scope = stateless_scope()
    return None if scope is None else scope.get_current_value(variable)


@contextlib.contextmanager
def names_and_seeds_restored() -> Iterator[None]:
    counts = _global_state.get_global_attribute("object_name_uids")
    generator = _global_state.get_global_attribute("global_seed_generator")
    seeds = random.getstate(), np.random.get_state()
    _global_state.set_global_attribute("object_name_uids", copy.copy(counts))
    _global_state.set_global_attribute("global_seed_generator", None)
    try:
        yield
    finally:
        _global_state.set_global_attribute("object_name_uids", counts)
        _global_state.set_global_attribute("global_seed_generator", generator)
        random.setstate(seeds[0])
        np.random.set_state(seeds[1])


@contextlib.contextmanager
def scopes_restored() -> Iterator[None]:
    """Ctrl-C can land inside a scope's own `__enter__` or `__exit__`, and leave it open."""
    get, names = _global_state.get_global_attribute, ("stateless", "symbolic", "autocast")
    scopes = {f"{name}_scope": get(f"{name}_scope") for name in names}
    scopes["current_call_ctx"] = get("current_call_ctx")
    depth = len(get("name_scope_stack") or ())
    try:
        yield
    except BaseException:
        for name, scope in scopes.items():
            _global_state.set_global_attribute(name, scope)
        del (get("name_scope_stack") or [])[depth:]
        raise


def stacks_batches(model: Any) -> bool:
    """Whether the trainer's iterator yields the batches of one execution as a single stack."""
    return keras.backend.backend() == "jax" and not _IS_OLD and model.steps_per_execution > 1


def reads_batches_ahead(platform: str) -> bool:
    """Whether Keras, under a distribution, takes a batch before the last one's step has run."""
    return keras.backend.backend() != "jax" or (platform != "cpu" and not _IS_OLD)


def attention_modules() -> list[ModuleType]:
    """Where Keras's own layers and its symbolic op find `dot_product_attention`."""
    return [_module("ops"), _module("ops.nn"), backend_nn_module()]


def backend_nn_module() -> ModuleType:
    return getattr(backend_module, "ops", backend_module).nn


def backend_numpy_module() -> ModuleType:
    return getattr(backend_module, "ops", backend_module).numpy


def symbolic_attention(query: Any, key: Any, value: Any, **options: Any) -> Any:
    """Keras's own function refuses a soft cap unless the process has a TPU."""
    operands = {name: options.pop(name) for name in ("bias", "mask", "scale")}
    operation = _internal("ops.nn", "DotProductAttention")(**options)
    return operation.symbolic_call(query, key, value, **operands)


def uncast_value(variable: Any) -> Any:
    with _internal("backend.common", "AutocastScope")(None):
        return variable.value


class RecordingScope(keras.StatelessScope):
    """Notes which variables are assigned to, by their ids."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.updated: dict[int, Any] = {}

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.updated[id(update[0])] = update[0]
        super().add_update(update)


def inner_stateless_scope(variables: Sequence[Any], values: Sequence[Any]) -> Any:
    """Keras's own would hide the values that an outer scope gives to other variables."""
    scope = RecordingScope()
    if outer := stateless_scope():
        scope.state_mapping.update(outer.state_mapping)
    scope.state_mapping.update(zip(map(id, variables), values, strict=True))
    return scope


def global_seed() -> int | None:
    return _module("utils.rng_utils").get_random_seed()


def arrays_and_their_order(adapter: Any) -> tuple[Any, Any]:
    """An adapter's NumPy arrays, and an adapter that yields the rows' numbers in its order.

    Both are None for other data.
    """
    kind = _internal("trainers.data_adapters.array_data_adapter", "ArrayDataAdapter")
    leaves = keras.tree.flatten(adapter._inputs) if isinstance(adapter, kind) else [adapter]
    if not all(
        x is None or (isinstance(x, np.ndarray) and x.dtype.kind in "biufc") for x in leaves
    ):
        return None, None
    rows = np.arange(adapter._num_samples)
    order = kind(rows, batch_size=adapter._batch_size, shuffle=adapter._shuffle)
    inputs = adapter._inputs
    return keras.tree.lists_to_tuples(inputs) if keras.backend.backend() != "jax" else inputs, order


def stacked(batches: Iterator[Any], count: int) -> Iterator[Any]:
    return _internal("trainers.data_adapters.data_adapter_utils", "super_batch_iterator")(
        batches, count
    )


def plain_tensor(array: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(array, array.dtype.name)


def orbax_module() -> Any:
    return _internal("utils.module_utils", "ocp")


def orbax_contents(path: Any) -> dict[str, Any] | None:
    """The shape and dtype of each array of a checkpoint. None if they cannot be read."""
    return orbax_module().pytree_metadata(path, checkpointable_name="pytree").metadata


def wait_for_first_batch(adapter: Any) -> None:
    """Until the thread that feeds a `PyDataset`'s workers, if there is one, has begun."""
    enqueuer, deadline = getattr(adapter, "enqueuer", None), time.monotonic() + 30
    while enqueuer and enqueuer.is_running() and enqueuer.future_queue.empty():
        if time.monotonic() > deadline:
            return
        time.sleep(0.002)


def drop_stale_batches(adapter: Any) -> None:
    """Keras would start a `PyDataset`'s pass with what its workers had read ahead for the last."""
    enqueuer = getattr(adapter, "enqueuer", None)
    if enqueuer and adapter.num_batches is not None:
        enqueuer.ready_queue.queue.clear()


@contextlib.contextmanager
def epochs_earlier(adapter: Any, count: int) -> Iterator[None]:
    """Keras 3.16 seeds a shuffle with the number of the epoch in which it begins."""
    if not count or not hasattr(adapter, "_epoch"):
        yield
        return
    adapter._epoch -= count
    try:
        yield
    finally:
        adapter._epoch += count
