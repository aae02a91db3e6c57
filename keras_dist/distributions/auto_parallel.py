"""A distribution whose layouts a solver picks."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.backends.batches import elements_of
from keras_dist.backends.ownership import is_first_process, spans_processes
from keras_dist.cluster import meetings
from keras_dist.cluster.topology import as_usable, hardware_of, report_if_unknown, slices_along
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.chips import parse_hardware
from keras_dist.core.derived_specs import follow
from keras_dist.core.errors import NoRoomError
from keras_dist.core.expert_sizes import cheapest_axes
from keras_dist.core.export import export
from keras_dist.core.formatting import format_bytes
from keras_dist.core.graph import Constraints, Site, Variable
from keras_dist.core.hardware import check_rate
from keras_dist.core.padding import spread_padded
from keras_dist.core.spec import Axes, replicated, to_public, without
from keras_dist.core.types import Function, Nested, StepKind, Transform
from keras_dist.distributions.base import REPLICATED, BaseDistribution, role_axes
from keras_dist.distributions.fully_sharded import owns_a_matrix
from keras_dist.model import placing, preparation
from keras_dist.model.inventory import check_is_layer, info_of, inventory
from keras_dist.model.policy import FusedLossChoice, OffloadChoice, RematChoice, VariableInfo
from keras_dist.model.records import LayoutDecision, Planned, layer_record
from keras_dist.model.sizes import item_bytes
from keras_dist.planner.plan import Plan
from keras_dist.planner.planning import Setting, make_plan
from keras_dist.runtime.progress import progress
from keras_dist.runtime.reporting import report
from keras_dist.runtime.trace import current_trace, tracing
from keras_dist.sharding import rules
from keras_dist.sharding.device_mesh import as_mesh
from keras_dist.sharding.layout_map import LayoutMap
from keras_dist.sharding.tensor_layout import constrain

_PLANNED, _UNPLANNED = "the plan", "until the first step"
_GROWTH_WORTH_A_PLAN = 2


@export
class AutoParallel(BaseDistribution):
    """Picks, at a model's first step, the fastest layouts that fit the memory.

    Until then the variables are sharded over every axis, so a large model can be built.

    Args:
        device_mesh: The mesh. Inside the step, any axis may split any dimension.
        batch_dim_name: The axis, or tuple of axes, over which the batch arrives.
        context_axis: An axis over which the sequence arrives split. Attention keeps it so.
        expert_axis: An axis that splits the experts, and the batch too. With none, the experts are
            split over whichever axes move the least data.
        memory_limit: Peak bytes per device, or a size such as `"14GiB"`. By default the chip's.
        hardware: A chip's name such as `"v5e"`, or a `Hardware`. By default, from the devices.
        layout_map: Rules that pin the variables and outputs that they match.
        time_limit: The seconds after which the solver gives its best plan so far.
        auto_shard_dataset: As in Keras.
        strict: Whether a `LayoutWarning` is a `ValueError` instead.
        remat: Which blocks the backward pass computes again, to save memory: `"auto"` for as few
            as it takes to fit, `"full"` for every repeated block, None, or `layer -> bool`.
        fused_loss: Whether large logits and their loss are computed in tiles, where that is safe.
            `"auto"` does so where it is faster, or where the memory is needed.
        microbatches: Runs each batch as this many smaller ones, with one update. That takes less
            memory, and gives the whole batch's numbers.
        offload: On JAX, "optimizer" keeps the optimizer's slots in the host's memory, and "all"
            also the inputs of rematerialized blocks.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    distribution = keras_dist.AutoParallel(mesh, batch_dim_name="batch", memory_limit="14GiB")
    ```
    """

    plans = True
    memory_limit: int

    def __init__(
        self,
        device_mesh: keras.distribution.DeviceMesh,
        *,
        batch_dim_name: str | tuple[str, ...] | None = None,
        context_axis: str | None = None,
        expert_axis: str | None = None,
        memory_limit: int | str | None = None,
        hardware: Any = None,
        layout_map: keras.distribution.LayoutMap = None,
        time_limit: float = 120,
        auto_shard_dataset: bool = True,
        strict: bool = False,
        remat: RematChoice = "auto",
        fused_loss: FusedLossChoice = "auto",
        microbatches: int = 1,
        offload: OffloadChoice = None,
    ):
        mesh = as_mesh(device_mesh)
        named = role_axes(mesh, batch_dim_name, context_axis=context_axis, expert_axis=expert_axis)
        axes, (sequence, experts) = named[0], mesh.abstract_mesh.without_unit_axes(named[1:])
        self.context_axis, self.expert_axis = context_axis, expert_axis
        check_rate(time_limit, "time_limit")
        if hardware is None:
            self.hardware = hardware_of(mesh.abstract_mesh.devices)
            report_if_unknown(self.hardware, strict=strict)
        else:
            figures = parse_hardware(hardware)
            self.hardware = as_usable(figures) if isinstance(hardware, str) else figures
        limit = self.hardware.memory if memory_limit is None else memory_limit
        self.time_limit = time_limit
        self.plan: Plan | None = None
        """The most recent plan, for any model."""
        self._slices = {name: slices_along(mesh.abstract_mesh, (name,)) for name in mesh.axis_names}
        roles = AxisRoles(mesh.abstract_mesh, axes + experts, sequence=sequence, experts=experts)
        self._order = roles.tokens + roles.outside_batch
        self._has_own_limit = memory_limit is not None
        super().__init__(
            mesh,
            batch_dim_name,
            roles=roles,
            layout_map=layout_map,
            auto_shard_dataset=auto_shard_dataset,
            strict=strict,
            remat=remat,
            memory_limit=limit,
            fused_loss=fused_loss,
            microbatches=microbatches,
            offload=offload,
        )

    def plan_for(self, model: keras.Model) -> Plan | None:
        """The plan under which the model runs. None before its first step."""
        check_is_layer(model)
        record = layer_record(model)
        return record.plan if record.planner is self else None

    def weight_decision(
        self, info: VariableInfo, inherited: LayoutDecision | None
    ) -> LayoutDecision:
        if self.split_by_experts(info):
            return LayoutDecision(self._spread(info).spec, "experts")
        return self.slot_decision(info, self._spread(info))

    def slot_decision(self, info: VariableInfo, inherited: LayoutDecision) -> LayoutDecision:
        planned, link = info.record.planned, info.record.link
        if planned and planned.policy is self:
            return LayoutDecision(planned.spec, _PLANNED)
        leader = link and info_of(link.weight).record.decision
        if leader and leader.reason == _PLANNED:  # The plan did not include this slot.
            return self._spread(info)
        return inherited

    def _spread(self, info: VariableInfo) -> LayoutDecision:
        shape = info.shape
        start = self.split_by_experts(info) or replicated(len(shape))
        spec = spread_padded(self.abstract_mesh, shape, start, self._order * (len(shape) > 1))
        return LayoutDecision(spec, _UNPLANNED if any(spec) else REPLICATED)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | ({} if self._has_own_limit else {"memory_limit": None})

    def attention_axes(self, examples: int, heads: int) -> tuple[Axes, Axes]:
        """Returns attention's batch and head axes. As in most plans, the batch takes all it can."""
        free = self.roles.batch + self.roles.outside_batch
        for_batch = self.abstract_mesh.dividing_axes(examples, free)
        rest = tuple(name for name in free if name not in for_batch)
        return for_batch, self.abstract_mesh.dividing_axes(heads, rest)

    def expert_axes(self, experts: int, stored: Axes, activations: int, weights: int) -> Axes:
        """Returns the axes to run experts over. The plan stores them so, if memory allows."""
        if self.roles.experts and experts % self.abstract_mesh.count(self.roles.experts) == 0:
            return self.roles.experts
        return cheapest_axes(self.roles, experts, activations, weights)

    def head_roles(self) -> AxisRoles:
        """Returns roles that let the plan shard the output projection over the batch's axes."""
        return dataclasses.replace(self.roles, weights=self.roles.tokens)

    def default_outputs(
        self, layer: keras.Layer, path: str, inputs: Nested, outputs: Nested
    ) -> Nested:
        if compat.in_symbolic_scope() or not backend().arrays.is_tensor(outputs):
            return outputs
        key = f"{path}/output"
        if current_trace().marks_outputs:
            is_marked = owns_a_matrix(layer) and backend().arrays.is_traced(outputs)
            marked = backend().tracer.mark_output(outputs, key) if is_marked else outputs
            return compat.with_notes_of(outputs, marked)
        plan = self.plan_for(layer)
        spec = plan.outputs.get(key) if plan else None
        if spec is None or len(spec) != len(outputs.shape):
            return outputs
        return constrain(outputs, self.abstract_mesh, spec)

    def wants_plan(self, model: keras.Model, kind: StepKind) -> bool:
        if model.run_eagerly:
            self._report_unplanned(model, "it has run_eagerly=True. Compile it without that.")
        plan = self.plan_for(model)
        return not model.run_eagerly and (plan is None or kind in ("train", plan.kind))

    def _report_unplanned(self, model: keras.Model, cause: str) -> None:
        report(
            f"The model {model.name!r} has no traced step to plan, so its variables keep the "
            f"layouts that they have: {cause}",
            strict=self.strict,
        )

    def outgrows_plan(self, model: keras.Model, kind: StepKind, batch: Nested) -> bool:
        plan = self.plan_for(model)
        if model.run_eagerly or plan is None or plan.kind != kind:
            return False
        growth = elements_of(batch) / max(plan.batch_elements, 1)
        may_not_fit = growth > 1 and growth**2 * plan.predicted.peak_bytes > plan.memory_limit
        return growth >= _GROWTH_WORTH_A_PLAN or may_not_fit  # Attention is quadratic.

    def _read_step(
        self,
        model: keras.Model,
        kind: StepKind,
        batch: Nested,
        infos: list[VariableInfo],
        transform: Transform,
    ) -> Nested:
        """Traces the step into a graph and its outline. None if an uncompiled step cannot trace."""
        variables = [self._variable(s, model) for s in infos]
        tracer = backend().tracer
        is_compiled = not tracer.runs_op_by_op(model)
        try:
            with tracing(marks_outputs=True):
                step = tracer.read_step(model, kind, batch, variables, self.roles, transform)
        except Exception:
            if is_compiled:
                raise
            return self._report_unplanned(model, compat.why_not_jitted(model))
        if not is_compiled:
            report(
                f"The model {model.name!r} runs op by op, so only its variables and its layers' "
                "outputs follow the plan, and the predicted time and memory do not hold: "
                f"{compat.why_not_jitted(model)}",
                strict=self.strict,
            )
        return step

    def plan_step(
        self, model: keras.Model, kind: StepKind, batch: Nested, share: float, transform: Transform
    ) -> None:
        infos = inventory(model)
        placing.decide(infos, self)
        # Only the first process may know how much of a chip is free.
        whole_limit = self._agreed(lambda: self.memory_limit)
        setting = self._setting(int(whole_limit * share))

        def plan_with(replica_axes: Axes) -> Plan | None:
            with tracing(replica_axes=replica_axes):
                if (step := self._read_step(model, kind, batch, infos, transform)) is None:
                    return None
            plan = make_plan(step[0], setting, kind, self._agreed)
            return dataclasses.replace(plan, outline=step[1], replica_axes=replica_axes)

        with progress(f"Planning the layouts of {model.name!r}", is_first_process()):
            if (plan := plan_with(())) is None:
                return
            if kind == "train" and self.microbatches > 1:
                plan = self._reducing_once(plan, model, infos, plan_with)
        plan.memory_limit = whole_limit
        plan.batch_elements = elements_of(batch)
        plan.layout_map = self._as_rules(plan, infos)
        for info in infos:
            if not self._is_anothers(info, model):
                trainer = weakref.ref(model) if kind == "train" else lambda: None
                info.record.planned = Planned(self, plan.variables[info.key], trainer)
        outdated = None, self.plan_for(model)
        for layer in compat.all_layers(model):
            if layer is not model and getattr(layer, "train_function", None):
                continue  # It is also trained by itself, under its own plan.
            if kind == "train" or any(self.plan_for(layer) is each for each in outdated):
                record = layer_record(layer)
                record.plan, record.planner = plan, self
        self.plan = plan
        preparation.lay_out_again(model, self, keeping=f"{kind}_function")

    def _reducing_once(
        self, plan: Plan, model: keras.Model, infos: list[VariableInfo], plan_with: Function
    ) -> Plan:
        """Tries a plan in which each replica sums its microbatches' gradients by itself."""
        trained = set(map(id, model.trainable_variables))
        plain = self.roles.plain_axes(
            plan.variables[x.key] for x in infos if id(x.variable) in trained
        )
        axes = plain or without(self.roles.plain_axes(()), self.roles.experts)
        try:
            other = plan_with(axes) if axes else None
        except NoRoomError:
            if plain:
                report(
                    f"The gradients of {model.name!r} cross the mesh axes {plain} in each of its "
                    f"{self.microbatches} microbatches, which is slower than once a step: no plan "
                    f"within {format_bytes(self.memory_limit)} has room for each replica's own "
                    "sums. Raise memory_limit, or use more devices.",
                    strict=self.strict,
                )
            return plan
        is_better = other and (plain or other.predicted.seconds < plan.predicted.seconds)
        return other if other and is_better else plan

    def _setting(self, limit: int) -> Setting:
        mesh = self.abstract_mesh
        return Setting(mesh, self._order, self._slices, self.hardware, limit, self.time_limit)

    def _agreed(self, solve: Callable[[], Any]) -> Any:
        is_shared = spans_processes(self.abstract_mesh)
        return meetings.from_first("a plan", solve) if is_shared else solve()

    def _is_anothers(self, info: VariableInfo, model: keras.Model) -> bool:
        """Whether another model that shares this variable trains under a plan for it."""
        planned = info.record.planned
        trainer = planned.trainer() if planned and planned.policy is self else None
        return trainer is not None and trainer is not model

    def _is_pinned(self, info: VariableInfo) -> bool:
        reason = info.decision.reason if info.decision else REPLICATED
        if info.record.policy not in (None, self) or info.record.role == "state":
            return True
        if reason in (_PLANNED, _UNPLANNED, REPLICATED):
            return False
        return info.weight is None or reason != "as its weight" or self._is_pinned(info.weight)

    def _variable(self, info: VariableInfo, model: keras.Model) -> Variable:
        is_fixed = self._is_pinned(info) or self._is_anothers(info, model)
        pinned = info.decision.spec if info.decision and is_fixed else None
        weight = info.weight.key if info.weight else None
        size = item_bytes(info.variable)
        return Variable(info.key, info.shape, size, pinned, weight, info.variable)

    def _as_rules(self, plan: Plan, infos: list[VariableInfo]) -> LayoutMap:
        """Returns the plan as a `LayoutMap`. A slot gets a rule only if its weight's differs."""
        specs = dict(plan.outputs)
        for info in infos:
            spec, link = plan.variables[info.key], info.record.link
            if link is not None:
                weight = info.weight or info_of(link.weight)
                if spec != follow(plan.variables.get(weight.key, replicated(8)), link.dims):
                    specs[info.key] = spec
            elif info.record.role == "weight" and info.shape and not _is_seed(info):
                specs[info.key] = spec
        names = [name for info in infos for name in (info.key, *info.aliases)]
        layout_map = LayoutMap(self.device_mesh)
        layout_map.update({re.escape(key): to_public(spec) for key, spec in specs.items()})
        for pattern, spec in self.rules.items():
            if pattern not in specs and not rules.matching([pattern], *names):
                layout_map[pattern] = to_public(spec)
        return layout_map

    def plan_transform(
        self, model: keras.Model, kind: StepKind, inner: Transform
    ) -> Transform | None:
        plan = self.plan_for(model)
        if plan is None or not kind == plan.kind == "train":
            return None
        if model.run_eagerly or backend().tracer.runs_op_by_op(model):
            return None

        def constraints_for(outline: object, batch: Nested) -> Mapping[Site, Constraints]:
            if outline == plan.outline:
                return plan.constraints
            return self._plan_other_trace(model, batch, outline, plan.memory_limit, inner)

        return lambda step: backend().tracer.apply_plan(step, self.abstract_mesh, constraints_for)

    def _plan_other_trace(
        self, model: keras.Model, batch: Nested, outline: Any, limit: int, transform: Transform
    ) -> Nested:
        """Plans constraints for a batch that traces to other ops. Variables keep their layouts."""
        infos = inventory(model)
        placing.decide(infos, self)
        variables = [
            self._variable(s, model)._replace(pinned=s.decision.spec if s.decision else None)
            for s in infos
        ]
        tracer = backend().tracer
        with tracing(marks_outputs=True):
            graph, again = tracer.read_step(model, "train", batch, variables, self.roles, transform)
        cause = "its ops change from one trace to the next. Keep Python state out of its layers."
        if again == outline:
            try:
                return make_plan(graph, self._setting(limit), "train", self._agreed).constraints
            except NoRoomError as error:
                cause = str(error)
        shapes = [tuple(x.shape) for x in keras.tree.flatten(batch) if hasattr(x, "shape")]
        report(
            f"For a batch of shapes {shapes}, the step of {model.name!r} is not the planned one. "
            "Only its variables and its layers' outputs follow the plan, and the predicted time "
            f"and memory do not hold: {cause}",
            strict=self.strict,
        )
        return {}

    def compiler_memory_limit(self) -> int | None:
        return self.memory_limit if self._has_own_limit else None


def _is_seed(info: VariableInfo) -> bool:
    """Whether it is a seed. Seeds get no rule: they are replicated, and their names vary."""
    return info.variable.name == "seed_generator_state"
