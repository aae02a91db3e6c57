"""The result of a dry run."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.formatting import format_bytes, format_seconds, text_table
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import to_public

_ON_CPUS = (
    "An accelerator's compiler makes other temporaries and collectives than the CPU's. To ask it, "
    "make the mesh of keras_dist.gpu_devices() or tpu_devices()."
)


def path_lines(attention: dict[str, str], plain_paths: dict[str, str]) -> list[str]:
    """Returns a line for each attention kernel or fallback in use, naming its first layer."""
    layers: dict[tuple[str, str], list[str]] = {}
    for label, paths in (("Attention", attention), ("A plain path", plain_paths)):
        for name, path in paths.items():
            layers.setdefault((label, path), []).append(name)
    return [
        f"{label} in {first!r}{f' and {len(others)} more' * bool(others)}: {path}."
        for (label, path), (first, *others) in layers.items()
    ]


@dataclass(repr=False)
class Report:
    """A dry run's findings. Bytes and `flops` are per device. Printing it shows them all."""

    model: str
    distribution: str
    mesh: Mesh
    hardware: Hardware
    fits: bool
    peak_bytes: int
    """The bytes of arguments, results and temporaries, less the buffers that results reuse."""
    memory_bytes: int
    """The memory available on one device."""
    weight_bytes: int
    optimizer_bytes: int
    flops: float = 0
    """The compiler's count of FLOPs, and at least a device's share of `model_flops`."""
    model_flops: float = 0
    """The FLOPs of the model's matmuls and convolutions, forward and backward, on all devices."""
    collectives: list[CollectiveUse] = field(default_factory=list)
    step_seconds: float | None = None
    """The estimated step time: by XLA's schedule on GPUs, a roofline on TPUs, and None on CPUs."""
    exposed_seconds: float | None = None
    """The time per step spent waiting for collectives or the host. None without XLA's schedule."""
    lowered: Any = None
    """JAX's lowered step as the chip would get it, even if stand-ins were compiled."""
    attention: dict[str, str] = field(default_factory=dict)
    """Each attention layer's kernel and the reason for it, by the layer's path."""
    plain_paths: dict[str, str] = field(default_factory=dict)
    """The layers that run their own code instead of our leaner version, with what and why."""
    compiled: Any = None
    """JAX's compiled step. None if the compiler refused it for lack of memory."""
    plan: Any = None
    advice: list[str] = field(default_factory=list)
    compiled_for: str = ""
    """The kind of the mesh's devices. `hardware` may name another."""
    memory_source: str = ""
    """Where `memory_bytes` comes from."""
    notes: list[str] = field(default_factory=list)
    """Where the dry run differs from a real one, or lacks a figure."""
    platform: str = ""
    loss: str = ""
    """Whether the loss is fused with the output projection, and why."""
    remat: str = ""
    """What is rematerialized, and why."""
    pipeline: list[str] = field(default_factory=list)
    """Lines that give each pipeline's stages and bubble."""
    step: str = "train"
    """The kind of step. For "generate", its time and collectives are up to the first new token."""
    host_bytes: int = 0
    """What is offloaded to the host's memory, for each device."""
    cache_bytes: int = 0
    """The key-value cache of `generate`. Its copies count as temporaries."""
    token_seconds: float | None = None
    """The estimated time for each further token of all prompts. None on CPUs."""
    token_bytes: int = 0
    """The bytes of the collectives for each further token."""

    @property
    def temporary_bytes(self) -> int:
        return max(self.peak_bytes - self.weight_bytes - self.optimizer_bytes - self.cache_bytes, 0)

    @property
    def overshoot_bytes(self) -> int:
        return max(self.peak_bytes - self.memory_bytes, 0)

    @property
    def mfu(self) -> float | None:
        """The model FLOPs utilization, estimated from `step_seconds`."""
        peak = self.hardware.flops * len(self.mesh.devices)
        return self.model_flops / self.step_seconds / peak if self.step_seconds else None

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures, ready for JSON."""
        names = """model distribution fits peak_bytes memory_bytes overshoot_bytes weight_bytes
            optimizer_bytes temporary_bytes flops model_flops advice compiled_for
            memory_source notes loss remat attention plain_paths step cache_bytes
            token_bytes host_bytes pipeline""".split()
        return {
            **{name: getattr(self, name) for name in names},
            "mesh": self.mesh.sizes,
            "chip": self.hardware.name,
            "collectives": list(map(dataclasses.asdict, self.collectives)),
            "estimated_step_seconds": self.step_seconds,
            "estimated_exposed_seconds": self.exposed_seconds,
            "estimated_token_seconds": self.token_seconds,
            "estimated_mfu": self.mfu,
            "planned_layouts": self.plan
            and {key: to_public(spec) for key, spec in self.plan.variables.items()},
        }

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else f"DOES NOT FIT, by {format_bytes(self.overshoot_bytes)}"
        parts = {
            "weights": self.weight_bytes,
            **({"optimizer": self.optimizer_bytes} if self.step == "train" else {}),
            **({"cache": self.cache_bytes} if self.step == "generate" else {}),
            "temporaries": self.temporary_bytes,
        }
        lines = [
            f"Dry run of {self.model!r}: {self.distribution} on {self.mesh}, "
            f"compiled for {len(self.mesh.devices)} x {self.compiled_for}",
            f"Peak memory per chip: {format_bytes(self.peak_bytes)} of "
            f"{format_bytes(self.memory_bytes)}: {verdict}",
            text_table([(name, format_bytes(size)) for name, size in parts.items()]),
            *[f"On the host: {format_bytes(self.host_bytes)} for each chip."]
            * bool(self.host_bytes),
            f"The limit is {self.memory_source}.",
            *[f"Loss: {self.loss}."] * bool(self.loss),
            *[f"Rematerialized: {self.remat}."] * (self.step == "train"),
            *self.pipeline,
            *path_lines(self.attention, self.plain_paths),
            *[_ON_CPUS] * (self.compiled_for == "cpu"),
            *self.notes,
            f"FLOPs per step: {self.flops:.3g} on each chip; the model needs "
            f"{self.model_flops:.3g} in all",
        ]
        if self.compiled is not None:
            lines += self._collective_lines()
        if self.step_seconds:
            method, waits = "a roofline", ""
            if self.exposed_seconds is not None:
                method = "XLA's schedule"
                waits = f", of which {format_seconds(self.exposed_seconds)} waiting for collectives"
            lines.append(
                f"Estimates, by {method} and not by a run: {format_seconds(self.step_seconds)} per "
                f"step{waits}, MFU {self.mfu:.0%}, with the figures of {self.hardware.name}"
            )
        if self.step == "generate" and self.compiled is not None:
            time = f", in about {format_seconds(self.token_seconds)}" if self.token_seconds else ""
            lines.append(
                "That is for the prompts and their first new token. Each further token moves "
                f"{format_bytes(self.token_bytes)} a chip{time}."
            )
        if self.advice:
            lines += ["What to try:", *(f"  - {line}" for line in self.advice)]
        return "\n".join(lines)

    def _collective_lines(self) -> list[str]:
        crossing = "crosses nodes" if self.platform == "gpu" else "crosses slices"
        rows = []
        for x in self.collectives:
            note = crossing if x.crosses_slices else ""
            rows.append((x.kind, ", ".join(x.axes), f"{x.count} x", format_bytes(x.bytes), note))
        return ["Collectives per step and chip:", text_table(rows) if rows else "  none"]
