"""The public rules."""

import os
from pathlib import Path
from typing import Any

import keras

from keras_dist.sharding.device_mesh import as_mesh, check_same_mesh
from keras_dist.sharding.tensor_layout import TensorLayout, as_layout
from keras_dist.specs import rules
from keras_dist.core.export import export
from keras_dist.core.files.atomic_write import replacing
from keras_dist.core.files.json_document import MAX_BYTES
from keras_dist.sharding.layout_file import read_rules, write_rules
from keras_dist.core.spec import Spec, used_axes


@export
class LayoutMap(keras.distribution.LayoutMap):
    """Rules: regular expressions, matched against the whole of a key, that give layouts.

    The keys are those of `get_variable_map(model)`, and `<layer path>/output` for activations.
    Looking up a key that no rule matches gives None, as in Keras.

    ```python
    layout_map = keras_dist.LayoutMap(mesh)
    layout_map[".*dense.*/kernel"] = (None, "model")
    ```
    """

    def __init__(self, device_mesh: Any):
        if device_mesh is not None:
            as_mesh(device_mesh)
        super().__init__(device_mesh)

    def __setitem__(self, key: str, layout: Any) -> None:
        rules.check_pattern(key)
        if key in self._layout_map:
            raise ValueError(
                f"The rule {key!r} already gives {self._layout_map[key].axes}. "
                "Delete it first to change it."
            )
        layout = as_layout(layout)
        mesh = self.device_mesh or layout.device_mesh
        if mesh is not None:
            grid = as_mesh(mesh)
            subject = f"The meshes of the layout map and of the rule {key!r}"
            check_same_mesh(grid, as_mesh(layout.device_mesh or mesh), subject)
            grid.grid.check_axes(used_axes(layout.spec), f"The rule {key!r}")
        self._layout_map[key] = TensorLayout(layout.axes, mesh)

    def __getitem__(self, key: str) -> TensorLayout | None:
        specs = specs_of(self)
        pattern = rules.choose(specs, rules.matching(specs, key), key)
        return None if pattern is None else self._layout_map[pattern]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(rules.matching(self._layout_map, key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self._layout_map:
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        return self._layout_map.pop(key, *default)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the rules as JSON. A failure leaves an existing file as it was."""
        mesh = None if self.device_mesh is None else as_mesh(self.device_mesh).grid
        with replacing(path) as staged:
            staged.write_bytes(write_rules(specs_of(self), mesh))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device_mesh: Any) -> "LayoutMap":
        """Reads rules for a mesh that has the axes they name. Its sizes may differ."""
        layout_map = cls(device_mesh)
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        layout_map.update(read_rules(data, os.fspath(path), as_mesh(device_mesh).grid))
        return layout_map


def specs_of(layout_map: Any) -> dict[str, Spec]:
    """The rules of one of our maps or of Keras's, as they are now."""
    return {pattern: as_layout(layout).spec for pattern, layout in layout_map._layout_map.items()}
