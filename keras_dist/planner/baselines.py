"""Data parallelism and FSDP, expressed as planner choices to compare with and to start from."""

from collections import defaultdict

import numpy as np

from keras_dist.core.graph import Op
from keras_dist.core.mesh import Mesh
from keras_dist.core.padding import spread_padded
from keras_dist.core.spec import Spec, pad, replicated, used_axes
from keras_dist.planner.memory import LOOKUPS
from keras_dist.planner.problem import Problem


def by_batch(problem: Problem, mesh: Mesh, shards_variables: bool) -> list[int]:
    """Returns the choices that shard the batch over all axes, and the variables too if asked."""
    axes, graph, targets = problem.enumerator.axes, problem.graph, {}
    arrivals = {op.outputs[0]: op.fixed[0] for op in graph.ops if op.name == "batch" and op.fixed}
    for op in graph.batch:
        shape = op.outputs[0].shape
        sequence = arrivals[op.inputs[0]][1:2]
        for_rows = tuple(name for name in axes if name not in used_axes(sequence))
        targets[op] = mesh.fit(shape, pad((for_rows, *sequence), len(shape) + 1)[: len(shape)])
    for state in graph.states:
        shape = state.op.outputs[0].shape
        is_sharded = shards_variables and len(shape) > 1
        targets[state.op] = spread_padded(mesh, shape, replicated(len(shape)), axes * is_sharded)
    tables = {state.op.outputs[0].shape: targets[state.op] for state in graph.states}
    guides, choices = _guides(problem), list[int]()
    for decision, group in enumerate(problem.grouping.decisions):
        arriving = np.zeros(group.size)
        if group.leader in targets:
            layouts = problem.grouping.placed[group.leader][1].layouts[-1]
            arriving += (layouts != problem.enumerator.encode(targets[group.leader])).sum(-1)
        else:
            for source, table in guides[decision]:
                arriving += table[choices[source]] if source < decision else 0
            arriving += _seconds_to_table(problem, group.leader, tables)
        best = np.flatnonzero(arriving <= arriving.min())
        choices.append(int(best[problem.costs.own[decision][best].argmin()]))
    return choices


def _guides(problem: Problem) -> dict[int, list[tuple[int, np.ndarray]]]:
    """Returns the decisions that each decision follows, with their resharding costs.

    An op follows its activations, a lookup its table too, and a gradient its variable.
    """
    leaders = [group.leader for group in problem.grouping.decisions]
    guides = defaultdict(list)
    for edge, table in problem.transfers:
        source, target = leaders[edge.source], leaders[edge.target]
        if not edge.from_variables or target.name in LOOKUPS:
            guides[edge.target].append((edge.source, table))
            if target.name == "variable" and source.kind != "product":
                guides[edge.source].append((edge.target, table.T))
    return guides


def _seconds_to_table(
    problem: Problem, op: Op, tables: dict[tuple[int, ...], Spec]
) -> np.ndarray | int:
    """Returns the time to reshard a lookup's table-sized gradient to its table's layout."""
    if op.kind != "product" or op.flops or op.outputs[0].shape not in tables:
        return 0
    have, result = problem.grouping.placed[op][1].layouts[-1], op.outputs[0]
    want = problem.enumerator.encode(tables[result.shape])
    return problem.network.seconds(result.nbytes, have, want[None])[:, 0]
