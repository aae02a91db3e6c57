"""What `keras-dist check` has found, as text and as JSON."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keras_dist.core.formatting import format_bytes, format_seconds, printable, text_table
from keras_dist.core.types import Json


class Outcome(NamedTuple):
    name: str
    fault: str | None = None
    remedy: str = ""
    """What to do if there is a fault."""
    detail: str = ""


class Speed(NamedTuple):
    """The speed of one timed run or dry run. Unknown figures are None."""

    devices: int
    step_seconds: float | None
    tokens_per_second: float | None
    mfu: float | None
    peak_bytes: int | None
    """The peak memory of one device."""

    def cells(self) -> list[str]:
        formats = (str, format_seconds, "{:,.0f}".format, "{:.1%}".format, format_bytes)
        return ["-" if x is None else show(x) for x, show in zip(self, formats, strict=True)]


_SIDES = {"keras_dist": "keras-dist", "dry_run": "its dry run", "stock": "stock Keras"}


@dataclass(repr=False)
class Findings:
    backend: str
    versions: dict[str, str]
    devices: Json
    is_first_process: bool
    outcomes: list[Outcome] = field(default_factory=list)
    model: str = ""
    speeds: dict[str, Speed] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(outcome.fault for outcome in self.outcomes)

    @property
    def remedies(self) -> list[str]:
        return list(dict.fromkeys(x.remedy for x in self.outcomes if x.fault))

    @property
    def speedup(self) -> float | None:
        """The ratio of our tokens per second and device to stock Keras's."""
        if not {"keras_dist", "stock"} <= self.speeds.keys():
            return None
        rates = {side: (x.tokens_per_second or 0) / x.devices for side, x in self.speeds.items()}
        return rates["keras_dist"] / rates["stock"]

    def to_dict(self) -> Json:
        checks = [
            {"name": x.name, "passed": not x.fault, "fault": x.fault, "detail": x.detail}
            for x in self.outcomes
        ]
        speeds = {name: speed._asdict() for name, speed in self.speeds.items()}
        return {
            **{name: getattr(self, name) for name in "passed backend versions devices".split()},
            "checks": checks,
            "speed": {"model": self.model, **speeds, "speedup": self.speedup},
            "notes": self.notes,
            "remedies": self.remedies,
        }

    def __repr__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        count, kind, memory, processes = self.devices.values()
        lines = [
            f"Versions: {versions}",
            f"Devices: {count} x {kind}, with {format_bytes(memory)} each, in {processes} "
            f"process(es), on {self.backend}",
            "Beside the plain result:",
            *(
                f"  {'FAIL' if x.fault else 'ok  '}  {x.name}"
                + f": {x.fault or x.detail}" * bool(x.fault or x.detail)
                for x in self.outcomes
            ),
        ]
        if self.speeds:
            header = ["", "Devices", "Step", "Tokens a second", "MFU", "Peak memory"]
            rows = [[_SIDES[name], *speed.cells()] for name, speed in self.speeds.items()]
            lines += [f"Training {self.model}:", text_table([header, *rows])]
        if self.speedup:
            lines.append(
                f"For each device, keras-dist has {self.speedup:.2f} times stock Keras's speed."
            )
        faults = sum(bool(x.fault) for x in self.outcomes)
        verdict = f"FAIL: {faults} of {len(self.outcomes)} checks." if faults else "PASS"
        return printable("\n".join([*lines, *self.notes, verdict, *self.remedies]))
