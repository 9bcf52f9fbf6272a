import pytest
from torch import nn

from galore_fp8.optim import galore_param_groups
from tests.optim.toy import toy


def names(model, group):
    chosen = set(group["params"])
    return [name for name, param in model.named_parameters() if param in chosen]


def test_matrices_come_first_and_frozen_or_shared_ones_stay_out():
    model = toy()
    model.mlp[1].requires_grad_(False)
    model.twin = nn.Linear(16, 16, bias=False)
    model.twin.weight = model.mlp[0][3].weight
    low_rank, plain = galore_param_groups(model, 4, scale=0.25)
    assert names(model, low_rank) == ["mlp.0.0.weight", "mlp.0.2.weight"]
    assert names(model, plain) == [
        "mlp.0.0.bias",
        "mlp.0.3.weight",
        "mlp.0.3.bias",
        "head.weight",
        "head.bias",
    ]
    assert (low_rank["rank"], low_rank["scale"], list(plain)) == (4, 0.25, ["params"])


def test_no_rank_gives_the_same_split_and_patterns_choose_another():
    model = toy()
    unprojected = galore_param_groups(model, None, scale=0.1)[0]
    assert "rank" not in unprojected
    assert names(model, unprojected) == names(model, galore_param_groups(model, 4)[0])
    chosen = galore_param_groups(model, 4, target_modules=["head", r"1\.0$"])[0]
    assert names(model, chosen) == ["mlp.1.0.weight", "head.weight"]


@pytest.mark.parametrize(
    ("patterns", "named"), [(["mlp", "q_proj"], "q_proj"), ("*mlp", "regular"), ([], "empty")]
)
def test_patterns_that_match_nothing_are_an_error(patterns, named):
    with pytest.raises(ValueError, match=named):
        galore_param_groups(toy(), 4, target_modules=patterns)


def test_a_model_without_attention_or_mlp_is_an_error():
    with pytest.raises(ValueError, match="target_modules"):
        galore_param_groups(nn.Sequential(nn.Linear(8, 8)), 4)


@pytest.mark.parametrize("option", ["update_gap", "max_grad_norm"])
def test_an_option_that_nothing_would_read_is_refused(option):
    with pytest.raises(ValueError, match=f"{option} is not an option of a group"):
        galore_param_groups(toy(), 4, **{option: 5})
