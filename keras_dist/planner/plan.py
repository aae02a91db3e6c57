"""The planner's result."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_dist.core.formatting import format_bytes, format_seconds, text_table
from keras_dist.core.graph import Constraints, Site
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, to_public


class Prediction(NamedTuple):
    """The predicted cost of one step on one device."""

    seconds: float
    peak_bytes: int
    collective_bytes: int


@dataclass(repr=False)
class Plan:
    """The layouts chosen for a step, and their predicted cost. Printing it shows both."""

    mesh: Mesh
    hardware: Hardware
    memory_limit: int
    kind: str
    """The step that was planned: "train", "test" or "predict"."""
    variables: dict[str, Spec]
    outputs: dict[str, Spec]
    predicted: Prediction
    baselines: dict[str, Prediction]
    """The predictions for data parallelism and FSDP over all axes."""
    gap: float
    """The optimality gap: by the planner's costs, no plan is faster by more than this share."""
    considered: int
    pruned: dict[str, int]
    """How many strategies were removed before solving, by the reason."""
    replicated_ops: dict[str, int]
    """The ops that have no rule, and how often each occurs."""
    decisions: int
    constraints: dict[Site, Constraints] = field(default_factory=dict)
    outline: Any = None
    batch_elements: int = 0
    """The number of elements in the batch that was planned for."""
    replica_axes: Axes = ()
    """The axes over which the microbatches' gradients are reduced only once."""
    layout_map: Any = None
    """The variables' and outputs' layouts, as rules for `ModelParallel`."""

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def __repr__(self) -> str:
        layouts = self.variables | self.outputs
        rules = [(key, to_public(spec)) for key, spec in layouts.items() if spec]
        rules = [row for row in rules if row[0] in self.layout_map or row[0] in self.outputs]
        figures = [("", "Time", "Peak memory", "Collectives", "")]
        for name, each in {"This plan": self.predicted, **self.baselines}.items():
            sizes = format_bytes(each.peak_bytes), format_bytes(each.collective_bytes)
            note = "over the limit" if each.peak_bytes > self.memory_limit else ""
            figures.append((name, format_seconds(each.seconds), *sizes, note))
        reasons = ", ".join(f"{count} {why}" for why, count in sorted(self.pruned.items()))
        lines = [
            f"Plan of the {self.kind} step on {self.mesh}, for {self.hardware.name} devices with "
            f"{format_bytes(self.memory_limit)} each",
            text_table(rules),
            "Predicted, for each step and device:",
            text_table(figures),
            f"Pruned {sum(self.pruned.values())} of {self.considered} strategies"
            + (f": {reasons}" if reasons else ""),
            f"Solved {self.decisions} decisions, to a gap of {self.gap:.1%}",
        ]
        if self.replicated_ops:
            counts = (f"{name} ({count} x)" for name, count in self.replicated_ops.items())
            lines.append(f"Replicated, for lack of a rule: {', '.join(counts)}")
        return "\n".join(lines)
