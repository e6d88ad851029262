import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.schema.histogram import Histogram


def histogram_of(values):
    histogram = Histogram()
    for value in values:
        histogram.observe(value)
    return histogram


@given(st.lists(st.floats(1e-6, 1e4), min_size=1, max_size=200))
def test_percentiles_are_within_two_percent(values):
    summary, ranked = histogram_of(values).summary(), sorted(values)
    for percent in (50, 90, 95, 99):
        true = ranked[math.ceil(len(values) * percent / 100) - 1]
        assert getattr(summary, f"p{percent}") == pytest.approx(true, rel=0.02)


def test_a_value_on_a_bound_belongs_below_it():
    histogram = histogram_of([0.5, 1.0, 1.0001, 2.0])
    assert [histogram.count_up_to(power) for power in (-2, -1, 0, 1)] == [0, 1, 2, 4]


def test_nothing_is_unknown_and_zero_is_zero():
    assert Histogram().summary() is None
    assert histogram_of([0.0]).summary().p99 == 0
