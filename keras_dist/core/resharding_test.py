import hypothesis
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.mesh import Mesh
from keras_dist.core.resharding import (
    PARTIAL,
    STEPS,
    Reshard,
    gathered_dims,
    permutation,
    route,
    share_received,
)

PLANE = Mesh((2, 3), ("a", "b"), tuple(range(6)))
SPECS = [((), ()), (("a",), ()), (("a", "b"), ()), (("a",), ("b",)), ((), ("b",))]


def test_each_change_of_an_axis_has_its_step():
    have, want = [0, -1, 0, 0, PARTIAL, PARTIAL], [0, 1, -1, 1, 0, -1]
    assert STEPS[have, want].tolist() == list(Reshard)
    assert gathered_dims((("a",), ("b",)), ((), ("a",))) == [1]


@given(st.sampled_from(SPECS), st.sampled_from(SPECS))
def test_share_received_is_what_the_first_device_lacks(have, want):
    old, new = (PLANE.box(0, (6, 6), spec) for spec in (have, want))
    held = [min(a.stop, b.stop) / b.stop for a, b in zip(old, new, strict=True)]
    is_reordered = (have, want) in [(SPECS[2], SPECS[3]), (SPECS[3], SPECS[2])]
    assert is_reordered or abs(share_received(PLANE, have, want) - (1 - held[0] * held[1])) < 1e-9


MESH = Mesh((2, 3, 2), ("a", "b", "c"), tuple(range(12)))


def layouts(places):
    """Each axis goes on one of three dimensions, or to a further place, in any order."""
    drawn = st.tuples(
        st.permutations("abc"), st.lists(st.integers(0, places), min_size=3, max_size=3)
    )
    return drawn.map(
        lambda pair: tuple(
            tuple(name for name, own in zip(*pair, strict=True) if own == dim) for dim in range(4)
        )
    )


def moved(shards, move, before):
    """By the definition of each collective."""
    count = MESH.count(move.axes)
    for device in MESH.devices:
        group = [shards[MESH.holder(device, move.axes, index)] for index in range(count)]
        index = MESH.shard_index(device, move.axes)
        if move.kind == "permute":
            pairs = permutation(MESH, move.axes, move.spec[before.index(move.axes)])
            group = [group[source] for source, to in pairs if to == index]
        elif move.kind == "slice":
            group = [shards[device]]
        if move.split_dim is not None:
            group = [np.split(x, count, move.split_dim)[index] for x in group]
        yield sum(group) if move.concat_dim is None else np.concatenate(group, move.concat_dim)


@hypothesis.settings(max_examples=400)
@hypothesis.given(layouts(4), layouts(3))
def test_route_gives_every_device_its_shard(have, want):
    *have, partial = have
    have, want = tuple(have), want[:3]
    shape = [int(np.lcm(MESH.count(a), MESH.count(b))) for a, b in zip(have, want, strict=True)]
    terms = np.random.default_rng(0).integers(99, size=(MESH.count(partial), *shape))
    shards = [terms[MESH.shard_index(d, partial)][MESH.box(d, shape, have)] for d in MESH.devices]
    for move in route(MESH, shape, have, want, partial):
        shards, have = list(moved(shards, move, have)), move.spec
    for device, shard in enumerate(shards):
        np.testing.assert_array_equal(shard, terms.sum(0)[MESH.box(device, shape, want)])


def test_common_changes_take_one_collective():
    def kinds(*layouts):
        return [move.kind for move in route(MESH, (12, 12), *layouts)]

    rows, columns, whole = (("a", "b"), ()), ((), ("a", "b")), ((), ())
    assert kinds(rows, whole) == ["all_gather"]
    assert kinds(rows, columns) == ["all_to_all"]
    assert kinds(rows, (("b", "a"), ())) == ["permute"]
    assert kinds(whole, rows, ("b", "a")) == ["reduce_scatter"]
    assert kinds(whole, whole, ("a", "b")) == ["all_reduce"]
