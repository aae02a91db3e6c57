"""Saying, once each, what a distribution could not do as asked."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from keras_dist.layout import optimizers
from keras_dist.model.inventory import output_keys, with_future_slots
from keras_dist.model.policy import Subject
from keras_dist.model.records import Choice
from keras_dist.model.sizes import variable_bytes
from keras_dist.specs import rules
from keras_dist.core.mesh import Mesh
from keras_dist.core.errors import bullet_list, format_bytes, report
from keras_dist.core.spec import Spec, to_public, used_axes

_ABOUT_SLOTS = re.compile("optimizer|momentum|velocity|accumul|average")


class Reviewer:
    def __init__(self, mesh: Mesh, *, strict: bool) -> None:
        self.matched: set[str] = set()
        """The rules that have matched something, in any model."""
        self._mesh = mesh
        self._strict = strict
        self._said: set[Any] = set()

    def review(self, model: Any, subjects: Sequence[Subject], specs: Mapping[str, Spec]) -> None:
        short = [
            (s, s.record.choice) for s in subjects if s.record.choice and s.record.choice.asked
        ]
        unsaid = [(s, choice) for s, choice in short if not s.record.reported]
        if unsaid:
            self.report_uneven(unsaid)
        for subject, _ in unsaid:
            subject.record.reported = True
        unmatched = [p for p in specs if p not in self.matched and p not in self._said]
        # A model with no matrices, such as one that preprocesses, is not what the rules are for.
        if unmatched and any(len(subject.shape) > 1 for subject in subjects):
            self._report_unmatched(model, unmatched)

    def report_uneven(self, shortfalls: Sequence[tuple[Subject, Choice]]) -> None:
        lines, extra = [], 0.0
        for subject, choice in sorted(
            shortfalls, key=lambda pair: -variable_bytes(pair[0].variable)
        ):
            size, asked = variable_bytes(subject.variable), choice.asked or choice.spec
            held, ideal = (size / self._mesh.count(used_axes(s)) for s in (choice.spec, asked))
            extra += held - ideal
            lines.append(
                f"{subject.key!r} of shape {subject.shape} gets {to_public(choice.spec)}, not "
                f"{to_public(asked)} ({choice.reason}): {format_bytes(held)} per device, "
                f"not {format_bytes(ideal)}"
            )
        report(
            f"The mesh {self._mesh} does not divide these variables evenly, so a dimension of each "
            f"stays whole:{bullet_list(lines)}That costs each device {format_bytes(extra)} more, "
            "and as much again for each optimizer slot. Shard another dimension, pad this one, or "
            "choose an axis size that divides it.",
            strict=self._strict,
        )

    def _report_unmatched(self, model: Any, patterns: Sequence[str]) -> None:
        with with_future_slots(model, every_optimizer=True) as subjects:
            subjects = [s for s in subjects if s.record.role != "state"]
            keys = [subject.key for subject in subjects] + output_keys(model)
            names = keys + [alias for subject in subjects for alias in subject.aliases]
        self.matched.update(rules.matching(patterns, *names))
        patterns = [pattern for pattern in patterns if pattern not in self.matched]
        if not optimizers.optimizers_of(model):
            # The model may be compiled later.
            patterns = [pattern for pattern in patterns if not _ABOUT_SLOTS.search(pattern)]
        if not patterns:
            return
        lines = [
            f"{pattern!r}; the nearest keys are {rules.nearest_keys(pattern, keys)}"
            for pattern in patterns
        ]
        report(
            f"These rules match no weight, slot or output of the model {model.name!r}, so they "
            f"shard nothing:{bullet_list(lines, limit=len(lines))}A rule must match the whole key. "
            "keras_dist.get_variable_map(model) lists every key.",
            strict=self._strict,
        )
        self._said.update(patterns)

    def report_foreign(self, subject: Subject, choice: Choice) -> None:
        layer = subject.layer.name if subject.layer else subject.key
        self._say_once(
            (layer, "foreign"),
            f"{subject.key!r} should get {to_public(choice.spec)} ({choice.reason}), but other "
            f"code, such as a loaded SavedModel, owns the storage of {layer!r}, so it stays as "
            "it is. Load the weights into ordinary Keras layers to shard them.",
        )

    def report_misfit(self, pattern: str, spec: Spec, key: str, shapes: Sequence[Any]) -> None:
        self._say_once(
            (pattern, "misfit"),
            f"The rule {pattern!r} gives {to_public(spec)} on the mesh {self._mesh}, which "
            f"does not fit {key!r} of shape {' or '.join(map(str, shapes))}. What does not "
            "fit stays whole. Give one entry per dimension, with axes that divide it.",
        )

    def _say_once(self, topic: Any, message: str) -> None:
        if topic not in self._said:
            report(message, strict=self._strict)
            self._said.add(topic)
