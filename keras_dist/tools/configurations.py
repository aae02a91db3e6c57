"""The configurations that `search` ranks, each with the code that sets it up."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from keras_dist.backends import backend
from keras_dist.core.formatting import format_bytes, format_seconds, text_table
from keras_dist.core.types import Device, Json
from keras_dist.distributions.base import BaseDistribution
from keras_dist.distributions.data_parallel import DataParallel
from keras_dist.distributions.fully_sharded import FullyShardedDataParallel
from keras_dist.planner.workload import Arrangement, Sizes
from keras_dist.sharding.device_mesh import flat_devices, resolve_devices
from keras_dist.sharding.hybrid_mesh import HybridMesh
from keras_dist.tools.report import Report

_ROWS_SHOWN = 12


@dataclass(repr=False)
class Configuration:
    """A mesh and a `remat` setting, with their cost. Bytes are per device."""

    arrangement: Arrangement
    remat: Literal["full"] | None
    fits: bool
    peak_bytes: int
    """The dry run's peak if there is a `report`, or else the prediction, scaled by other runs."""
    predicted_peak_bytes: int
    step_seconds: float
    """The time by XLA's GPU schedule if it was compiled, or else the scaled prediction."""
    predicted_step_seconds: float
    limited_by: str
    largest_batch: int
    """The most rows that are predicted to fit."""
    devices: list[Device]
    memory_limit: int | str | None
    microbatches: int = 1
    offload: str | None = None
    report: Report | None = None
    """The dry run's report, if it had one."""

    @property
    def savings(self) -> tuple[bool, int, str | None]:
        return bool(self.remat), self.microbatches, self.offload

    @property
    def has_stages(self) -> bool:
        return self.arrangement.sizes.pipeline > 1

    @cached_property
    def distribution(self) -> BaseDistribution:
        mesh_arguments, kind, options = self._recipe()
        return kind(HybridMesh(*mesh_arguments, self.devices), **options)

    @property
    def code(self) -> str:
        """The Python source that sets this distribution."""
        mesh_arguments, kind, options = self._recipe()
        named = "".join(f", {name}={value!r}" for name, value in options.items())
        lines = [
            "import keras",
            "import keras_dist as kd",
            "",
            f"mesh = kd.HybridMesh{(*mesh_arguments, *self._some_devices())}",
            f"distribution = kd.{kind.__name__}(mesh{named})",
            "keras.distribution.set_distribution(distribution)",
        ]
        return "\n".join(lines).replace("'", '"')

    def _some_devices(self) -> list[list[str]]:
        """Returns the mesh's `devices` argument in a list, which is empty if it takes all."""
        own, every = resolve_devices(self.devices), resolve_devices(flat_devices(None))
        return [list(map(backend().devices.name_of, own))] if set(own) < set(every) else []

    def _recipe(self) -> tuple[tuple[Any, Any, tuple[str, ...]], type, dict[str, object]]:
        sizes = self.arrangement.sizes
        names = [name for name, size in sizes._asdict().items() if size > 1]
        options: dict[str, object] = {}
        kind: type = DataParallel
        if set(names) - {"data"}:
            kind, options["batch_dim_name"] = FullyShardedDataParallel, "fsdp"
            roles = {name: f"{name}_axis" for name in names if name != "fsdp"}
            options |= {role.replace("data", "extra_data"): name for name, role in roles.items()}
            names = [name for name in Sizes._fields if name in (*names, "fsdp")]
        options["remat"] = self.remat
        if self.microbatches > 1:
            options["microbatches"] = self.microbatches
        if self.offload:
            options["offload"] = self.offload
        if self.memory_limit is not None:
            options["memory_limit"] = self.memory_limit
        axes = tuple(names or ["data"])
        inside, across = (tuple(getattr(x, name) for name in axes) for x in self.arrangement)
        return (inside, across, axes), kind, options

    @property
    def mesh(self) -> str:
        """The mesh as text, such as "data=2 across, fsdp=8". "Across" means nodes or slices."""
        inside, across = (side._asdict().items() for side in self.arrangement)
        parts = [f"{name}={size} across" for name, size in across if size > 1]
        return ", ".join(parts + [f"{name}={n}" for name, n in inside if n > 1]) or "one device"

    def to_dict(self) -> Json:
        names = """remat microbatches offload fits peak_bytes predicted_peak_bytes step_seconds
            predicted_step_seconds limited_by largest_batch code""".split()
        return {
            "inside": self.arrangement.inside._asdict(),
            "across": self.arrangement.across._asdict(),
            **{name: getattr(self, name) for name in names},
            "report": self.report and self.report.to_dict(),
        }

    def __repr__(self) -> str:
        return f"<Configuration {self.mesh}, remat={self.remat!r}: {', '.join(self.cells()[2:])}>"

    def cells(self) -> list[str]:
        peak = format_bytes(self.peak_bytes) + " (dry run)" * bool(self.report)
        limit = self.limited_by if self.fits else "does not fit"
        mesh = self.mesh + f", {self.microbatches} microbatches" * (self.microbatches > 1)
        mesh += f", offload={self.offload!r}" * bool(self.offload)
        return [mesh, str(self.remat), peak, format_seconds(self.step_seconds), limit]


@dataclass(repr=False, eq=False)
class Configurations(list[Configuration]):
    """A list of configurations, best first. Printing it shows the table and the advice."""

    title: str
    memory_bytes: int
    step: str = "train"
    devices_needed: int | None = None
    """How many devices would fit the job, if these do not and some number does."""
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> Json:
        return {
            "fits": self[0].fits,
            "memory_bytes": self.memory_bytes,
            "devices_needed": self.devices_needed,
            "ways": [x.to_dict() for x in self],
        }

    def __repr__(self) -> str:
        time = "Estimated token" if self.step == "generate" else "Estimated step"
        best, header = self[0], ["Mesh", "Remat", "Peak", time, "Limited by"]
        lines = [
            f"{self.title}, with {format_bytes(self.memory_bytes)} each:",
            text_table([header, *(x.cells() for x in self[:_ROWS_SHOWN])]),
            *[f"  and {len(self) - _ROWS_SHOWN} more"] * (len(self) > _ROWS_SHOWN),
        ]
        if largest := max(x.largest_batch for x in self):
            roomiest = next(x for x in self if x.largest_batch == largest)
            own = f"{best.largest_batch:,} rows in the first configuration, and " * best.fits
            lines.append(
                f"The largest batch that would fit is about {own}{largest:,} rows with "
                f"{roomiest.mesh} and remat={roomiest.remat!r}."
            )
        if best.fits:
            lines += [*self.notes, "To run the first configuration:", "", best.code]
            return "\n".join(lines)
        needed = self.devices_needed
        more = f"About {needed:,} devices would" if needed else "Nor would more devices"
        advice = best.report.advice if best.report else []
        advice = [f"  - {line}" for line in advice if "more chips" not in line]
        return "\n".join([*lines, f"Nothing fits. {more}, for the same batch.", *advice])
