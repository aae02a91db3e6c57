import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.graph import Graph, Op, Value, Variable, add_variables
from keras_dist.core.hardware import Hardware
from keras_dist.core.mesh import Mesh
from keras_dist.core.op_rules import Rule, reshape_rule
from keras_dist.planner import solver
from keras_dist.planner.memory import Buffer, Memory
from keras_dist.planner.planning import Setting, problem_of
from keras_dist.planner.relaxation import Link, Relaxation
from keras_dist.planner.strategies import Enumerator

sizes = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 12])
meshes = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(
    lambda shape: Mesh(tuple(shape), tuple("abc"[: len(shape)]), tuple(range(math.prod(shape))))
)


@st.composite
def reshapes(draw):
    primes = draw(st.lists(st.sampled_from([1, 2, 2, 3, 5]), min_size=1, max_size=6))

    def grouped():
        order = draw(st.permutations(primes))
        cuts = sorted(draw(st.lists(st.integers(0, len(order)), max_size=3)))
        return tuple(math.prod(order[a:b]) for a, b in itertools.pairwise([0, *cuts, len(order)]))

    return grouped(), grouped()


@given(meshes, reshapes())
def test_every_surviving_reshape_is_a_view_of_each_shard(mesh, shapes):
    enumerator, numbers = Enumerator(mesh.sizes), np.arange(math.prod(shapes[0]))
    values = [Value(shape, 4) for shape in shapes]
    strategies = enumerator.of(Op("reshape", "view", reshape_rule(*shapes), values[:1], values[1:]))
    for layouts, device in itertools.product(zip(*strategies.layouts, strict=True), mesh.devices):
        specs = [enumerator.decode(x, len(shape)) for x, shape in zip(layouts, shapes, strict=True)]
        assert specs == [mesh.fit(*pair) for pair in zip(shapes, specs, strict=True)]
        before, after = (
            numbers.reshape(shape)[mesh.box(device, shape, spec)].ravel().tolist()
            for shape, spec in zip(shapes, specs, strict=True)
        )
        assert before == after


@given(meshes, sizes, sizes, sizes)
def test_every_input_and_output_is_even(mesh, rows, first, second):
    """The op has two outputs, whose last dimensions share a factor but differ in size."""
    shapes = [(rows, 24), (rows, first), (rows, second)]
    values, enumerator = [Value(shape, 4) for shape in shapes], Enumerator(mesh.sizes)
    strategies = enumerator.of(
        Op("op", "fused", Rule(((0, 1),), ((0, 1),) * 2), values[:1], values[1:])
    )
    found = {enumerator.decode(layout, 2) for layout in strategies.layouts[0]}
    every = itertools.product([-1, 0, 1], repeat=len(enumerator.axes))
    specs = {enumerator.decode(layout, 2) for layout in every}
    assert found == {spec for spec in specs if all(mesh.fit(s, spec) == spec for s in shapes)}


def assert_optimal(costs, share):
    options = list(itertools.product(*(range(len(own)) for own in costs.own)))
    peaks = [costs.memory.peak(choices)[0] for choices in options]
    limit = int(min(peaks) + share * (max(peaks) - min(peaks)))
    found = solver.solve(costs, max(limit, 1), [list(options[0])], 60)
    fitting = [choices for choices, peak in zip(options, peaks, strict=True) if peak <= limit]
    assert found.fits == bool(fitting)
    if fitting:
        assert costs.seconds(found.choices) == pytest.approx(min(map(costs.seconds, fitting)))
        assert tuple(found.choices) in fitting
    else:
        assert costs.memory.peak(found.choices)[0] == min(peaks)


def random_costs(seed, count=5, most=4):
    rng = np.random.default_rng(seed)
    own = [rng.random(size) for size in rng.integers(1, most + 1, count)]
    pairs = [pair for pair in itertools.combinations(range(count), 2) if rng.random() < 3 / count]
    links = [Link(a, b, rng.random((len(own[a]), len(own[b])))) for a, b in pairs]
    buffers = [
        Buffer(
            *sorted(rng.integers(0, 4, 2)), index, rng.integers(10, 100, len(costs)).astype(float)
        )
        for index, costs in enumerate(own)
    ]
    return solver.Costs(own, links, Memory(buffers))


@given(st.integers(0, 10**6), st.floats(-0.2, 1))
def test_optimum_equals_brute_force(seed, share):
    costs = random_costs(seed)
    assert_optimal(costs, share)
    options = itertools.product(*(range(len(own)) for own in costs.own))
    bound = Relaxation(list(map(len, costs.own)), costs.links).estimate(costs.own).bound
    assert bound <= min(map(costs.seconds, options)) + 1e-9


@given(sizes, sizes, sizes, st.floats(0, 1))
def test_optimum_of_two_products_equals_brute_force(rows, inner, columns, share):
    graph, mesh = Graph(), Mesh((2,), ("a",), (0, 1))
    shapes = {"first": (8, 4 * inner), "second": (4 * inner, columns)}
    weights = add_variables(graph, [Variable(key, shape, 4, None) for key, shape in shapes.items()])
    x = graph.add_batch(Value((rows, 8), 4), mesh.fit((rows, 8), (("a",), ())))
    for weight in weights.values():
        result, rule = (
            Value((rows, weight.shape[1]), 4),
            Rule((("i", "k"), ("k", "j")), (("i", "j"),), True),
        )
        (x,) = graph.add(
            Op("dot", "product", rule, [x, weight], [result], rows * weight.nbytes / 2)
        )
    setting = Setting(mesh, ("a",), {"a": 1}, Hardware(2**30, 1e7, 1e6, 1e6), 2**30, 60)
    assert_optimal(problem_of(graph, setting).costs, share)


def test_shortlists_keep_the_limit_and_state_a_true_gap(monkeypatch):
    costs = random_costs(1, count=12, most=12)
    start = [0] * 12
    limit = int(0.8 * costs.memory.peak(start)[0])
    exact = costs.seconds(solver.solve(costs, limit, [start], 60).choices)
    monkeypatch.setattr(solver, "_FEW_PAIRS", 0)
    for seconds in (60, 1e-9):
        found = solver.solve(costs, limit, [start], seconds)
        assert costs.memory.peak(found.choices)[0] <= limit
        assert (1 - found.gap) * costs.seconds(found.choices) <= exact + 1e-9
        assert (found.gap < 0.2) == (seconds == 60)
