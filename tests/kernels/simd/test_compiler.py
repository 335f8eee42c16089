"""Helpers are compiled once, as part of whatever calls them."""

import gc

import numba
import pytest

from llm_from_scratch.kernels.simd.language.compiler import helper


@helper
def square(x):
    return x * x


@helper
def sum_of_squares(count):
    total = i = 0
    while i < count:
        total += square(i)
        i += 1
    return total


def test_plain_numba_calls_helpers_and_a_counter_compiles_its_helper_once():
    assert numba.njit(lambda count: sum_of_squares(count) + square(count))(4) == 30
    assert square.signatures == [(numba.int64,)]
    assert gc.isenabled()


def test_python_is_told_that_it_cannot_call_a_helper():
    with pytest.raises(TypeError, match="square is a helper"):
        square(2)
