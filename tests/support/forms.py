"""Checks of what a fused kernel wrote against the fp64 value of its formula."""

import torch

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantized import dequantize

EVERY_FORM = Form.PLAIN | Form.ROWS | Form.COLUMNS


def assert_forms(forms, wanted, exact):
    """Each element is within one rounding of `exact`, and each scale is that of its own block."""
    exact = exact.detach().cpu()
    present = (forms.plain, forms.rows, forms.columns)
    assert [x is not None for x in present] == [form in wanted for form in EVERY_FORM]
    assert (forms.columns is not None and forms.columns.block[0] == 128) == (Form.SQUARE in wanted)
    noise = 1e-5 * exact.abs().max()  # of fp32 arithmetic, where terms cancel
    if forms.plain is not None:
        bound = torch.finfo(forms.plain.dtype).eps / 2 * exact.abs() + noise
        assert ((forms.plain.cpu() - exact).abs() <= bound).all()
    for q, expected in ((forms.rows, exact), (forms.columns, exact.T)):
        if q is None:
            continue
        amax = torch.stack([block.abs().amax(1) for block in expected.split(128, 1)], 1)
        amax = torch.stack([block.amax(0) for block in amax.split(q.block[0])])
        # A second pass may have read BF16, hence the 2⁻⁸. E4M3 has three bits, and steps of 2⁻⁹ near zero.
        assert ((q.scale.cpu() * 448 - amax).abs() <= amax * 2**-8 + noise).all()
        step = (amax / 448 * 2**-9).repeat_interleave(128, 1)[:, : expected.shape[1]]
        step = step.repeat_interleave(q.block[0], 0)[: len(expected)]
        bound = expected.abs() * (2**-4 + 2**-8) + step / 2 + noise
        assert ((dequantize(q).cpu() - expected).abs() <= bound).all()
