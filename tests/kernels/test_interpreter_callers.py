"""A file of its own, since a worker takes whole files."""

import pytest

interpreter = pytest.importorskip("tests.support.interpreter")


def test_the_kernels_callers_pass_under_the_interpreter():
    interpreter.assert_tests_pass("tests", "--ignore=tests/kernels")
