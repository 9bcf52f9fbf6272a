import re

import torch


def test_the_examples_in_the_manual_run_in_order(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "kernels.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    exact = names["grad_y"].T @ names["x"]
    assert torch.dist(names["grad_weight"], exact) < 0.05 * exact.norm()
    assert names["exp_avg"].any() and not names["layer"].weight.grad[1].any()
