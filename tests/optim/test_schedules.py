import pytest
from hypothesis import given
from hypothesis import strategies as st

from galore_fp8.optim.schedules import SCHEDULES, lr_factor

shares = st.floats(0, 1)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cosine", {1: 0.1, 10: 1, 55: 0.55, 100: 0.1, 150: 0.1}),
        ("constant", {5: 0.5, 10: 1, 100: 1}),
        ("wsd", {5: 0.5, 80: 1, 90: 0.55, 100: 0.1}),
    ],
)
def test_landmarks(kind, expected):
    actual = {step: lr_factor(kind, step, 100, warmup=0.1, final=0.1, decay=0.2) for step in expected}
    assert actual == pytest.approx(expected)


@given(st.sampled_from(SCHEDULES), st.integers(1, 40), shares, shares, shares)
def test_rises_then_falls_within_bounds(kind, total, warmup, final, decay):
    factors = [
        lr_factor(kind, s, total, warmup=warmup, final=final, decay=decay) for s in range(1, total + 1)
    ]
    peak = factors.index(max(factors))
    assert all(0 <= factor <= 1 for factor in factors)
    assert factors[:peak] == sorted(factors[:peak])
    assert factors[peak:] == sorted(factors[peak:], reverse=True)


@pytest.mark.parametrize(
    ("bad", "named"), [({"kind": "linear"}, "linear"), ({"step": 0}, "step=0"), ({"warmup": 100}, "warmup")]
)
def test_bad_arguments_are_named(bad, named):
    with pytest.raises(ValueError, match=named):
        lr_factor(**{"kind": "cosine", "step": 1, "total": 10, **bad})
