import pytest

interpreter = pytest.importorskip("tests.support.interpreter")


def test_portable_kernels_pass_under_the_interpreter():
    interpreter.assert_tests_pass("tests/kernels")
