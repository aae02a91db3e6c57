"""The sharding constraints that make a compiler follow a plan."""

import math
from collections import defaultdict
from collections.abc import Sequence

from keras_dist.core.graph import Constraints, Site, Value
from keras_dist.core.resharding import PARTIAL
from keras_dist.planner.groups import Group
from keras_dist.planner.problem import Problem


def constraints_of(problem: Problem, choices: Sequence[int]) -> dict[Site, Constraints]:
    """Returns constraints around each group's leader, and wherever a layout changes."""
    flows, decode = problem.grouping.flows, problem.enumerator.decode
    held: set[Value] = set()
    gathered_later: set[Group] = set()
    by_site: defaultdict[Site | None, Constraints] = defaultdict(lambda: Constraints([], []))

    def is_real(value: Value) -> bool:
        return flows[value].elements == math.prod(value.shape)

    for op, (group, options) in reversed(problem.grouping.placed.items()):
        for index, value in enumerate(op.inputs):
            if (flow := flows.get(value)) is None:
                continue
            wanted = options.layouts[index][choices[group.decision]].tolist()
            moves = wanted != flow.layouts[choices[flow.group.decision]].tolist()
            if group.leader is not op and not moves:
                continue
            held.add(value)
            if PARTIAL in wanted or not (is_real(value) or op.kind == "product"):
                continue
            if moves and flow.from_variables and op.flops:
                # A compiler would merge two identical all-gathers, and keep the whole weight
                # from the forward pass to the backward one.
                if flow.group in gathered_later:
                    by_site[op.site].inputs.append((index, problem.spec_of(value, choices)))
                gathered_later.add(flow.group)
            by_site[op.site].inputs.append((index, decode(wanted, len(value.shape))))
        for index, value in enumerate(op.outputs):
            # Partial sums are constrained to be replicated, or the compiler reshards the matmul.
            if value in flows and (group.leader is op or value in held) and is_real(value):
                spec = problem.spec_of(value, choices)
                by_site[op.result_site or op.site].outputs.insert(0, (index, spec))
    return {site: own for site, own in by_site.items() if site is not None}
