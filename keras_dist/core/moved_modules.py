"""The modules of release 0.1.0 that have moved. Pickles and saved configs still name them."""

import importlib.abc
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "layout.device_mesh": "sharding.device_mesh",
    "layout.devices": "sharding.devices",
    "layout.hybrid_mesh": "sharding.hybrid_mesh",
    "layout.layout_map": "sharding.layout_map",
    "layout.placing": "model.preparation",
    "layout.processes": "cluster.startup",
    "layout.records": "model.records",
    "layout.tensor_layout": "sharding.tensor_layout",
    "manual.collectives": "parallel.manual.collectives",
    "manual.ends": "parallel.manual.boundaries",
    "manual.regions": "parallel.manual.regions",
    "specs.collectives": "core.collectives",
    "specs.hardware": "core.hardware",
    "specs.hlo": "core.collectives",
    "specs.mesh": "core.mesh",
    "specs.problems": "core.errors",
}
_RENAMED = {"specs.hlo.Collective": "CollectiveUse"}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, own = name.partition(".")
        is_known = package == "keras_dist" and any(own in (x, x.split(".")[0]) for x in _MOVED)
        return ModuleSpec(name, self, is_package=own not in _MOVED) if is_known else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        if old in _MOVED:
            new = importlib.import_module(f"keras_dist.{_MOVED[old]}")
            vars(module)["__getattr__"] = lambda x: getattr(new, _RENAMED.get(f"{old}.{x}") or x)
