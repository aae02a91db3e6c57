"""The base class of all distributions: batch axes, the user's rules, and optimizer slots."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_dist import compat
from keras_dist.adapters.experts.weights import expert_count
from keras_dist.backends import backend
from keras_dist.backends.ownership import owners, process_count, process_index
from keras_dist.cluster import meetings
from keras_dist.cluster.meetings import checksum
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.counts import parse_count
from keras_dist.core.derived_specs import DimMap, follow
from keras_dist.core.hardware import parse_bytes
from keras_dist.core.padding import fit_padded, spread_padded
from keras_dist.core.spec import (
    Axes,
    Spec,
    pad,
    parse_axes,
    replace,
    replicated,
    to_public,
    used_axes,
)
from keras_dist.core.types import AxisNames, Nested, Size, Tensor
from keras_dist.distributions import derived_variables
from keras_dist.distributions.review import Reviewer
from keras_dist.model.inventory import info_of
from keras_dist.model.placing import decide
from keras_dist.model.policy import (
    FusedLossChoice,
    OffloadChoice,
    Policy,
    RematChoice,
    VariableInfo,
)
from keras_dist.model.records import LayoutDecision
from keras_dist.runtime.activation import patches
from keras_dist.runtime.reporting import report
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding import rules
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh, check_same_mesh
from keras_dist.sharding.layout_map import specs_of
from keras_dist.sharding.tensor_layout import TensorLayout, constrain, layout_on

REPLICATED = "replicated"


def _named_axes(mesh: DeviceMesh, names: AxisNames | None, argument: str) -> Axes:
    try:
        axes = parse_axes(names)
    except TypeError as error:
        raise TypeError(f"{argument}: {error}") from None
    mesh.abstract_mesh.check_axes(axes, argument)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{argument} is {names!r}, which names an axis twice.")
    return axes


def role_axes(
    mesh: DeviceMesh, batch: AxisNames | None, **others: AxisNames | None
) -> tuple[Axes, ...]:
    """Returns the axes that each argument names, in order. No axis may be named by two."""
    by_argument = {"batch_dim_name": batch_axes(mesh, batch)}
    by_argument |= {role: _named_axes(mesh, names, role) for role, names in others.items()}
    seen: dict[str, str] = {}
    for role, axes in by_argument.items():
        for name in axes:
            if seen.setdefault(name, role) != role:
                raise ValueError(
                    f"The axis {name!r} is both {seen[name]} and {role}. An axis can have only "
                    "one role; give the mesh another axis, or leave one of the two out."
                )
    return tuple(by_argument.values())


class NoBatchAxisError(TypeError, ValueError):
    """Raised when `batch_dim_name` is left out (a `TypeError`) or None (a `ValueError`)."""


def batch_axes(mesh: DeviceMesh, batch_dim_name: AxisNames | None) -> Axes:
    axes = _named_axes(mesh, batch_dim_name, "batch_dim_name")
    if not axes:
        raise NoBatchAxisError(
            "batch_dim_name is missing. It is the mesh axis that splits the batch: give one of "
            f"the mesh's axes {mesh.axis_names}, or a tuple of them. It is never inferred, because "
            "a wrong guess would run without an error."
        )
    return axes


def _check_offload(offload: object, remat: RematChoice) -> None:
    if offload not in (None, "optimizer", "all"):
        error = ValueError if isinstance(offload, str) else TypeError
        raise error(f"offload must be None, 'optimizer' or 'all', but is {offload!r}.")
    if offload and not backend().traits.can_offload:
        raise ValueError(
            f"offload={offload!r} needs JAX, and TensorFlow cannot do it. Use KERAS_BACKEND=jax, "
            "or keras_dist.optimizers.AdamW8bit to shrink the optimizer's state."
        )
    if offload == "all" and remat is None:
        raise ValueError(
            "offload='all' moves the inputs of rematerialized blocks, but remat is None. Pass "
            "remat='full', or offload='optimizer'."
        )


class BaseDistribution(Policy):
    context_axis: str | None = None
    expert_axis: str | None = None

    def __init__(
        self,
        device_mesh: DeviceMesh,
        batch_dim_name: AxisNames | None,
        *,
        roles: AxisRoles,
        layout_map: keras.distribution.LayoutMap,
        auto_shard_dataset: bool,
        strict: bool,
        remat: RematChoice,
        memory_limit: int | str | None,
        fused_loss: FusedLossChoice,
        microbatches: int,
        offload: OffloadChoice,
    ):
        if not callable(remat) and remat not in ("auto", "full", None):
            error = ValueError if isinstance(remat, str) else TypeError
            raise error(
                f"remat must be 'auto', 'full', None or a function of a layer, but is {remat!r}."
            )
        if fused_loss not in ("auto", True, False):
            raise TypeError(f"fused_loss must be 'auto', True or False, but is {fused_loss!r}.")
        _check_offload(offload, remat)
        self.remat, self.fused_loss, self.offload = remat, fused_loss, offload
        self.microbatches = parse_count(microbatches, "microbatches")
        if memory_limit is not None:
            self.memory_limit = parse_bytes(memory_limit, "memory_limit")
        self.roles = roles
        self.strict = bool(strict)
        self.layout_map = layout_map
        if layout_map is not None:
            if not isinstance(layout_map, keras.distribution.LayoutMap):
                raise TypeError(f"layout_map must be a LayoutMap, but is {layout_map!r}.")
            if layout_map.device_mesh is not None:
                subject = "The distribution's mesh and the layout map's"
                check_same_mesh(device_mesh, as_mesh(layout_map.device_mesh), subject)
        for pattern, spec in self.rules.items():
            rules.check_pattern(pattern)
            self.abstract_mesh.check_axes(used_axes(spec), f"The rule {pattern!r}")
        compat.set_layout_map(self, layout_map)
        self._reviewer = Reviewer(self.abstract_mesh, strict=self.strict)
        name = to_public((parse_axes(batch_dim_name),))[0]
        # Not `super()`: the constructors of Keras's own subclasses guess the batch axis.
        compat.Distribution.__init__(self, device_mesh, name, auto_shard_dataset)
        patches.install()
        if process_count() > 1:
            self._check_with_other_processes()

    def _check_with_other_processes(self) -> None:
        holders = list(owners(self.abstract_mesh))
        if holders == [process_index()]:
            return
        devices = checksum(list(map(backend().devices.name_of, self.abstract_mesh.devices)))
        own = f"{self!r}, auto_shard_dataset={self.auto_shard_dataset}, device order {devices:08x}"
        meetings.agree("the mesh", own, "Every process must make the same mesh and distribution.")
        if len(holders) < process_count():
            raise ValueError(
                f"The mesh {self.abstract_mesh} has devices of the processes {holders} only. Use "
                f"devices of all {process_count()}, or only this process's own."
            )

    @property
    def rules(self) -> dict[str, Spec]:
        return {} if self.layout_map is None else specs_of(self.layout_map)

    @property
    def num_model_replicas(self) -> int:
        return self.roles.batch_shards

    def get_data_layout(self, data_shape: Sequence[Size]) -> TensorLayout:
        """The layout in which a batch arrives. Axes that do not divide it are left out."""
        spec = tuple(
            self.abstract_mesh.dividing_axes(size, axes) if isinstance(size, int) else axes
            for size, axes in zip(data_shape, self.roles.batch_spec(data_shape), strict=True)
        )
        return layout_on(self.device_mesh, spec)

    def get_variable_layout(self, variable: keras.Variable) -> TensorLayout:
        info = info_of(variable)
        if info.record.policy is not self:
            info.decision = None
        decide([info], self, override=True)
        return layout_on(self.device_mesh, info.decision.spec if info.decision else ())

    def get_tensor_layout(self, path: str) -> TensorLayout | None:
        specs = self.rules
        pattern = rules.choose(specs, rules.matching(specs, path), path)
        return None if pattern is None else layout_on(self.device_mesh, specs[pattern])

    def weight_decision(
        self, info: VariableInfo, inherited: LayoutDecision | None
    ) -> LayoutDecision:
        """Returns the layout of a weight that no rule matches. It may inherit its kernel's."""
        return inherited or LayoutDecision(replicated(len(info.shape)), REPLICATED)

    def slot_decision(self, info: VariableInfo, inherited: LayoutDecision) -> LayoutDecision:
        """Returns the layout of a slot that no rule of its own matches."""
        return inherited

    def default_outputs(
        self, layer: keras.Layer, path: str, inputs: Nested, outputs: Nested
    ) -> Nested:
        """Lays out a layer's outputs when no rule matches them."""
        return outputs

    def choose(
        self, info: VariableInfo, sibling: Callable[[keras.Variable], VariableInfo]
    ) -> LayoutDecision:
        decision = self._choose(info, sibling)
        if info.record.role != "foreign":
            return decision
        if self.abstract_mesh.splits(decision.spec):
            self._reviewer.report_foreign(info, decision)
        return LayoutDecision(replicated(len(info.shape)), "stored by other code")

    def _choose(
        self, info: VariableInfo, sibling: Callable[[keras.Variable], VariableInfo]
    ) -> LayoutDecision:
        record, shape = info.record, info.shape
        if record.pinned is not None:
            self.abstract_mesh.check_axes(used_axes(record.pinned), f"The layout of {info.key!r}")
            return self._fitted(info, record.pinned, "its own layout", "Its own layout")
        unowned_scalar = not shape and info.layer is None
        if record.role == "state" or unowned_scalar:
            return LayoutDecision(replicated(len(shape)), REPLICATED)

        # A slot follows its weight's layout, and a LoRA factor or a scale follows its kernel's.
        leader: VariableInfo | None = None
        dims: DimMap = ()
        if record.link:
            leader, dims = sibling(record.link.weight), record.link.dims
        elif (kernel := derived_variables.kernel_of(info)) is not None:
            leader = sibling(kernel)
            dims = derived_variables.shared_dims(info.variable.name, shape, kernel)
        pattern = self._own_rule(info, leader)
        if pattern is not None:
            spec = derived_variables.as_stored(info, self.rules[pattern])
            return self._fitted(info, spec, pattern, f"The rule {pattern!r}")
        if leader is None or leader.decision is None:
            return self.weight_decision(info, None)
        spec = fit_padded(self.abstract_mesh, shape, follow(leader.decision.spec, dims))
        inherited = LayoutDecision(spec, "as its weight" if record.link else "as its kernel")
        return (self.slot_decision if record.link else self.weight_decision)(info, inherited)

    def _own_rule(self, info: VariableInfo, leader: VariableInfo | None) -> str | None:
        specs = self.rules
        patterns = rules.matching(specs, info.key, *info.aliases)
        self._reviewer.matched.update(patterns)
        if leader is not None:
            # A rule that is broad enough to match the weight too was written for the weight.
            broad = rules.matching(patterns, leader.key, *leader.aliases)
            patterns = [pattern for pattern in patterns if pattern not in broad]
        if "#" in info.key:
            general = rules.matching(patterns, *info.aliases)
            patterns = [pattern for pattern in patterns if pattern not in general] or patterns
        literal = next((name for name in (info.key, *info.aliases) if name in patterns), None)
        return literal or rules.choose(specs, patterns, info.key)

    def _fitted(self, info: VariableInfo, spec: Spec, reason: str, source: str) -> LayoutDecision:
        shape = info.shape
        if len(spec) > len(shape):
            raise ValueError(
                f"{source} gives {len(spec)} axes {to_public(spec)}, but {info.key!r} has shape "
                f"{shape}. Give one entry per dimension, or narrow the rule. "
                "keras_dist.get_variable_map(model) lists every key."
            )
        asked = pad(spec, len(shape))
        fitted = fit_padded(self.abstract_mesh, shape, asked)
        return self._checked(info, LayoutDecision(fitted, reason, asked))

    def split_by_experts(self, info: VariableInfo) -> Spec | None:
        """Returns an expert weight's layout, or None unless an expert axis divides the experts."""
        mesh, axes = self.abstract_mesh, self.roles.experts
        count = axes and expert_count(info)
        if not count or count % mesh.count(axes):
            return None
        axes += mesh.dividing_axes(count // mesh.count(axes), self.roles.features)
        return pad((axes,), len(info.shape))

    def spread_decision(
        self, info: VariableInfo, spec: Spec, axes: Axes, reason: str
    ) -> LayoutDecision:
        """Adds `axes` to `spec` where they fit best, and flags a matrix that cannot take them."""
        mesh, shape = self.abstract_mesh, info.shape
        spec = spread_padded(mesh, shape, spec, axes)
        missing = tuple(n for n in axes if n not in used_axes(spec) and mesh.sizes[n] > 1)
        if not missing or sum(size > 1 for size in shape) < 2:
            return LayoutDecision(spec, reason if any(spec) else REPLICATED)
        largest = shape.index(max(shape))
        asked = replace(spec, largest, spec[largest] + missing)
        return self._checked(info, LayoutDecision(spec, reason, asked))

    def warn_of_idle_axes(self, used: Axes) -> None:
        sizes = self.abstract_mesh.sizes
        if idle := [name for name in sizes if sizes[name] > 1 and name not in used]:
            report(
                f"Nothing is split over the axes {idle} of the mesh {self.abstract_mesh}, so the "
                f"devices along them repeat each other's work. Give each a role in "
                f"{type(self).__name__}, for instance in batch_dim_name, or make its size 1.",
                strict=self.strict,
            )

    def _checked(self, info: VariableInfo, decision: LayoutDecision) -> LayoutDecision:
        """Returns the decision. Under `strict`, raises if it shards less than was asked for."""
        if decision.asked == decision.spec or not math.prod(info.shape):
            return LayoutDecision(decision.spec, decision.reason)
        if self.strict:
            self._reviewer.report_uneven([(info, decision)])
        return decision

    def lay_out_outputs(
        self, layer: keras.Layer, path: str, inputs: Nested, outputs: Nested
    ) -> Nested:
        key, specs, mesh = f"{path}/output", self.rules, self.abstract_mesh
        patterns = rules.matching(specs, key)
        self._reviewer.matched.update(patterns)
        pattern = rules.choose(specs, patterns, key)
        tensors = [x for x in keras.tree.flatten(outputs) if backend().arrays.is_tensor(x)]
        if not tensors:
            return outputs
        if pattern is None:
            if current_trace().generation:  # There each matmul lays out its own operands.
                return outputs
            return self.default_outputs(layer, path, inputs, outputs)
        spec, ranks = specs[pattern], {len(x.shape) for x in tensors}
        # A rule applies to the outputs of its own rank, or else to those of higher rank.
        fitting = {len(spec)} & ranks or {rank for rank in ranks if rank > len(spec)}
        if not fitting:
            self._reviewer.report_misfit(pattern, spec, key, [tuple(x.shape) for x in tensors])

        def lay_out(x: Tensor) -> Tensor:
            if not backend().arrays.is_tensor(x) or len(x.shape) not in fitting:
                return x
            shape, asked = tuple(x.shape), pad(spec, len(x.shape))
            # A short batch is no fault of the rule, and an unknown size may still divide.
            fitted = tuple(
                mesh.dividing_axes(size, axes) if dim and isinstance(size, int) else axes
                for dim, (size, axes) in enumerate(zip(shape, asked, strict=True))
            )
            if fitted != asked:
                self._reviewer.report_misfit(pattern, spec, key, [shape])
            return constrain(x, mesh, fitted)

        return keras.tree.map_structure(lay_out, outputs)

    def review(self, model: keras.Model, infos: Sequence[VariableInfo]) -> None:
        self._reviewer.review(model, infos, self.rules)
        if self.roles.experts:
            self._reviewer.review_experts(model, infos, self.roles.experts)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments that would make this distribution again."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a built-in distribution as its arguments, to name only public classes."""
        if type(self).__module__ != "keras_dist":
            return object.__new__, (type(self),), vars(self)
        return functools.partial(type(self), **self.arguments()), ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        patches.install()
        if "roles" not in state:  # A pickle from commit 9286016.
            axes = (state.get(name, ()) for name in ("data_axes", "_fsdp_axes", "_tensor_axes"))
            state["roles"] = AxisRoles(state["grid"], *axes)
        self.__dict__.update(state)

    def __repr__(self) -> str:
        mesh = self.abstract_mesh
        return f"<{type(self).__name__} mesh={mesh}, batch_dim_name={self.batch_dim_name!r}>"
