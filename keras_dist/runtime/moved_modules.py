"""Lets pickles from earlier releases find the classes that they name by a former module."""

import importlib.abc
import pkgutil
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "layout.device_mesh.DeviceMesh": ":DeviceMesh",
    "layout.hybrid_mesh.HybridMesh": ":HybridMesh",
    "layout.layout_map.LayoutMap": ":LayoutMap",
    "layout.tensor_layout.TensorLayout": ":TensorLayout",
    "parallel.experts.layer.MixtureOfExperts": ".layers:MixtureOfExperts",
    "parallel.experts.load.ExpertLoad": ".metrics:ExpertLoad",
    "specs.hardware.Hardware": ":Hardware",
    "specs.hlo.Collective": ".core.collectives:CollectiveUse",
    "specs.mesh.Mesh": ".core.mesh:Mesh",
    "specs.problems.LayoutWarning": ":LayoutWarning",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_known = any(f"keras_dist.{old}".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_known and "." in name else None

    def exec_module(self, module: ModuleType) -> None:
        for old, new in _MOVED.items():
            owner, _, name = f"keras_dist.{old}".rpartition(".")
            if owner == module.__name__:
                vars(module)[name] = pkgutil.resolve_name(f"keras_dist{new}")
