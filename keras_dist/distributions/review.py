"""Warnings, each given once, about layouts that a distribution could not apply as asked."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras

from keras_dist.adapters.experts.weights import expert_count
from keras_dist.core.formatting import bullet_list, format_bytes
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec, to_public, used_axes
from keras_dist.model import optimizers
from keras_dist.model.inventory import output_keys, with_future_slots
from keras_dist.model.policy import VariableInfo
from keras_dist.model.records import LayoutDecision
from keras_dist.model.sizes import variable_bytes
from keras_dist.runtime.reporting import report
from keras_dist.sharding import rules

_MOST_RULES_WITH_HINTS = 8
_ABOUT_SLOTS = re.compile("optimizer|momentum|velocity|accumul|average")


class Reviewer:
    def __init__(self, mesh: Mesh, *, strict: bool) -> None:
        self.matched: set[str] = set()
        """The rules that have matched something, in any model."""
        self._mesh = mesh
        self._strict = strict
        self._said: set[Hashable] = set()

    def review(
        self, model: keras.Model, infos: Sequence[VariableInfo], specs: Mapping[str, Spec]
    ) -> None:
        decisions = ((s, s.record.decision) for s in infos if not s.record.reported)
        unsaid = [(s, decision) for s, decision in decisions if decision and decision.asked]
        if unsaid:
            self.report_uneven(unsaid)
        for info, _ in unsaid:
            info.record.reported = True
        unmatched = [p for p in specs if p not in self.matched and p not in self._said]
        # A model with no matrices, such as one that preprocesses, is not what the rules are for.
        if unmatched and any(len(info.shape) > 1 for info in infos):
            self._report_unmatched(model, unmatched)

    def review_experts(self, model: keras.Model, infos: Sequence[VariableInfo], axes: Axes) -> None:
        weights, devices = [s for s in infos if s.record.role == "weight"], self._mesh.count(axes)
        counts = {info.key: count for info in weights if (count := expert_count(info))}
        for key, count in counts.items():
            if count % devices:
                self._say_once(
                    (count, "experts"),
                    f"The {count} experts of {key!r} do not divide over the {devices} devices of "
                    f"the expert axis {axes[0]!r}, so their weights are gathered as under FSDP. "
                    f"Give that axis a size that divides {count}, such as "
                    f"{math.gcd(count, devices)}, and FSDP the other devices.",
                )
        if not counts and any(len(info.shape) > 1 for info in weights):
            self._say_once(
                (model.name, "no experts"),
                f"The model {model.name!r} has no layer of experts, so the expert axis "
                f"{axes[0]!r} only acts as FSDP's do. Experts are those of KerasHub's models and "
                "of keras_dist.layers.MixtureOfExperts.",
            )

    def report_uneven(self, shortfalls: Sequence[tuple[VariableInfo, LayoutDecision]]) -> None:
        lines, extra = [], 0.0
        for info, decision in sorted(shortfalls, key=lambda x: -variable_bytes(x[0].variable)):
            size, asked = variable_bytes(info.variable), decision.asked or decision.spec
            held, ideal = (size / self._mesh.count(used_axes(s)) for s in (decision.spec, asked))
            extra += held - ideal
            lines.append(
                f"{info.key!r} of shape {info.shape} gets {to_public(decision.spec)}, not "
                f"{to_public(asked)} ({decision.reason}): {format_bytes(held)} per device, "
                f"not {format_bytes(ideal)}"
            )
        report(
            f"The mesh {self._mesh} does not divide these variables evenly, and over a quarter of "
            f"each would be padding, so a dimension is replicated:{bullet_list(lines)}That costs "
            f"each device {format_bytes(extra)} more, and as much again for each optimizer slot. "
            "Shard another dimension, or choose an axis size that divides this one.",
            strict=self._strict,
        )

    def _report_unmatched(self, model: keras.Model, patterns: Sequence[str]) -> None:
        with with_future_slots(model, every_optimizer=True) as infos:
            infos = [s for s in infos if s.record.role != "state"]
            keys = [info.key for info in infos] + output_keys(model)
            names = keys + [alias for info in infos for alias in info.aliases]
        self.matched.update(rules.matching(patterns, *names))
        patterns = [pattern for pattern in patterns if pattern not in self.matched]
        if not optimizers.optimizers_of(model):
            # The model may be compiled later.
            patterns = [pattern for pattern in patterns if not _ABOUT_SLOTS.search(pattern)]
        if not patterns:
            return
        # Only the first rules get hints, since searching for all would take quadratic time.
        lines = [
            f"{pattern!r}; the nearest keys are {rules.nearest_keys(pattern, keys)}"
            for pattern in patterns[:_MOST_RULES_WITH_HINTS]
        ]
        lines += map(repr, patterns[_MOST_RULES_WITH_HINTS:])
        report(
            f"These rules match no weight, slot or output of the model {model.name!r}, so they "
            f"shard nothing:{bullet_list(lines, limit=len(lines))}A rule must match the whole key. "
            "keras_dist.get_variable_map(model) lists every key.",
            strict=self._strict,
        )
        self._said.update(patterns)

    def report_foreign(self, info: VariableInfo, decision: LayoutDecision) -> None:
        layer = info.layer.name if info.layer else info.key
        self._say_once(
            (layer, "foreign"),
            f"{info.key!r} should get {to_public(decision.spec)} ({decision.reason}), but other "
            f"code, such as a loaded SavedModel, owns the storage of {layer!r}, so it stays as "
            "it is. Load the weights into ordinary Keras layers to shard them.",
        )

    def report_misfit(self, pattern: str, spec: Spec, key: str, shapes: Sequence[Any]) -> None:
        self._say_once(
            (pattern, "misfit"),
            f"The rule {pattern!r} gives {to_public(spec)} on the mesh {self._mesh}, which "
            f"does not fit {key!r} of shape {' or '.join(map(str, shapes))}. What does not "
            "fit is replicated. Give one entry per dimension, with axes that divide it.",
        )

    def _say_once(self, topic: Any, message: str) -> None:
        if topic not in self._said:
            report(message, strict=self._strict)
            self._said.add(topic)
