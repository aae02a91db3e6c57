"""Which backbones KerasHub has, and a tiny version of each."""

import inspect

import keras
from keras_hub import models

from integration_tests.backbones.tables import language, multimodal, vision

_TINY_BACKBONES = {
    tiny.constructor.__name__: tiny
    for tiny in language.BACKBONES + vision.BACKBONES + multimodal.BACKBONES
}

CANNOT_BE_BUILT = {
    "Backbone": "a base class with no layers",
    "FeaturePyramidBackbone": "a base class with no layers",
}


def list_backbones() -> list[str]:
    """The name of every `Backbone` class that KerasHub exports, without aliases."""
    classes = filter(inspect.isclass, vars(models).values())
    return sorted({cls.__name__ for cls in classes if issubclass(cls, models.Backbone)})


def is_covered(name: str) -> bool:
    """Whether `build` knows this backbone."""
    return name in _TINY_BACKBONES


def build(name: str, **options) -> keras.Model:
    """Builds a tiny backbone, such as "LlamaBackbone", under the current distribution."""
    if not is_covered(name):
        raise ValueError(
            f"There is no tiny version of {name!r}. Add its arguments to a file in tables/, "
            "or the reason why it cannot be built to catalog.CANNOT_BE_BUILT."
        )
    return _TINY_BACKBONES[name].build(**options)
