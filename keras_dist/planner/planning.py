"""From a graph to a plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras_dist.planner.costs import Network
from keras_dist.planner.graph import Graph, Value
from keras_dist.planner.groups import Group
from keras_dist.planner.plan import Constraints, Plan, Prediction
from keras_dist.planner.problem import Problem
from keras_dist.planner.solver import Solution, solve
from keras_dist.planner.strategies import PARTIAL, Enumerator
from keras_dist.specs.hardware import Hardware
from keras_dist.specs.mesh import Mesh
from keras_dist.specs.problems import NoRoomError, format_bytes
from keras_dist.specs.spec import Axes, Spec

_WORTH_LEAVING_DATA_PARALLEL = 0.02


@dataclass(frozen=True)
class Setting:
    mesh: Mesh
    order: Axes
    """The mesh's axes, in the order in which they share a dimension."""
    slices: dict[str, int]
    """How many slices each axis joins."""
    hardware: Hardware
    memory_limit: int
    time_limit: float


def problem_of(graph: Graph, setting: Setting) -> Problem:
    enumerator = Enumerator({name: setting.mesh.sizes[name] for name in setting.order})
    across = [setting.slices[name] for name in enumerator.axes]
    return Problem(graph, enumerator, Network(setting.hardware, list(enumerator.sizes), across))


def make_plan(
    graph: Graph,
    setting: Setting,
    kind: str = "train",
    agree: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
) -> Plan:
    """`agree` computes a value in one process, and gives it to all."""
    problem, limit = problem_of(graph, setting), setting.memory_limit
    costs = problem.costs
    simple = {"Data parallel": False, "FSDP": True}
    starts = {name: problem.by_batch(setting.mesh, shards) for name, shards in simple.items()}

    def predict(choices: Sequence[int]) -> Prediction:
        peak = costs.memory.peak(choices)[0]
        return Prediction(costs.seconds(choices), peak, problem.collective_bytes(choices))

    baselines = {name: predict(choices) for name, choices in starts.items()}

    def choose() -> Solution:
        best = solve(costs, limit, list(starts.values()), setting.time_limit)
        plain = baselines["Data parallel"]
        gain = 1 - costs.seconds(best.choices) / plain.seconds if plain.seconds else 0
        if best.fits and plain.peak_bytes <= limit and gain < _WORTH_LEAVING_DATA_PARALLEL:
            return Solution(starts["Data parallel"], best.gap + max(gain, 0))
        return best

    choices, gap, fits = agree(choose)
    predicted = predict(choices)
    if not fits:
        raise NoRoomError(
            f"No plan fits the memory limit of {format_bytes(limit)} per device on the mesh "
            f"{setting.mesh}. The least that would do is {predicted.peak_bytes} bytes "
            f"({format_bytes(predicted.peak_bytes)}). Raise memory_limit, or use a smaller batch, "
            "keras.RematScope or more devices.",
            predicted.peak_bytes,
            limit,
        )
    variables = {
        key: state.op.fixed[0] if state.op.fixed else problem.spec_of(state.op.outputs[0], choices)
        for state in graph.states
        for key in state.keys
    }
    return Plan(
        setting.mesh,
        setting.hardware,
        limit,
        kind,
        variables,
        _output_specs(problem, choices),
        predicted,
        baselines,
        gap,
        problem.grouping.considered,
        dict(problem.grouping.pruned),
        graph.without_rule,
        len(choices),
        _constraints(problem, choices),
    )


def _output_specs(problem: Problem, choices: Sequence[int]) -> dict[str, Spec]:
    """A layer that is called several times keeps a rule only if the calls agree."""
    found: dict[str, set[Spec]] = {}
    for key, value in problem.graph.outputs:
        if value in problem.grouping.flows:
            found.setdefault(key, set()).add(problem.spec_of(value, choices))
    return {key: specs.pop() for key, specs in found.items() if len(specs) == 1}


def _constraints(problem: Problem, choices: Sequence[int]) -> dict[Any, Constraints]:
    """Around each op that decides, and wherever a layout changes. The compiler does the rest."""
    flows, decode = problem.grouping.flows, problem.enumerator.decode
    held: set[Value] = set()
    gathered_later: set[Group] = set()
    constraints: dict[Any, Constraints] = {}

    def is_real(value: Value, layout: Any) -> bool:
        return flows[value].elements == math.prod(value.shape) and PARTIAL not in layout

    def layout_of(value: Value) -> list[int]:
        return flows[value].layouts[choices[flows[value].group.decision]].tolist()

    for op, (group, options) in reversed(problem.grouping.placed.items()):
        own = Constraints({}, {}, {})
        for index, value in enumerate(op.inputs):
            wanted = options.layouts[index][choices[group.decision]].tolist()
            if value in flows and (group.leader is op or wanted != layout_of(value)):
                held.add(value)
                if is_real(value, wanted) or (op.kind == "product" and PARTIAL not in wanted):
                    own.inputs[index] = decode(wanted, len(value.shape))
                    if flows[value].from_variables and op.flops and wanted != layout_of(value):
                        if flows[value].group in gathered_later:
                            own.sources[index] = problem.spec_of(value, choices)
                        gathered_later.add(flows[value].group)
        for index, value in enumerate(op.outputs):
            is_held = value in flows and (group.leader is op or value in held)
            # Partial sums are held whole. Left open, the compiler would split the product anew.
            if is_held and flows[value].elements == math.prod(value.shape):
                own.outputs[index] = problem.spec_of(value, choices)
        if op.result_site is not None:
            constraints[op.result_site] = Constraints({}, own.outputs, {})
            own = own._replace(outputs={})
        if op.site is not None and (own.inputs or own.outputs):
            constraints[op.site] = own
    return constraints
