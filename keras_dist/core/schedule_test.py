import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.hardware import parse_bandwidth
from keras_dist.core.schedule import schedule_for


@given(st.integers(2, 9), st.integers(1, 20), st.integers(2, 60), st.integers(1, 4))
def test_every_microbatch_meets_every_unit_in_order(stages, microbatches, blocks, period):
    schedule, busy = schedule_for(stages, microbatches, blocks, period), set()
    places = list(map(schedule.place_of, range(schedule.units)))
    assert list(map(schedule.unit_at, places)) == list(range(schedule.units))
    for microbatch in range(microbatches):
        times = [(x.round * microbatches + microbatch + x.stage, x.turn) for x in places]
        assert times == sorted(set(times)) and times[-1][0] < schedule.ticks
        busy.update((*time, x.stage) for time, x in zip(times, places, strict=True))
    assert len(busy) == microbatches * schedule.units
    assert schedule.slowdown >= 1 / (1 - schedule.bubble) - 1e-9


def test_rounds_are_only_as_many_as_pay():
    assert [schedule_for(4, count, 32).rounds for count in (2, 4, 16, 64)] == [1, 4, 2, 1]
    assert schedule_for(4, 16, 32).bubble == 3 / 35


@pytest.mark.parametrize(
    "text", ["100Gbps", "100 gbit/s", "100Gb/s", "12.5GB/s", "12.5 GB", "12.5e9", 12.5e9]
)
def test_bandwidth_in_bits_or_bytes(text):
    assert parse_bandwidth(text, "it") == 12.5e9


@pytest.mark.parametrize("text", ["100", 100, "fast", "-1GB", "100G", True, float("nan"), "1e999"])
def test_bandwidth_without_a_unit_or_a_number_is_refused(text):
    with pytest.raises((ValueError, TypeError), match="node_bandwidth must be"):
        parse_bandwidth(text, "node_bandwidth")
