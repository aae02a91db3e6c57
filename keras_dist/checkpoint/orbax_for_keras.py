"""Writing Orbax checkpoints that stock Keras's `load_model` opens, on any devices.

Keras rebuilds the model from its config, and then assigns by path, silently skipping what it does
not find. It also has Orbax put each array on the devices that saved it, which may not exist.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import keras

from keras_dist import compat
from keras_dist.backends.ownership import is_first_process
from keras_dist.backends.scopes import dry_run_hook
from keras_dist.checkpoint.state import file_state, handling_file
from keras_dist.core.types import Function, Json, Nested
from keras_dist.model.records import layer_record
from keras_dist.runtime.atomic_write import replacing
from keras_dist.runtime.reporting import users_stacklevel

_files = compat.files_module


@contextlib.contextmanager
def saving(callback: keras.callbacks.Callback, step: int) -> Iterator[None]:
    pending = compat.saves_in_progress(callback)
    count, folder = len(pending), f"{callback.directory}/{step}"
    with handling_file(is_orbax=True):
        yield

    def finish(save: Nested = None) -> None:
        if save is not None:
            save.result()
        if is_first_process():
            _mark_as_numpy(f"{folder}/pytree/_METADATA")

    if len(pending) == count:
        return finish()
    background = ThreadPoolExecutor(1)
    pending[-1] = background.submit(finish, pending[-1])
    return background.shutdown(wait=False)


def end_training(
    original: Function, callback: keras.callbacks.Callback, /, logs: Json = None
) -> None:
    try:
        for save in compat.saves_in_progress(callback):
            save.result()
    finally:
        original(callback, logs)


def _mark_as_numpy(path: str) -> None:
    """Relabels JAX arrays as NumPy in the metadata. A reader can still ask for them sharded."""
    with contextlib.suppress(FileNotFoundError):  # No save was due, or Orbax has pruned it.
        if not _files.exists(path):
            return
        with _files.File(path, "r") as file:
            contents = json.load(file)
        for entry in contents["tree_metadata"].values():
            if entry["value_metadata"]["value_type"] == "jax.Array":
                entry["value_metadata"]["value_type"] = "np.ndarray"
        with contextlib.ExitStack() as stack:
            is_remote = _files.is_remote_path(path)  # Remote writes are atomic.
            target = path if is_remote else str(stack.enter_context(replacing(Path(path))))
            json.dump(contents, stack.enter_context(_files.File(target, "w")))


def serialize(original: Function, /, model: keras.Model) -> tuple[str, str]:
    """Serializes the model's config. For Orbax a failure only warns, so the weights are saved."""
    if not file_state().is_orbax:
        return original(model)
    record = layer_record(model)
    is_first, record.was_config_checked = not record.was_config_checked, True
    try:
        text, metadata = original(model)
    except Exception as error:  # noqa: BLE001  It is whatever a layer's `get_config` raises.
        if is_first:
            _warn(model, f"it has no config ({error!r}). Build it, and call load_weights")
        return "{}", "{}"
    config = json.loads(text)
    _leave_building_to_sequentials(config, {x.name: x for x in compat.all_layers(model)})
    if is_first and (lost := _path_not_rebuilt(model, json.dumps(config))):
        loss = f"leave out weights such as {lost!r}, whose path repeats or is not rebuilt"
        _warn(model, f"with no distribution Keras would {loss}. Set a distribution before loading")
    return json.dumps(config), metadata


def _warn(model: keras.Model, text: str) -> None:
    warnings.warn(
        f"keras.saving.load_model cannot open the Orbax checkpoints of {model.name!r}: {text}.",
        stacklevel=users_stacklevel(),
    )


def _leave_building_to_sequentials(node: Nested, layers: dict[str, keras.Layer]) -> None:
    """Drops `build_config` from a `Sequential`'s layers, so rebuilt paths keep its name."""
    if isinstance(node, dict) and node.get("class_name") == "Sequential":
        for inner in node["config"]["layers"]:
            layer = layers.get(inner["config"].get("name"))
            if layer is not None and node["config"]["name"] in (layer.path or "").split("/")[:-1]:
                inner.pop("build_config", None)
    if isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            _leave_building_to_sequentials(inner, layers)


def _run_nothing(_: object) -> NoReturn:
    raise ValueError("The model trains as it is built.")


def _path_not_rebuilt(model: keras.Model, config: str) -> str | None:
    """Returns a weight's path that a dry rebuild from `config` lacks or repeats, if any."""
    classes = {type(layer).__name__: type(layer) for layer in compat.all_layers(model)}
    try:
        with compat.names_and_seeds_restored(), dry_run_hook.set(_run_nothing):
            rebuilt = [weight.path for weight in compat.model_from_config(config, classes).weights]
    except Exception:  # noqa: BLE001  Then `load_model` fails too, and says why.
        return None
    paths = [weight.path for weight in model.weights]
    return next((x for x in paths if rebuilt.count(x) != 1), None)
