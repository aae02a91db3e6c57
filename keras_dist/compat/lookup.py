"""Finding Keras's internals, with a clear error on a version that lacks one."""

import importlib
from types import ModuleType
from typing import Any

import keras

IS_KERAS_3_15 = keras.__version__.startswith("3.15.")


def unsupported_keras(missing: str) -> ImportError:
    return ImportError(
        f"keras-dist needs Keras's internal {missing}, which Keras {keras.__version__} does not "
        "have. It supports Keras 3.15 and 3.16: pip install 'keras>=3.15,<3.17'."
    )


def keras_module(name: str) -> ModuleType:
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


def internal(module: str, name: str) -> Any:
    owner = keras_module(module)
    return getattr(owner, name_in(owner, name))


class View:
    """Shows some private attributes of one of Keras's objects under public names."""

    def __init__(self, owner: object) -> None:
        self.owner = owner


def private(name: str) -> Any:
    """Returns a `View` property that reads and writes the attribute `name` of the viewed object."""
    return property(
        lambda view: getattr(view.owner, name), lambda view, x: setattr(view.owner, name, x)
    )
