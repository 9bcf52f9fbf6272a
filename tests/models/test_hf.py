import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from galore_fp8.models import Architecture, Decoder
from galore_fp8.models.hf import open_pretrained, write_model_config

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
KINDS = {
    "plain": {},
    "grouped_and_tied": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "llama3": {"rope_parameters": LLAMA3, "head_dim": 32},
}
TOKENS = torch.randint(96, (2, 48), generator=torch.Generator().manual_seed(0))


def save(folder, shard_size="1GB", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.2, **options))
    for param in model.model.layers[0].input_layernorm.parameters():
        torch.nn.init.normal_(param)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load(name):
    pretrained = open_pretrained(name)
    with torch.device("meta"):
        model = Decoder(pretrained.config)
    pretrained.load_into(model.to_empty(device="cpu"))
    return model


@torch.no_grad()
def assert_same_logits(name, tokens=TOKENS):
    expected = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    assert (load(name)(tokens) - expected).abs().max() <= 1e-4 * expected.abs().max()


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers_under_both_spellings_of_the_config(tmp_path, kind):
    save(tmp_path, shard_size="40KB", dtype=torch.bfloat16, **KINDS[kind])
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path)
    config = open_pretrained(tmp_path).config
    write_model_config(config, tmp_path)
    assert open_pretrained(tmp_path).config == config
    assert_same_logits(tmp_path)
    # transformers 4 reads RoPE from these keys alone, and takes its defaults in silence without them.
    written = json.loads((tmp_path / "config.json").read_text())
    rope = {"rope_theta": written["rope_theta"], **written.get("rope_scaling", {})}
    assert rope == KINDS[kind].get("rope_parameters", {"rope_theta": 10000})


def test_a_config_that_transformers_would_not_load_is_not_written(tmp_path):
    with pytest.raises(ValueError, match=r"transformers does not take this model.*hidden size"):
        write_model_config(Architecture(**SIZES | {"num_attention_heads": 3}, head_dim=16), tmp_path)


@pytest.mark.hub
def test_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(open_pretrained(name).folder)
    except ValueError:
        pytest.skip(f"{name} is not available")
    assert_same_logits(name, tokenizer("Call me Ishmael. Some years ago,", return_tensors="pt").input_ids)


def test_a_model_can_be_filled_a_layer_at_a_time(tmp_path):
    pretrained = open_pretrained(save(tmp_path))
    with torch.device("meta"):
        model = Decoder(pretrained.config)
    layer = model.model.layers[1].to_empty(device="cpu")
    pretrained.load_into(model)
    assert torch.equal(layer.mlp.up_proj.weight, load(tmp_path).model.layers[1].mlp.up_proj.weight)
    assert model.lm_head.weight.is_meta


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM.*the library"),
        ({"attention_bias": True}, "lacks the weight .*q_proj.bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config=.*awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "in 128×128 blocks"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "type 'dynamic'"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
        ({"vocab_size": 100}, r"embed_tokens.weight is \[96, 64\], but its config gives \[100, 64\]"),
        ({"tie_word_embeddings": True}, "lm_head.weight differ"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tmp_path, changes, message):
    edit_config(save(tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_stored_rope_frequencies_and_a_tie_kept_under_the_heads_name(tmp_path):
    expected = load(save(tmp_path, tie_word_embeddings=True)).lm_head.weight.clone()
    weights = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(weights, tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path).model.embed_tokens.weight, expected)


def test_damaged_or_pickled_files(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read .*config\.json"):
        load(tmp_path)
    with pytest.raises(ValueError, match="neither a folder nor a Hub model"):
        load(tmp_path / "absent")
    weights = save(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is missing, truncated or damaged"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled weights are not read"):
        load(tmp_path)


def save_in_fp8(folder):
    """Each matrix is one partial block. Returns the values that the folder stands for."""
    tensors = load_file(save(folder) / "model.safetensors")
    values = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax((0, 1), keepdim=True) / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
        values[name] = tensors[name].float() * scale
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    return values


def test_fine_grained_fp8_loads(tmp_path):
    values = save_in_fp8(tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), values, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("_scale_inv", None, "float8_e4m3fn without .*up_proj.weight_scale_inv"),
        (
            "_scale_inv",
            torch.ones(80, 1),
            r"is torch.float32 \[80, 1\], but its weight needs floats \[1, 1\]",
        ),
        ("", torch.ones(80, 64), "float32 with .*must be an E4M3 matrix"),
    ],
)
def test_fp8_whose_scales_do_not_fit_is_refused(tmp_path, suffix, tensor, message):
    save_in_fp8(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.1.mlp.up_proj.weight{suffix}": tensor}
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, file)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
