"""The library's three calls on transformers' stacks of experts."""

import copy
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import load_sharded_checkpoint

from galore_fp8 import GaLoreAdamW, convert_to_fp8, fp8_mode, galore_param_groups, project_gradients
from tests.support.accuracy import relative_error

TOKENS = torch.randint(50, (4, 24), generator=torch.Generator().manual_seed(0))
EXPERTS = {"qwen3_moe": "num_experts", "mixtral": "num_local_experts", "olmoe": "num_experts"}
every_family = pytest.mark.parametrize("family", EXPERTS)


def build(family, device="cpu", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        EXPERTS[family]: 4,
        "num_experts_per_tok": 2,
    }
    config = AutoConfig.for_model(family, vocab_size=50, eos_token_id=2, **sizes, **options)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)


def backward(model):
    tokens = TOKENS.to(model.device)
    model(tokens, labels=tokens).loss.backward()


@every_family
def test_converted_experts_run_in_fp8_unless_skipped(real_device, family):
    exact, model = build(family, real_device), build(family, real_device)
    convert_to_fp8(model, skip=["lm_head", "self_attn", "layers.0"])
    assert model.state_dict().keys() == exact.state_dict().keys()
    twin = pickle.loads(pickle.dumps(model)) if family == "mixtral" else copy.deepcopy(model)
    for each in (exact, model, twin):
        backward(each)
    for name, param in model.model.layers[1].mlp.named_parameters(prefix="model.layers.1.mlp"):
        assert 0.01 < relative_error(param.grad, exact.get_parameter(name).grad) < 0.15, name
        assert torch.equal(param.grad, twin.get_parameter(name).grad)
    states = [
        each(TOKENS.to(real_device), output_hidden_states=True).hidden_states for each in (exact, model)
    ]
    assert torch.equal(states[0][1], states[1][1])


@every_family
@pytest.mark.filterwarnings("error::UserWarning:galore_fp8", "error::UserWarning:tests")
def test_projected_gradients_train_as_full_ones_do(real_device, family):
    start, trained = build(family, real_device), []
    for projects in (False, True):
        model = copy.deepcopy(start)
        groups = galore_param_groups(model, 8, expert_rank=4, update_proj_gap=2)
        assert sorted(param.dim() for param in groups[0]["params"]) == [2] * 8 + [3] * 4
        optimizer = GaLoreAdamW(groups, lr=1e-3, eps=1e-4)
        if projects:
            project_gradients(model, optimizer)
        for _ in range(4):
            backward(model)
            assert all((param.grad is None) == projects for param in groups[0]["params"])
            optimizer.step()
            model.zero_grad()
        trained.append(model)
    for name, param in start.named_parameters():
        full, projected = (model.get_parameter(name) - param for model in trained)
        assert relative_error(projected, full) < 0.01, name


def test_projecting_leaves_experts_in_fp8_and_a_gradient_of_the_input_alone_leaves_the_rs():
    model = convert_to_fp8(build("mixtral"))
    before, optimizer = model(TOKENS).logits, GaLoreAdamW(galore_param_groups(model, 4))
    project_gradients(model, optimizer)
    assert torch.equal(model(TOKENS).logits, before)
    backward(model)
    optimizer.step()
    torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, model.get_input_embeddings().weight)
    assert not any(bucket.grads.any() for bucket in optimizer.matrix_buckets)


@every_family
def test_a_trainer_resumes_with_the_trained_experts(family, tmp_path):
    def train(checkpoint=None):
        model = convert_to_fp8(build(family))
        optimizer = GaLoreAdamW(galore_param_groups(model, 4), lr=1e-2)
        project_gradients(model, optimizer)
        arguments = TrainingArguments(tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to=[])
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train(checkpoint)
        return model.state_dict()

    torch.testing.assert_close(train(), train(str(tmp_path / "checkpoint-2")), rtol=0, atol=0)


@every_family
def test_a_stack_loads_from_several_files(family, tmp_path):
    saved, model = build(family), build(family)
    saved.save_pretrained(tmp_path, max_shard_size=5000)
    model.requires_grad_(False).apply(lambda part: [param.zero_() for param in part.parameters(False)])
    load_sharded_checkpoint(convert_to_fp8(model), tmp_path, strict=False)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_mode_says_that_it_leaves_the_experts():
    model = build("qwen3_moe")
    model.set_experts_implementation("grouped_mm")
    with pytest.warns(UserWarning, match="leaves experts unquantized"), fp8_mode():
        model(TOKENS)


def test_experts_of_another_kind_are_refused_or_warned_of_by_name():
    model = build("mixtral", hidden_act="gelu")
    with pytest.raises(ValueError, match=r"mlp\.experts\.gate_up_proj, are stacks of experts"):
        convert_to_fp8(model)
    convert_to_fp8(model, skip=["lm_head", "experts"])
    optimizer = GaLoreAdamW(galore_param_groups(model, 4))
    with pytest.warns(
        UserWarning, match=r"mlp\.experts\.gate_up_proj, have a forward that cannot be rerouted"
    ):
        project_gradients(model, optimizer)
    before = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    for _ in range(2):
        backward(model)
        optimizer.step()
    moved = model.model.layers[0].mlp.experts.down_proj - before
    assert torch.linalg.matrix_rank(moved, rtol=1e-3).tolist() == [4] * 4
