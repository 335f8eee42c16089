"""Helpers are compiled once, as part of whatever calls them."""

import gc
import sys

import numba
import numpy as np
import pytest

from llm_from_scratch.kernels.simd.language import compiler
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


@helper
def squares(count):
    def at(i):
        return square(i)

    return np.array([at(i) for i in range(count)])


@helper
def last(array):
    return array[-1]


def test_a_helper_may_use_the_rest_of_numba_and_leaks_no_array():
    run, array = numba.njit(lambda array: last(array) + last(squares(4))), np.arange(3)
    run(array)
    references = sys.getrefcount(array)
    assert run(array) == 2 + 9
    assert sys.getrefcount(array) == references


@helper
def shown(x):
    print("x is", square(x))


@helper
def checked(x):
    shown(x)
    if x < 0:
        raise ValueError("x is negative")


def check(x):
    checked(x)


@pytest.mark.parametrize("jit", [numba.njit, compiler.kernel])
def test_a_helper_can_be_debugged_by_printing_and_raising(jit, capsys, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_FOLDER", None)
    with pytest.raises(ValueError, match="x is negative"):
        jit(check)(-3)
    assert capsys.readouterr().out == "x is 9\n"
