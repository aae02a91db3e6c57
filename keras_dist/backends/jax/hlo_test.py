import pytest

from keras_dist.backends.jax.hlo import Program
from keras_dist.core.collectives import CollectiveUse
from keras_dist.core.mesh import Mesh

MESH = Mesh((2, 2), ("a", "b"), (0, 1, 2, 3))
TEXT = """
%carry (p: f32[2]) -> f32[4] {
  ROOT %g = f32[4]{0} all-gather(%p), replica_groups=GROUPS, frontend_attributes={chain_id="1"}
}
%body (p: f32[2]) -> f32[2] {
  %start = f32[4]{0} fusion(%p), calls=%carry, backend_config={"estimated_cycles":"7"}
  %done = f32[4]{0} fusion(%start), calls=%carry
}
%test (p: f32[2]) -> pred[] {
  %n = s32[]{:T(128)} constant(5)
  ROOT %lt = pred[] compare(%i, %n), direction=LT
}
ENTRY %main (p: f32[2]) -> f32[2] {
  %r = (bf16[3,2]{1,0}, f32[]) all-reduce(%p, %q), replica_groups={{0,1},{2,3}}, to_apply=%add
  ROOT %w = f32[2]{0} while(%p), condition=%test, body=%body
}
"""


@pytest.mark.parametrize(
    "groups",
    ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['x'=2,'y'=2] {'x'}", "mesh['x'=4] {'x':(1)2}"],
)
def test_loops_multiply_and_repeats_in_fusions_do_not(groups):
    program = Program(TEXT.replace("GROUPS", groups))
    assert program.cycles() == 35
    assert program.collectives(MESH, [0, 0, 1, 1]) == [
        CollectiveUse("all-gather", ("a",), True, 5, 80),
        CollectiveUse("all-reduce", ("b",), False, 1, 16),
    ]


@pytest.mark.parametrize(
    ("line", "nbytes"),
    [
        ("((f32[2]{0}, f32[3]{0}), (f32[4]{0}, f32[6]{0})) all-gather-start", 40),
        ("((f32[4]{0}, f32[6]{0}), (f32[2]{0}, f32[3]{0})) reduce-scatter-start", 40),
        ("((f32[4]{0}), f32[2]{0}) reduce-scatter-start", 16),
        ("(f32[2]{0}, f32[3]{0}) reduce-scatter", 40),
        ("(f32[4]{0}, f32[6]{0}) all-reduce-start", 40),
        ("((f32[4]{0}, f32[4]{0}), (f32[4]{0}, f32[4]{0})) all-to-all-start", 32),
        ("(f32[4]{0:T(128)}, f32[4]{0:T(128)}, u32[], u32[]) collective-permute-start", 16),
    ],
)
def test_asynchronous_collective_counts_its_larger_end_once(line, nbytes):
    text = (
        f"ENTRY %main (p: f32[2]) -> f32[2] {{\n  %c = {line}(%p), replica_groups={{{{0,1}}}}\n}}"
    )
    assert [each.bytes for each in Program(text).collectives(MESH, [0] * 4)] == [nbytes]
