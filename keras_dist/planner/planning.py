"""The planner's entry point, which turns a step's graph into a `Plan`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras_dist.core.chips import is_cpu
from keras_dist.core.errors import NoRoomError
from keras_dist.core.formatting import format_bytes
from keras_dist.core.graph import Graph
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Axes, Spec
from keras_dist.planner.baselines import by_batch
from keras_dist.planner.constraints import constraints_of
from keras_dist.planner.costs import Network
from keras_dist.planner.plan import Plan, Prediction
from keras_dist.planner.problem import Problem
from keras_dist.planner.solver import Solution, solve
from keras_dist.planner.strategies import Enumerator

_LEAST_GAIN, _LEAST_GAIN_BY_ROUGH_FIGURES = 0.02, 0.1
_DISPATCH_SECONDS = 1e-4
_MANY_ROWS = 16


@dataclass(frozen=True)
class Setting:
    mesh: Mesh
    order: Axes
    """The mesh's axes, in the order in which they share a dimension."""
    slices: dict[str, int]
    """How many slices each axis spans."""
    hardware: Hardware
    memory_limit: int
    time_limit: float


def problem_of(graph: Graph, setting: Setting) -> Problem:
    sizes = {name: setting.mesh.sizes[name] for name in setting.order}
    enumerator = Enumerator(sizes, graph.paddable)
    across = [setting.slices[name] for name in enumerator.axes]
    return Problem(graph, enumerator, Network(setting.hardware, list(enumerator.sizes), across))


def make_plan(
    graph: Graph,
    setting: Setting,
    kind: str = "train",
    agree: Callable[[Callable[[], Any]], Any] = lambda compute: compute(),
) -> Plan:
    """Returns the best plan found that fits. `agree` runs a function in one process for all."""
    graph.sum_shared_products_once()
    problem, limit = problem_of(graph, setting), setting.memory_limit
    costs = problem.costs
    simple = {"Data parallel": False, "FSDP": True}
    starts = {name: by_batch(problem, setting.mesh, shards) for name, shards in simple.items()}

    def predict(choices: Sequence[int]) -> Prediction:
        peak = costs.memory.peak(choices)[0]
        return Prediction(costs.seconds(choices), peak, problem.collective_bytes(choices))

    baselines = {name: predict(choices) for name, choices in starts.items()}

    def choose() -> Solution:
        best = solve(costs, limit, list(starts.values()), setting.time_limit)
        plain = baselines["Data parallel"]
        gain = 1 - costs.seconds(best.choices) / plain.seconds if plain.seconds else 0
        is_slight = _is_slight(gain, plain.seconds, graph, setting)
        if best.fits and plain.peak_bytes <= limit and is_slight:
            return Solution(starts["Data parallel"], best.gap + max(gain, 0))
        return best

    choices, gap, fits = agree(choose)
    predicted = predict(choices)
    if not fits:
        raise NoRoomError(
            f"No plan fits the memory limit of {format_bytes(limit)} per device on the mesh "
            f"{setting.mesh}. The least that would do is {predicted.peak_bytes} bytes "
            f"({format_bytes(predicted.peak_bytes)}). Raise memory_limit, or use a smaller batch, "
            "remat='auto' or more devices.",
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
        constraints_of(problem, choices),
    )


def _is_slight(gain: float, seconds: float, graph: Graph, setting: Setting) -> bool:
    """Whether `gain`, a share of data parallelism's `seconds`, is too small to switch for."""
    rows = max((op.outputs[0].shape[0] for op in graph.batch if op.outputs[0].shape), default=0)
    # Such a gain is the latency of small all-reduces, which a compiler combines anyway.
    if rows >= _MANY_ROWS * len(setting.mesh.devices) and gain * seconds < _DISPATCH_SECONDS:
        return True
    return gain < (_LEAST_GAIN_BY_ROUGH_FIGURES if is_cpu(setting.hardware) else _LEAST_GAIN)


def _output_specs(problem: Problem, choices: Sequence[int]) -> dict[str, Spec]:
    """Returns the layouts of layers' outputs, except where a layer's calls disagree."""
    found: dict[str, set[Spec]] = {}
    for key, value in problem.graph.outputs:
        if value in problem.grouping.flows:
            found.setdefault(key, set()).add(problem.spec_of(value, choices))
    return {key: specs.pop() for key, specs in found.items() if len(specs) == 1}
