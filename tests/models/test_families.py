"""Each family against transformers' own model, from a folder that transformers saved."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from galore_fp8 import convert_to_fp8
from galore_fp8.cli.config import load_config
from galore_fp8.models import Architecture, Decoder
from galore_fp8.models.hf import open_pretrained, write_model_config
from galore_fp8.training.build import model_config, outline_model
from tests.models.test_hf import SIZES, TOKENS, edit_config, load
from tests.support.accuracy import relative_error

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
TUNED_YARN = YARN | {
    "beta_fast": 16.0,
    "beta_slow": 2.0,
    "truncate": False,
    "mscale": 2.0,
    "mscale_all_dim": 1.0,
}
WINDOW = {"sliding_window": 7, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
KINDS = {
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
    "llama tuned yarn": {"rope_parameters": TUNED_YARN},
    "mistral": {"sliding_window": 7, "head_dim": 8},
    "mistral without a window": {"sliding_window": None},
    "qwen2 with an unused window": WINDOW | {"use_sliding_window": False, "tie_word_embeddings": True},
    "qwen2 with a window": WINDOW | {"use_sliding_window": True, "rope_parameters": YARN},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3 with everything": {
        "head_dim": 24, "attention_bias": True, "rope_parameters": YARN | {"attention_factor": 0.9},
        "use_sliding_window": True, "sliding_window": 7,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe with raw weights": EXPERTS | {"moe_intermediate_size": 128, "head_dim": 32},
    "qwen3_moe with every expert": EXPERTS | {"num_experts_per_tok": 4},
}  # fmt: skip
# Rounding can change a router's choice, and a token's whole gradient with it.
SMOOTH_KINDS = [kind for kind, options in KINDS.items() if options.get("num_experts_per_tok") != 2]
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]


def save(folder, kind):
    torch.manual_seed(0)
    sizes = SIZES | {"num_key_value_heads": 2, "initializer_range": 0.1, "max_position_embeddings": 2048}
    config = transformers.AutoConfig.for_model(
        kind.split()[0], **sizes, **json.loads(json.dumps(KINDS[kind]))
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for param in model.parameters():
        if param.dim() == 1:
            param.data += 0.3 * torch.randn_like(param)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    """The folder, and transformers' logits and gradients."""
    folder = tmp_path_factory.mktemp("family")
    model = save(folder, request.param)
    logits = model(INPUTS).logits
    F.cross_entropy(logits.flatten(0, 1), TARGETS.flatten(), reduction="sum").backward()
    return folder, logits.detach(), {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.filterwarnings("error:a decoder block runs unfused")
@pytest.mark.parametrize("fused", [False, True])
def test_logits_and_gradients_match_transformers(real_device, saved, fused):
    folder, logits, gradients = saved
    model, inputs = load(folder).to(real_device), INPUTS.to(real_device)
    model.fused = fused
    assert (model(inputs).cpu() - logits).abs().max() < 1e-4
    model(inputs, TARGETS.to(real_device)).backward()
    for name, param in model.named_parameters():
        assert relative_error(param.grad, gradients[name]) < 1e-4, name


@pytest.mark.filterwarnings("error:a decoder block runs unfused")
@pytest.mark.parametrize(("fp8", "bound"), [(False, 0.05), (True, 0.3)])
@pytest.mark.parametrize("saved", SMOOTH_KINDS, indirect=True)
def test_low_precision_stays_near(real_device, saved, fp8, bound):
    folder, _, gradients = saved
    model = load(folder).to(real_device, torch.bfloat16)
    model.activation_checkpointing = fp8
    with torch.autocast(real_device.type, torch.bfloat16):
        loss = (convert_to_fp8(model) if fp8 else model)(INPUTS.to(real_device), TARGETS.to(real_device))
    loss.backward()
    for name, param in model.named_parameters():
        assert relative_error(param.grad, gradients[name]) < bound, name


def test_the_written_config_is_the_same_model(saved, tmp_path):
    folder, logits, _ = saved
    config = open_pretrained(folder).config
    write_model_config(config, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    assert open_pretrained(tmp_path).config == config
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert torch.equal(again(INPUTS).logits, logits)


def test_a_packed_document_has_the_loss_that_it_has_alone(real_device, saved):
    model, inputs, targets = (x.to(real_device) for x in (load(saved[0]), INPUTS, TARGETS))
    offsets = [0, 1, 20, 47, 60, 94]
    packed = model(inputs, targets, torch.tensor([*offsets, 94, 94], dtype=torch.int32, device=real_device))
    parts = zip(*(x.flatten().tensor_split(offsets[1:-1]) for x in (inputs, targets)), strict=True)
    assert relative_error(packed, sum(model(x[None], y[None]) for x, y in parts)) < 1e-6


@pytest.mark.parametrize("kind", ["mistral without a window", "qwen2 with an unused window"])
def test_a_window_that_is_switched_off_is_full_attention(tmp_path, kind):
    save(tmp_path, kind)
    edit_config(tmp_path, **KINDS[kind], attention_bias=True)  # Neither family reads that key.
    config = open_pretrained(tmp_path).config
    assert config.windows == [None, None] and not config.attention_bias


def test_an_option_that_the_family_lacks_is_refused():
    with pytest.raises(ValueError, match="llama has no sliding_window"):
        Decoder(Architecture(**SIZES, sliding_window=8))


@pytest.mark.parametrize(
    ("preset", "count"),
    [("qwen3_0.6b", 596_049_920), ("qwen3_8b", 8_190_735_360), ("qwen3_30b_a3b", 30_532_122_624)],
)
def test_the_presets_have_the_published_sizes(preset, count):
    config = load_config([f"model={preset}"])
    model = outline_model(config, model_config(config, 151_936), "fp8")
    assert sum(param.numel() for param in model.parameters()) == count
