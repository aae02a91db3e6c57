"""`LayoutMap`, which holds the user's layout rules."""

import os
from pathlib import Path
from typing import Any

import keras

from keras_dist import compat
from keras_dist.core.export import export
from keras_dist.core.spec import Spec, used_axes
from keras_dist.core.types import LayoutLike
from keras_dist.runtime.atomic_write import replacing
from keras_dist.runtime.json_document import MAX_BYTES
from keras_dist.sharding import rules
from keras_dist.sharding.device_mesh import as_mesh, check_same_mesh
from keras_dist.sharding.layout_file import read_rules, write_rules
from keras_dist.sharding.tensor_layout import TensorLayout, as_layout


@export
class LayoutMap(keras.distribution.LayoutMap):
    """A map of rules. Each gives a layout to the keys that its regular expression fully matches.

    The keys are those of `get_variable_map(model)`, and `<layer path>/output` for activations.
    Looking up a key that no rule matches gives None, as in Keras.

    Args:
        device_mesh: The mesh whose axes the rules name.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    layout_map = keras_dist.LayoutMap(mesh)
    layout_map[".*dense.*/kernel"] = (None, "model")
    ```
    """

    def __init__(self, device_mesh: keras.distribution.DeviceMesh):
        if device_mesh is not None:
            as_mesh(device_mesh)
        super().__init__(device_mesh)

    def __setitem__(self, key: str, layout: LayoutLike) -> None:
        rules.check_pattern(key)
        if key in compat.layouts_in(self):
            raise ValueError(
                f"The rule {key!r} already gives {compat.layouts_in(self)[key].axes}. "
                "Delete it first to change it."
            )
        layout = as_layout(layout)
        mesh = self.device_mesh or layout.device_mesh
        if mesh is not None:
            ours = as_mesh(mesh)
            subject = f"The meshes of the layout map and of the rule {key!r}"
            check_same_mesh(ours, as_mesh(layout.device_mesh or mesh), subject)
            ours.abstract_mesh.check_axes(used_axes(layout.spec), f"The rule {key!r}")
        compat.layouts_in(self)[key] = TensorLayout(layout.axes, mesh)

    def __getitem__(self, key: str) -> TensorLayout | None:
        specs = specs_of(self)
        pattern = rules.choose(specs, rules.matching(specs, key), key)
        return None if pattern is None else compat.layouts_in(self)[pattern]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and bool(rules.matching(compat.layouts_in(self), key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in compat.layouts_in(self):
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        return compat.layouts_in(self).pop(key, *default)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the rules as JSON. A failure leaves an existing file as it was."""
        mesh = None if self.device_mesh is None else as_mesh(self.device_mesh).abstract_mesh
        with replacing(path) as staged:
            staged.write_bytes(write_rules(specs_of(self), mesh))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], device_mesh: keras.distribution.DeviceMesh
    ) -> "LayoutMap":
        """Reads rules for a mesh that has the axes they name. Its sizes may differ."""
        layout_map = cls(device_mesh)
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        layout_map.update(read_rules(data, os.fspath(path), as_mesh(device_mesh).abstract_mesh))
        return layout_map


def specs_of(layout_map: keras.distribution.LayoutMap) -> dict[str, Spec]:
    layouts = compat.layouts_in(layout_map)
    return {pattern: as_layout(layout).spec for pattern, layout in layouts.items()}
