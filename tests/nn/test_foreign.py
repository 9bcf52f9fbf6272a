import pytest
from torch import nn

from galore_fp8 import (
    FP8Linear,
    GroupedFP8Linear,
    convert_to_fp8,
    galore_param_groups,
)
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


def mixture():
    model = toy()
    model.mlp = nn.ModuleDict({"gate": nn.Linear(16, 4), "experts": GroupedFP8Linear(4, 16, 16)})
    model.attn = nn.Linear(16, 16)
    return model


def test_a_router_stays_plain_and_unquantized_and_experts_are_low_rank():
    model = convert_to_fp8(mixture())
    assert (type(model.mlp.gate), type(model.attn)) == (nn.Linear, FP8Linear)
    for targets in (None, "attn|mlp"):
        groups = galore_param_groups(model, 4, target_modules=targets)
        assert names(model, groups[0]) == ["mlp.experts.weight", "attn.weight"]
    model.mlp.experts = nn.ModuleList([nn.Linear(16, 16, bias=False)])
    assert names(model, galore_param_groups(model, 4)[0]) == ["mlp.experts.0.weight", "attn.weight"]


@pytest.mark.parametrize("name", ["gate", "router"])
def test_so_does_a_router_inside_a_module_of_its_own(name):
    experts = nn.ModuleList([nn.ModuleDict({"gate": nn.Linear(8, 8)})])
    mlp = nn.ModuleDict({name: nn.ModuleDict({"layer": nn.Linear(8, 4)}), "experts": experts})
    model = convert_to_fp8(nn.ModuleDict({"mlp": mlp}))
    assert (type(mlp[name].layer), type(experts[0].gate)) == (nn.Linear, FP8Linear)
    assert names(model, galore_param_groups(model, 4)[0]) == ["mlp.experts.0.gate.weight"]


def test_the_gate_of_a_dense_mlp_is_no_router():
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"gate": nn.Linear(8, 8), "up": nn.Linear(8, 8)})})
    assert len(galore_param_groups(model, 4)[0]["params"]) == 2


def test_other_matrices_that_are_passed_over_are_named():
    model = nn.ModuleDict({"ffn": nn.TransformerEncoderLayer(8, 2, 16)})
    for call in (convert_to_fp8, lambda model: galore_param_groups(model, 4)):
        with pytest.warns(UserWarning, match=r"self_attn\.in_proj_weight"):
            call(model)


def test_so_is_an_mlp_whose_name_does_not_say_so():
    block = nn.ModuleDict({"self_attn": nn.Linear(8, 8), "fc1": nn.Linear(8, 8), "fc2": nn.Linear(8, 8)})
    model = nn.ModuleDict({"layers": nn.ModuleList([block]), "lm_head": nn.Linear(8, 8)})
    with pytest.warns(UserWarning, match=r"2 layers, such as layers\.0\.fc1"):
        galore_param_groups(model, 4)


def test_an_output_head_of_another_name_is_left_too():
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=32, **sizes))
    head = model.get_output_embeddings()
    if hasattr(model, "lm_head"):  # Its name depends on the version of transformers.
        model.embed_out, model.get_output_embeddings = head, lambda: head
        del model.lm_head
    convert_to_fp8(nn.ModuleDict({"wrapped": model}))
    assert [module for module in model.modules() if type(module) is nn.Linear] == [head]
    assert type(convert_to_fp8(model, skip=()).get_output_embeddings()) is FP8Linear
