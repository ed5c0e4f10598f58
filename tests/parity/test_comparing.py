"""The rule, on numbers small enough to work by hand."""

import numpy as np
import pytest

from twinrl.parity.comparing import compare, component_scales, error, weight_scales
from twinrl.parity.report import ParityReport

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("unit", [1e-20, 1e-7, 1, 1e7, 1e20])
def test_an_error_is_a_share_of_the_components_median_in_any_unit(unit):
    expected = np.array([[1.0, 1e9], [2.0, 1e9], [4.0, 1e9]]) * [unit, 1]
    assert error(expected, expected * [[1.5, 1], [1, 1], [1, 1]]) == pytest.approx(0.25)
    assert error(expected, expected * [[1, 1], [1, 1], [0.875, 1]]) == pytest.approx(0.125)


@pytest.mark.parametrize("fill", [1e4, 1e9])
def test_a_fill_in_most_rows_is_a_group_of_its_own(fill):
    sizes = np.array([fill, 1, fill, 3, fill, fill, 2, fill])[:, None]
    assert component_scales(sizes).ravel().tolist() == [fill, 2, fill, 2, fill, fill, 2, fill]


def test_a_kernels_inputs_and_outputs_each_have_their_own_scale():
    assert weight_scales(np.array([[1e6, 3e6], [1.0, 3.0]]))[1].tolist() == [2, 2]
    assert weight_scales(np.array([[1e6, 1.0], [3e6, 3.0]]))[:, 1].tolist() == [2, 2]


def test_masked_places_must_be_the_same_and_stay_out_of_the_scale():
    assert error(np.float32([4, LOWEST]), np.float32([3, -np.inf])) == 0.25
    assert error(np.float32([4, LOWEST]), np.float32([4, -1e30])) == np.inf


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_fails_even_on_both_sides_and_under_any_rounding(value):
    arrays = {"x": np.array([1.0, value])}
    assert compare(arrays, arrays, 1e-5, rounding=[{"x": np.inf}]).error == np.inf


def test_whole_numbers_must_be_equal():
    assert error(np.array([10**9]), np.array([10**9 + 1])) == 1


def test_rounding_widens_only_the_value_that_it_moves_and_is_drawn_only_as_needed():
    expected, found = {"x": np.array([1.0, 1.0])}, {"x": np.array([1.0, 1.001])}
    assert not compare(expected, found, 1e-5, [{"x": np.array([1.0, 0.0])}]).ok
    estimates = iter([{"x": np.array([0.0, 1e-4])}, {"x": np.array([0.0, 2e-3])}, "unused"])
    assert compare(expected, found, 1e-5, estimates).error == pytest.approx(0.5e-5)
    assert list(estimates) == ["unused"]


def test_a_missing_array_or_another_shape_fails():
    one = np.ones(2)
    assert compare({"a": one, "b": one}, {"a": one[:, None], "c": one}, 1e-5).wrong == ["a", "b", "c"]


def test_comparing_nothing_never_passes():
    assert not compare({}, {}, 1e-5).ok
    assert not compare({"x": np.zeros((3, 0))}, {"x": np.zeros((3, 0))}, 1e-5).ok
    assert not ParityReport(())
    assert "Parity FAILS" in str(ParityReport(()))
