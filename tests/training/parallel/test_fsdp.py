"""FP8 under FSDP, and the settings that FSDP refuses."""

import functools

import pytest
import torch

from galore_fp8.cli.config import load_config
from galore_fp8.kernels import dequantize, quantize
from galore_fp8.models import Architecture, Decoder
from galore_fp8.training.build import build, outline_model
from galore_fp8.training.parallel import FullySharded, World
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import DDP, FSDP, joined, losses, small_config, small_run

# On two ranks the MLP's shards of 192 are not whole blocks, and the attention's of 128 are.
FP8 = {
    "precision": "fp8", "model.dtype": "bf16", "model.hidden_size": 256, "model.intermediate_size": 384,
    "model.num_hidden_layers": 1, "train.batch_size": 4, "optim.lr": 1e-3,
}  # fmt: skip


def observe(settings):
    run = small_run(FP8 | settings)
    weights = joined(run, dict(run.model.named_parameters()))
    outputs = []
    run.model.model.norm.register_forward_hook(lambda module, args, output: outputs.append(output))
    with run.parallel.evaluating():
        run.model(run.loader.batch(0))
        sent = run.parallel.bytes_sent
        seen = {w.name: w.value().clone() for w in run.model.weights() if "layers" in w.name}
    return {"weights": weights, "seen": seen, "output": outputs[0], "sent": sent} | {
        "losses": losses(Stepper(run), range(1, 6))
    }


def observe_8_bits(settings):
    """The MLP's last matrix is cut by columns, into 256 and 74."""
    run = small_run(FP8 | settings | {"model.dtype": "8bit", "model.intermediate_size": 330})
    with run.parallel.evaluating():
        logits = run.model(run.loader.batch(0))
    return {"logits": logits, "sent": run.parallel.bytes_sent, "losses": losses(Stepper(run), range(1, 6))}


def observe_all():
    floats = {"ddp": observe(DDP), "fsdp": observe(FSDP), "bf16": observe(FSDP | {"precision": "bf16"})}
    return floats | {"8-bit ddp": observe_8_bits(DDP), "8-bit fsdp": observe_8_bits(FSDP)}


@functools.cache
def observed():
    return run_ranks(2, observe_all)[0]


def test_shards_of_whole_blocks_travel_as_fp8_and_the_others_as_they_are():
    fsdp = observed()["fsdp"]
    for name, seen in fsdp["seen"].items():
        weight = fsdp["weights"][name]
        expected = dequantize(quantize(weight, (128, 128))).bfloat16() if "self_attn." in name else weight
        assert torch.equal(seen, expected), name
    elements = 2 * 256 * 256 + 2 * 128 * 256
    assert observed()["bf16"]["sent"] - fsdp["sent"] == (elements - 4 * elements // 128**2) / 2


def test_gathering_in_fp8_changes_no_bit_of_the_forward_pass():
    assert torch.equal(observed()["fsdp"]["output"], observed()["ddp"]["output"])
    assert not torch.equal(observed()["fsdp"]["output"], observed()["bf16"]["output"])


def test_fp8_training_follows_ddp():
    # The weights are BF16, and a shard draws other random numbers to round them.
    assert observed()["fsdp"]["losses"] == pytest.approx(observed()["ddp"]["losses"], abs=0.02)


def test_8_bit_weights_travel_as_they_are_stored_and_follow_ddp():
    fsdp, ddp = observed()["8-bit fsdp"], observed()["8-bit ddp"]
    assert torch.equal(fsdp["logits"], ddp["logits"])
    assert fsdp["sent"] < 0.6 * observed()["bf16"]["sent"]
    assert fsdp["losses"] == pytest.approx(ddp["losses"], abs=0.02)


def test_8_bit_weights_need_a_block_of_columns_for_each_rank():
    config = small_config(FP8 | {"model.dtype": "8bit", "model.num_key_value_heads": 4})
    model = outline_model(config, Architecture(97, 256, 384, 1, 4), "fp8")
    with pytest.raises(
        ValueError, match=r"384 columns of .*down_proj.weight, which in 8 bits is cut every 128"
    ):
        FullySharded(World(torch.device("cpu"), 0, 4), model, fp8=True, proj_type="std")


@pytest.mark.parametrize(
    "ranks, proj_type, message",
    [
        (2, "full", "optim.proj_type=full"),
        (10, None, "none of the 9 rows of model.embed_tokens.weight"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_the_reason(ranks, proj_type, message):
    with torch.device("meta"):
        model = Decoder(Architecture(9, 32, 45, 1, 4))
    with pytest.raises(ValueError, match=message):
        FullySharded(World(torch.device("cpu"), 0, ranks), model, fp8=False, proj_type=proj_type)


def losses_of_the_tiny_model(strategy):
    settings = "precision=fp32 data=random data.path=random:97 train.seq_len=8 train.micro_batch_size=1"
    config = load_config([*settings.split(), "train.batch_size=3", f"parallel={strategy}", "optim.lr=4e-3"])
    return losses(Stepper(build(config)), range(1, 4))


def test_three_ranks_share_the_tiny_model_and_give_the_losses_of_one():
    alone = run_ranks(0, losses_of_the_tiny_model, "ddp")[0]
    assert run_ranks(3, losses_of_the_tiny_model, "fsdp")[0] == pytest.approx(alone, abs=1e-3)
