import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.spec import close, parse_spec, to_public


@given(
    st.lists(st.text(min_size=1), unique=True, max_size=5), st.lists(st.integers(0, 5), max_size=4)
)
def test_public_form_reads_back(names, cuts):
    bounds = [0, *sorted(cuts)]
    spec = tuple(tuple(names[a:b]) for a, b in itertools.pairwise(bounds))
    assert parse_spec(to_public(spec)) == spec


def test_spellings():
    assert parse_spec([None, "a", ["b", "c"], (), ("d",)]) == ((), ("a",), ("b", "c"), (), ("d",))


@pytest.mark.parametrize("entries", ["model", None, 3, {"a"}, {"a": 1}, (1,), (("a", None),)])
def test_wrong_types(entries):
    with pytest.raises(TypeError):
        parse_spec(entries)


@pytest.mark.parametrize("entries", [("a", "a"), (("a", "b"), "b"), (("a", "a"),)])
def test_axis_used_twice(entries):
    with pytest.raises(ValueError, match="twice"):
        parse_spec(entries)


def test_open_dimensions_keep_only_axes_that_are_free():
    assert close((("a",), None, None), ((), ("a", "b"), ("c",))) == (("a",), ("b",), ("c",))
