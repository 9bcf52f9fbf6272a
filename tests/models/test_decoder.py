import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from galore_fp8 import convert_to_fp8, fp8_mode
from galore_fp8.models import Architecture, Decoder
from galore_fp8.ops.linear import LinearGroup
from galore_fp8.ops.weight import Role, Subspace, Weight, keeping_operands, watching_underflow
from tests.support.accuracy import randn, relative_error

# Nothing here is a multiple of 128.
CONFIG = Architecture(97, 144, 171, 2, 6, num_key_value_heads=2, initializer_range=0.05)
LLAMA3_SCALING = {
    "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip


def build(device="cpu", config=CONFIG, **options):
    model = Decoder(config, **options)
    model.reset_parameters(0)
    for seed, param in enumerate(model.parameters()):
        if param.dim() == 1:
            param.data += 0.2 * randn(len(param), seed=seed)
    return model.to(device)


def batch(device="cpu", shape=(3, 46)):
    tokens = torch.randint(CONFIG.vocab_size, shape, generator=torch.Generator().manual_seed(1)).to(device)
    return tokens[:, :-1], tokens[:, 1:]


def gradients(model, device="cpu"):
    loss = model(*batch(device))
    loss.backward()
    return {"loss": loss} | {name: param.grad for name, param in model.named_parameters()}


def subspace_of(param):
    return Weight.of(param).subspace


def project(model, side):
    """Give every matrix of the layers a subspace of rank 20."""
    for seed, weight in enumerate(p for p in model.model.layers.parameters() if p.dim() == 2):
        left, right = (torch.linalg.qr(randn(n, 20, seed=seed)).Q.to(weight) for n in weight.shape)
        left, right = (
            None if side == "right" else left.contiguous(),
            None if side == "left" else right.T.contiguous(),
        )
        shape = len(weight) if left is None else 20, weight.shape[1] if right is None else 20
        Weight.of(weight).subspace = Subspace(weight.new_zeros(shape), left, right)
    return model


@pytest.fixture(scope="module")
def exact():
    return gradients(build(fused=False).double())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "changes", [{}, {"tie_word_embeddings": True, "head_dim": 16, "rope_scaling": LLAMA3_SCALING}]
)
def test_logits_match_transformers(fused, changes):
    import transformers

    config = dataclasses.replace(CONFIG, **changes)
    fields = dataclasses.asdict(config)
    del fields["model_type"]
    rope = {"rope_theta": fields.pop("rope_theta"), "rope_type": "default"}
    if scaling := fields.pop("rope_scaling"):
        rope |= scaling | {"rope_type": "llama3"}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields, rope_parameters=rope))
    ours = build(config=config, fused=fused)
    theirs.load_state_dict(ours.state_dict())
    tokens, _ = batch()
    assert relative_error(ours(tokens), theirs.double()(tokens).logits) < 1e-5


def test_fused_gradients_match_fp64(device, exact):
    for name, value in gradients(build(device), device).items():
        assert relative_error(value, exact[name]) < 2e-5, name


def test_the_kernels_of_qk_norm_take_positions_that_restart(device):
    config = dataclasses.replace(CONFIG, model_type="qwen3", num_hidden_layers=1)
    model, twin = build(device, config), build(config=config, fused=False).double()
    offsets = torch.tensor([0, 4, 11, 22], dtype=torch.int32)
    model(*batch(device, (2, 12)), offsets.to(device)).backward()
    twin(*batch(shape=(2, 12)), offsets).backward()
    for (name, param), exact in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert relative_error(param.grad, exact.grad) < 2e-5, name


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fp8", [False, True])
def test_fusing_adds_little_to_the_error_of_low_precision(real_device, exact, weights, fp8):
    errors = []
    for fused in (False, True):
        model = build(real_device, fused=fused).to(weights)
        with torch.autocast(real_device.type, torch.bfloat16):
            loss = (convert_to_fp8(model) if fp8 else model)(*batch(real_device))
        loss.backward()
        assert abs(loss.item() / exact["loss"].item() - 1) < 2e-3
        errors.append({name: relative_error(p.grad, exact[name]) for name, p in model.named_parameters()})
    for name, unfused_error in errors[0].items():
        assert errors[1][name] < 1.5 * unfused_error < (0.3 if fp8 else 0.03), name


def test_master_weights_leave_no_activation_in_fp32(real_device):
    model, (tokens, targets), saved = build(real_device), batch(real_device), set()

    def note(tensor):
        if tensor.shape == (tokens.numel(), CONFIG.hidden_size):
            saved.add(tensor.dtype)
        return tensor

    watching = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with watching, torch.autocast(real_device.type, torch.bfloat16):
        model(tokens, targets)
    assert saved == {torch.bfloat16}


def test_a_residual_stream_beyond_the_range_of_fp16_survives_its_autocast(real_device):
    model, (tokens, _) = build(real_device), batch(real_device)
    model.model.embed_tokens.weight.data *= 1e7
    with torch.autocast(real_device.type, torch.float16):
        logits = model(tokens)
    assert relative_error(logits, model.double().cpu()(tokens.cpu())) < 2e-3


@pytest.mark.parametrize("side", ["left", "right", "both"])
@pytest.mark.parametrize(("fp8", "bound"), [(False, 1e-5), (True, 0.22)])
@pytest.mark.parametrize("fused", [False, True])
def test_backward_projects_the_gradient(real_device, exact, side, fp8, bound, fused):
    model = project(build(real_device, fused=fused), side)
    gradients(convert_to_fp8(model) if fp8 else model, real_device)
    for name, weight in model.named_parameters():
        if (subspace := subspace_of(weight)) is not None:
            expected = exact[name].to(real_device)
            expected = expected if subspace.left is None else subspace.left.double().T @ expected
            expected = expected if subspace.right is None else expected @ subspace.right.double().T
            assert weight.grad is None
            assert relative_error(subspace.grad, expected) < bound, name


def test_each_weight_of_a_group_follows_its_own_subspace(exact):
    model = project(build(), "right")
    q, k, v = (getattr(model.model.layers[0].self_attn, f"{n}_proj").weight for n in "qkv")
    subspace_of(q).paused = subspace_of(k).refresh_due = True
    gradients(model)
    assert q.grad is None and not subspace_of(q).grad.any() and not subspace_of(k).grad.any()
    assert relative_error(k.grad, exact["model.layers.0.self_attn.k_proj.weight"]) < 1e-5
    expected = exact["model.layers.0.self_attn.v_proj.weight"] @ subspace_of(v).right.double().T
    assert relative_error(subspace_of(v).grad, expected) < 1e-5


@pytest.mark.parametrize(("fused", "span"), [(False, 1), (True, 1), (True, 2)])
def test_checkpointing_and_reuse_change_nothing(real_device, fused, span):
    config = dataclasses.replace(CONFIG, num_hidden_layers=3)
    plain = convert_to_fp8(build(real_device, config, fused=fused))
    lean = convert_to_fp8(
        build(real_device, config, fused=fused, activation_checkpointing=True, checkpoint_span=span)
    )
    with sdpa_kernel(SDPBackend.MATH):  # the others sum with atomics on a GPU
        expected = gradients(plain, real_device)
        with keeping_operands(lean.weights()):
            torch.testing.assert_close(gradients(lean, real_device), expected, rtol=0, atol=0)


def test_a_recomputation_leaves_out_the_layers_last_product():
    model = build(activation_checkpointing=True)
    weights, loss = {weight: weight.name for weight in model.weights()}, model(*batch("cpu"))
    with mock.patch.object(LinearGroup, "output", autospec=True, side_effect=LinearGroup.output) as output:
        loss.backward()
    layer = ["q_proj", "o_proj", "gate_proj"]
    assert [weights[call.args[0].weights[0]].split(".")[-2] for call in output.call_args_list] == layer * 2


def test_compiling_the_model_changes_no_gradient():
    expected, model = gradients(build(), "cpu"), build()
    model.compile(backend="eager")
    torch.testing.assert_close(gradients(model, "cpu"), expected)


def test_gradients_accumulate(real_device, exact):
    model = build(real_device)
    for share in (0.25, 0.75):
        (model(*batch(real_device)) * share).backward()
    for name, param in model.named_parameters():
        assert relative_error(param.grad, exact[name]) < 2e-5, name


def test_the_loss_of_many_chunks_leaves_out_ignored_targets(real_device):
    model = build(real_device, dataclasses.replace(CONFIG, num_hidden_layers=1, tie_word_embeddings=True))
    twin = copy.deepcopy(model).double()
    twin.fused = False
    tokens, targets = batch(real_device, (30, 46))
    targets = targets.masked_fill(tokens % 5 == 0, -100)
    loss, expected = (
        model(tokens, targets),
        F.cross_entropy(twin(tokens).flatten(0, 1), targets.flatten(), reduction="sum"),
    )
    (loss + expected).backward()
    assert relative_error(loss, expected) < 1e-6
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(param.grad, other.grad) < 2e-5


def test_documents_do_not_attend_to_each_other(real_device):
    model, (tokens, _) = build(real_device), batch(real_device)
    offsets = torch.tensor([0, 20, 45, 65, 90, 110, 135, 135], device=real_device).int()
    assert relative_error(model(tokens, offsets=offsets)[:, 20:], model(tokens[:, 20:])) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fused": False},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "checkpoint_span": 2},
    ],
)
def test_a_layer_is_announced_once_its_gradients_are_whole(options):
    model, seen = build(**options), []
    model.after_layer_backward = lambda index: seen.append(
        (index, all(param.grad is not None for param in model.model.layers[index].parameters()))
    )
    gradients(model)
    assert seen == [(1, True), (0, True)]


def test_fp8_mode_reaches_the_fused_model():
    model, (tokens, _) = build(), batch()
    with fp8_mode(skip=[model.lm_head.weight]) as mode:
        logits = model(tokens)
    assert mode.rerouted == 14
    assert torch.equal(logits, convert_to_fp8(build(fused=False))(tokens))


def test_a_partly_converted_layer_runs_unfused_and_says_so():
    tokens, _ = batch()
    expected = convert_to_fp8(build(fused=False), skip=["down_proj"])(tokens)
    with pytest.warns(UserWarning, match="unfused"):
        assert torch.equal(convert_to_fp8(build(), skip=["down_proj"])(tokens), expected)


def with_biases(model):
    for seed, layer in enumerate(module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.bias = nn.Parameter(randn(layer.out_features, seed=seed).to(layer.weight) / 4)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("fp8", "bound"), [(False, 2e-5), (True, 0.3)])
def test_the_fused_path_applies_and_trains_biases(real_device, fp8, bound):
    expected = gradients(with_biases(build(fused=False)).double())
    with torch.autocast(real_device.type, torch.bfloat16, enabled=fp8):
        found = gradients(with_biases(build(real_device, fp8=fp8)), real_device)
    assert relative_error(found["loss"], expected["loss"]) < bound / 100
    for name, value in found.items():
        assert relative_error(value, expected[name]) < bound, name


def test_biases_start_at_zero_and_norms_at_one():
    model = with_biases(build())
    model.reset_parameters(0)
    vectors = {w.name: w.param.unique().tolist() for w in model.weights() if w.role is Role.OTHER}
    assert vectors == {name: [0] if "bias" in name else [1] for name in vectors} and len(vectors) == 20


@pytest.mark.filterwarnings("ignore:a decoder block runs unfused", "ignore:Full backward hook")
@pytest.mark.parametrize(
    "name", ["layers.1.mlp.up_proj", "layers.0.self_attn", "layers.0.input_layernorm", "norm"]
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward_pre"])
def test_a_hook_on_any_part_is_applied(name, kind, exact):
    def roll(module, *seen):
        return seen[-1].roll(1, 1) if kind == "forward" else (seen[-1][0].roll(1, 1), *seen[-1][1:])

    results = []
    for fused in (False, True):
        model = build(fused=fused)
        getattr(model.model.get_submodule(name), f"register_{kind}_hook")(roll)
        results.append(gradients(model))
    key = "model.embed_tokens.weight"
    assert (
        relative_error(results[1][key], results[0][key])
        < 2e-5
        < 1e-2
        < relative_error(results[1][key], exact[key])
    )


def test_a_hook_on_a_weight_sees_every_micro_batch():
    model, seen = build(), []
    model.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
    gradients(model), gradients(model)
    assert [grad is not None for grad in seen] == [True, True]


def test_watching_for_underflow_changes_no_gradient():
    plain = gradients(convert_to_fp8(build()))
    model = build(fp8=True)
    with watching_underflow(model.weights()) as underflow:
        watched = gradients(model)
    assert 0 < underflow.share() < 0.01
    assert all(torch.equal(watched[name], value) for name, value in plain.items())


@pytest.mark.parametrize(
    ("width", "tied", "head"), [(2048, False, 0.02), (4096, False, 0.005), (4096, True, 0.02)]
)
def test_only_a_wide_models_own_head_starts_smaller(width, tied, head):
    sizes = {"hidden_size": width, "head_dim": 16, "num_hidden_layers": 1, "tie_word_embeddings": tied}
    model = Decoder(dataclasses.replace(CONFIG, initializer_range=0.02, **sizes))
    for weight in model.weights():
        expected = head if weight.param is model.lm_head.weight else 0.02
        assert weight.param.dim() == 1 or weight.param.std().item() == pytest.approx(expected, rel=0.02)


def test_a_model_built_on_meta_keeps_its_tie_and_its_seeded_values():
    config = dataclasses.replace(CONFIG, tie_word_embeddings=True)
    with torch.device("meta"):
        model = Decoder(config)
    twin = Decoder(config)
    model.to_empty(device="cpu").reset_parameters(3)
    twin.reset_parameters(3)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": -1},
        {"num_attention_heads": 5},
        {"num_key_value_heads": 4},
        {"head_dim": 7},
        {"rope_scaling": {}},
        {"layer_types": ["sliding_attention"]},
        {"layer_types": ["full_attention"] * 2},
    ],
)
def test_a_bad_config_names_its_field(change):
    sizes = {
        "vocab_size": 9,
        "hidden_size": 144,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 6,
    }
    with pytest.raises(ValueError, match=next(iter(change))):
        Architecture(**sizes | change)


def test_a_batch_of_the_wrong_shape_is_named():
    model, (tokens, targets) = build(), batch()
    with pytest.raises(ValueError, match="tokens must be"):
        model(tokens[0])
    with pytest.raises(ValueError, match="targets"):
        model(tokens, targets.T)
