"""What all distributions share: the batch's axes, the user's rules, and slots that follow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_dist import compat, hooks
from keras_dist.backends import backend, backend_name, cluster
from keras_dist.distributions import companions
from keras_dist.distributions.review import Reviewer
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh, check_same_mesh
from keras_dist.model.inventory import lone_subject
from keras_dist.sharding.layout_map import specs_of
from keras_dist.model.placing import decide
from keras_dist.model.policy import Policy, Subject
from keras_dist.cluster.startup import checksum
from keras_dist.model.records import Choice
from keras_dist.sharding.tensor_layout import TensorLayout, constrain, layout_on
from keras_dist.specs import rules
from keras_dist.core.derived_specs import DimMap, follow, spread
from keras_dist.core.errors import report
from keras_dist.core.spec import Axes, Spec, pad, parse_axes, replace, to_public, used_axes, whole

REPLICATED = "replicated"


def named_axes(mesh: DeviceMesh, names: Any, argument: str) -> Axes:
    """Reads an argument that is an axis name or a tuple of them."""
    try:
        axes = parse_axes(names)
    except TypeError as error:
        raise TypeError(f"{argument}: {error}") from None
    mesh.grid.check_axes(axes, argument)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{argument} is {names!r}, which names an axis twice.")
    return axes


class NoBatchAxisError(TypeError, ValueError):
    """Left out, the argument is missing; given as None, it has a bad value."""


def batch_axes(mesh: DeviceMesh, batch_dim_name: Any) -> Axes:
    axes = named_axes(mesh, batch_dim_name, "batch_dim_name")
    if not axes:
        raise NoBatchAxisError(
            "batch_dim_name is missing. It is the mesh axis that splits the batch: give one of "
            f"the mesh's axes {mesh.axis_names}, or a tuple of them. It is never inferred, because "
            "a wrong guess would run without an error."
        )
    return axes


class BaseDistribution(Policy):
    def __init__(
        self,
        device_mesh: DeviceMesh,
        batch_dim_name: Any,
        *,
        data_axes: Axes,
        layout_map: Any,
        auto_shard_dataset: bool,
        strict: bool,
    ):
        backend_name()
        self.grid = device_mesh.grid
        self.strict = bool(strict)
        self.layout_map = layout_map
        self.data_axes = data_axes
        """The axes that split the batch, major first."""
        if layout_map is not None:
            if not isinstance(layout_map, keras.distribution.LayoutMap):
                raise TypeError(f"layout_map must be a LayoutMap, but is {layout_map!r}.")
            if layout_map.device_mesh is not None:
                subject = "The distribution's mesh and the layout map's"
                check_same_mesh(device_mesh, as_mesh(layout_map.device_mesh), subject)
        for pattern, spec in self.rules.items():
            rules.check_pattern(pattern)
            self.grid.check_axes(used_axes(spec), f"The rule {pattern!r}")
        self._layout_map = layout_map
        self._reviewer = Reviewer(self.grid, strict=self.strict)
        name = to_public((parse_axes(batch_dim_name),))[0]
        # Not `super()`: the constructors of Keras's own subclasses guess the batch axis.
        compat.Distribution.__init__(self, device_mesh, name, auto_shard_dataset)
        hooks.install()
        if cluster.process_count() > 1:
            self._check_with_other_processes()

    def _check_with_other_processes(self) -> None:
        owners = list(cluster.owners(self.grid))
        if owners == [cluster.process_index()]:
            return
        devices = checksum(list(map(backend().device_name, self.grid.devices)))
        own = f"{self!r}, auto_shard_dataset={self.auto_shard_dataset}, device order {devices:08x}"
        cluster.agree("the mesh", own, "Every process must make the same mesh and distribution.")
        if len(owners) < cluster.process_count():
            raise ValueError(
                f"The mesh {self.grid} has devices of the processes {owners} only. Use devices of "
                f"all {cluster.process_count()}, or only this process's own."
            )

    @property
    def rules(self) -> dict[str, Spec]:
        return {} if self.layout_map is None else specs_of(self.layout_map)

    @property
    def num_model_replicas(self) -> int:
        return self.grid.count(self.data_axes)

    def get_data_layout(self, data_shape: Sequence[Any]) -> TensorLayout:
        """The layout in which a batch arrives. Axes that do not divide its rows are left out."""
        spec = self.batch_spec(len(data_shape))
        if spec and isinstance(data_shape[0], int):
            spec = self.grid.fit(tuple(data_shape), spec)
        return layout_on(self.device_mesh, spec)

    def get_variable_layout(self, variable: Any) -> TensorLayout:
        subject = lone_subject(variable)
        if subject.record.policy is not self:
            subject.choice = None
        decide([subject], self, override=True)
        return layout_on(self.device_mesh, subject.choice.spec if subject.choice else ())

    def get_tensor_layout(self, path: str) -> TensorLayout | None:
        specs = self.rules
        pattern = rules.choose(specs, rules.matching(specs, path), path)
        return None if pattern is None else layout_on(self.device_mesh, specs[pattern])

    def batch_spec(self, rank: int) -> Spec:
        return pad((self.data_axes,), rank)[:rank]

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        others = tuple(name for name in self.grid.axis_names if name not in self.data_axes)
        for_heads = self.grid.dividing_axes(heads, others)
        rest = tuple(name for name in others if name not in for_heads)
        each = -(-examples // self.num_model_replicas)
        return self.data_axes + self.grid.dividing_axes(each, rest), for_heads

    def gradient_spec(self, weight: Any) -> Spec | None:
        return None

    def weight_choice(self, subject: Subject, inherited: Choice | None) -> Choice:
        """For a weight that no rule matches. A kernel's companion comes with what it inherits."""
        return inherited or Choice(whole(len(subject.shape)), REPLICATED)

    def slot_choice(self, subject: Subject, inherited: Choice) -> Choice:
        """For a slot that no rule of its own matches."""
        return inherited

    def default_outputs(self, layer: Any, path: str, inputs: Any, outputs: Any) -> Any:
        """For outputs that no rule matches."""
        return outputs

    def choose(self, subject: Subject, sibling: Callable[[Any], Subject]) -> Choice:
        choice = self._choose(subject, sibling)
        if subject.record.role != "foreign":
            return choice
        if self.grid.splits(choice.spec):
            self._reviewer.report_foreign(subject, choice)
        return Choice(whole(len(subject.shape)), "stored by other code")

    def _choose(self, subject: Subject, sibling: Callable[[Any], Subject]) -> Choice:
        record, shape = subject.record, subject.shape
        if record.pinned is not None:
            self.grid.check_axes(used_axes(record.pinned), f"The layout of {subject.key!r}")
            return self._fitted(subject, record.pinned, "its own layout", "Its own layout")
        unowned_scalar = not shape and subject.layer is None
        if record.role == "state" or unowned_scalar:
            return Choice(whole(len(shape)), REPLICATED)

        leader: Subject | None = None
        dims: DimMap = ()
        if record.tie:
            leader, dims = sibling(record.tie.weight), record.tie.dims
        elif (kernel := companions.kernel_of(subject)) is not None:
            leader = sibling(kernel)
            dims = companions.shared_dims(subject.variable.name, shape, kernel)
        pattern = self._own_rule(subject, leader)
        if pattern is not None:
            spec = companions.as_stored(subject, self.rules[pattern])
            return self._fitted(subject, spec, pattern, f"The rule {pattern!r}")
        if leader is None or leader.choice is None:
            return self.weight_choice(subject, None)
        spec = self.grid.fit(shape, follow(leader.choice.spec, dims))
        inherited = Choice(spec, "as its weight" if record.tie else "as its kernel")
        return (self.slot_choice if record.tie else self.weight_choice)(subject, inherited)

    def _own_rule(self, subject: Subject, leader: Subject | None) -> str | None:
        specs = self.rules
        patterns = rules.matching(specs, subject.key, *subject.aliases)
        self._reviewer.matched.update(patterns)
        if leader is not None:
            # A rule that is broad enough to match the weight too was written for the weight.
            broad = rules.matching(patterns, leader.key, *leader.aliases)
            patterns = [pattern for pattern in patterns if pattern not in broad]
        if "#" in subject.key:
            general = rules.matching(patterns, *subject.aliases)
            patterns = [pattern for pattern in patterns if pattern not in general] or patterns
        literal = next((name for name in (subject.key, *subject.aliases) if name in patterns), None)
        return literal or rules.choose(specs, patterns, subject.key)

    def _fitted(self, subject: Subject, spec: Spec, reason: str, source: str) -> Choice:
        shape = subject.shape
        if len(spec) > len(shape):
            raise ValueError(
                f"{source} gives {len(spec)} axes {to_public(spec)}, but {subject.key!r} has shape "
                f"{shape}. Give one entry per dimension, or narrow the rule. "
                "keras_dist.get_variable_map(model) lists every key."
            )
        asked = pad(spec, len(shape))
        return self._checked(subject, Choice(self.grid.fit(shape, asked), reason, asked))

    def spread_choice(self, subject: Subject, spec: Spec, axes: Axes, reason: str) -> Choice:
        """Adds `axes` wherever they divide the variable. A matrix that they don't is reported."""
        shape = subject.shape
        spec = spread(self.grid, shape, spec, axes)
        missing = tuple(n for n in axes if n not in used_axes(spec) and self.grid.sizes[n] > 1)
        if not missing or sum(size > 1 for size in shape) < 2:
            return Choice(spec, reason if any(spec) else REPLICATED)
        largest = shape.index(max(shape))
        asked = replace(spec, largest, spec[largest] + missing)
        return self._checked(subject, Choice(spec, reason, asked))

    def warn_of_idle_axes(self, used: Axes) -> None:
        idle = [name for name, size in self.grid.sizes.items() if size > 1 and name not in used]
        if idle:
            report(
                f"Nothing is split over the axes {idle} of the mesh {self.grid}, so the devices "
                f"along them repeat each other's work. Give each a role in {type(self).__name__}, "
                "for instance in batch_dim_name, or make its size 1.",
                strict=self.strict,
            )

    def _checked(self, subject: Subject, choice: Choice) -> Choice:
        """Under `strict`, refuses a variable that falls short before it is allocated."""
        if choice.asked == choice.spec or not math.prod(subject.shape):
            return Choice(choice.spec, choice.reason)
        if self.strict:
            self._reviewer.report_uneven([(subject, choice)])
        return choice

    def lay_out_outputs(self, layer: Any, path: str, inputs: Any, outputs: Any) -> Any:
        key, specs = f"{path}/output", self.rules
        patterns = rules.matching(specs, key)
        self._reviewer.matched.update(patterns)
        pattern = rules.choose(specs, patterns, key)
        tensors = [x for x in keras.tree.flatten(outputs) if backend().is_tensor(x)]
        if not tensors:
            return outputs
        if pattern is None:
            return self.default_outputs(layer, path, inputs, outputs)
        spec, ranks = specs[pattern], {len(x.shape) for x in tensors}
        # Among tensors of several ranks, a rule is for those of its own.
        fitting = {len(spec)} & ranks or {rank for rank in ranks if rank > len(spec)}
        if not fitting:
            self._reviewer.report_misfit(pattern, spec, key, [tuple(x.shape) for x in tensors])

        def lay_out(x: Any) -> Any:
            if not backend().is_tensor(x) or len(x.shape) not in fitting:
                return x
            shape, asked = tuple(x.shape), pad(spec, len(x.shape))
            # A short batch is no fault of the rule, and an unknown size may still divide.
            fitted = tuple(
                self.grid.dividing_axes(size, axes) if dim and isinstance(size, int) else axes
                for dim, (size, axes) in enumerate(zip(shape, asked, strict=True))
            )
            if fitted != asked:
                self._reviewer.report_misfit(pattern, spec, key, [shape])
            return constrain(x, self.grid, fitted)

        return keras.tree.map_structure(lay_out, outputs)

    def review(self, model: Any, subjects: Sequence[Subject]) -> None:
        self._reviewer.review(model, subjects, self.rules)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} mesh={self.grid}, batch_dim_name={self.batch_dim_name!r}>"
