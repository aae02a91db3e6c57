from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.mesh import Mesh
from keras_dist.core.resharding import PARTIAL, STEPS, Reshard, gathered_dims, share_received

MESH = Mesh((2, 3), ("a", "b"), tuple(range(6)))
SPECS = [((), ()), (("a",), ()), (("a", "b"), ()), (("a",), ("b",)), ((), ("b",))]


def test_each_change_of_an_axis_has_its_step():
    have, want = [0, -1, 0, 0, PARTIAL, PARTIAL], [0, 1, -1, 1, 0, -1]
    assert STEPS[have, want].tolist() == list(Reshard)
    assert gathered_dims((("a",), ("b",)), ((), ("a",))) == [1]


@given(st.sampled_from(SPECS), st.sampled_from(SPECS))
def test_share_received_is_what_the_first_device_lacks(have, want):
    old, new = (MESH.box(0, (6, 6), spec) for spec in (have, want))
    held = [min(a.stop, b.stop) / b.stop for a, b in zip(old, new, strict=True)]
    is_reordered = (have, want) in [(SPECS[2], SPECS[3]), (SPECS[3], SPECS[2])]
    assert is_reordered or abs(share_received(MESH, have, want) - (1 - held[0] * held[1])) < 1e-9
