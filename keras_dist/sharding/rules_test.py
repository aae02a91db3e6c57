import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.sharding import rules


@given(st.text(min_size=1))
def test_escaped_key_matches_only_the_whole_key(key):
    assert rules.matching([re.escape(key)], key) == [re.escape(key)]
    assert rules.matching([re.escape(key)], f"outer/{key}/inner") == []


def test_rules_that_agree_may_overlap():
    specs = {"a.*": (("x",),), ".*b": (("x",), ()), "a.": ((), ("x",))}
    assert rules.choose(specs, ["a.*", ".*b"], "ab") == "a.*"
    with pytest.raises(ValueError, match=r"'\.\*b' gives \('x', None\) and 'a\.' gives"):
        rules.choose(specs, list(specs), "ab")


def test_the_key_itself_wins():
    assert rules.choose({".*": (("x",),), "ab": ((),)}, [".*", "ab"], "ab") == "ab"


@pytest.mark.parametrize("pattern", [".*d2/kernal", "d2/kernel", "^block/d2/kern$"])
def test_nearest_key(pattern):
    keys = [f"model/block/d{i}/{name}" for i in range(4) for name in ("bias", "kernel")]
    assert rules.nearest_keys(pattern, keys)[0] == "model/block/d2/kernel"


def test_bad_pattern():
    with pytest.raises(ValueError, match="not a regular expression"):
        rules.check_pattern("*kernel")


@pytest.mark.parametrize("pattern", [r"(\w+/?)+/bias", r"(\w|\w\w|/)+/bias", r"(.*.*)*(.)\2\2\2x"])
def test_rule_that_backtracks_is_answered_or_refused_by_name(pattern):
    key = "transformer_layer_10/self_attention/query_projection_0/kernel"
    try:
        assert rules.matching([pattern], key) == []
    except ValueError as error:
        assert repr(pattern) in str(error) and key in str(error)


def test_rule_with_huge_counts_is_refused():
    rules.check_pattern(r"layer_\d{1,3}/\w{6}")
    with pytest.raises(ValueError, match="counts in the rule"):
        rules.check_pattern("((a{1000}){1000}){1000}")
