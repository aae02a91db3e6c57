from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.expert_sizes import cheapest_axes, tile_rows
from keras_dist.core.mesh import Mesh


@given(st.integers(1, 2**17), st.integers(1, 8), st.integers(8, 256))
def test_tile_holds_the_mean_load_and_little_more(tokens, top_k, experts):
    mean = tokens * top_k / experts
    assert mean <= tile_rows(tokens, top_k, experts) <= min(tokens, 9 * mean / 8 + 1)


def test_whichever_is_smaller_travels():
    roles = AxisRoles(Mesh((4,), ("batch",), (0, 1, 2, 3)), ("batch",))
    assert cheapest_axes(roles, 8, activations=10, weights=10**6) == ("batch",)
    assert cheapest_axes(roles, 8, activations=10**6, weights=10) == ()
    assert cheapest_axes(roles, 7, activations=10, weights=10**6) == ()
