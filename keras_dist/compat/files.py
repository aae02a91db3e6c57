"""Keras's file system, its messages, and its way to Orbax."""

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
