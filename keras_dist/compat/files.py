"""Keras's internals for files, printed messages and Orbax."""

from typing import Any

from keras_dist.compat.lookup import internal, keras_module

files_module = keras_module("utils.file_utils")
io_module = keras_module("utils.io_utils")
saving_api_module = keras_module("saving.saving_api")
H5Store: Any = internal("saving.saving_lib", "H5IOStore")


def orbax_module() -> Any:
    return internal("utils.module_utils", "ocp")


def orbax_contents(path: Any) -> dict[str, Any] | None:
    """The shape and dtype of each array of a checkpoint. None if they cannot be read."""
    return orbax_module().pytree_metadata(path, checkpointable_name="pytree").metadata


def saves_in_progress(callback: Any) -> list[Any]:
    return callback._async_futures


def model_from_config(config: str, classes: dict[str, type]) -> Any:
    build = internal("saving.saving_lib", "_model_from_config")
    return build(config, custom_objects=classes, compile=False, safe_mode=False)
