"""However a batch is split over ranks, and the weights too, training is that of one process."""

import functools

import pytest
import torch.nn.functional as F

from galore_fp8.data.loader import Batch
from galore_fp8.training.evaluation import validation_loss
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import DDP, FSDP, assert_identical, joined, local_state, losses, small_run

FULL = {"optim.gradient": "full"}
UNEVEN = {"model.intermediate_size": 45}
VARIANTS = {
    "projected": {},
    "full": FULL,
    "adam": {"optim.rule": "adam"},
    "adamw": {"optim.method": "adamw"},
    "svd": FULL | {"optim.refresh": "svd", "optim.cohorts": 1},
    "residual": FULL | {"optim.residual": True, "optim.carry_moments": True},
    "orthogonal with stripes": {"optim.rule": "orthogonal", "optim.residual": True},
    "reversed sides": {"optim.proj_type": "reverse_std", "optim.rule": "orthogonal", "optim.rank": 12},
    "tied and recomputed": {"model.tie_word_embeddings": True, "model.activation_checkpointing": True},
    "lean": {"optim.lean": True},
    "unfused": {"model.fused": False},
    "uneven": UNEVEN | {"optim.rule": "orthogonal", "optim.residual": True},
    "uneven at full rank": UNEVEN | {"optim.rule": "muon", "optim.rank": "full"},
    "orthogonal adam": {"optim.rule": "orthogonal_adam", "optim.eps": 1e-6},
    "uneven adamw": UNEVEN | {"optim.method": "adamw"},
    "spans": {"model.activation_checkpointing": True, "model.checkpoint_span": 2},
}
# Of every variant on two ranks, and some on four.
CASES = [
    (size, strategy, name)
    for strategy in ("ddp", "fsdp")
    for size, names in {2: VARIANTS, 4: ["projected", "full", "uneven at full rank"]}.items()
    for name in names
]
every_case = pytest.mark.parametrize("size, strategy, name", CASES)


def is_replicated(key):
    return key.endswith(("/left", "/right")) or "norm" in key


def observe(settings):
    """The gradients of steps 1 and 3, of which the latter refreshes a cohort, and ten steps' losses."""
    run = small_run(settings)
    stepper, gradients, energies = Stepper(run), [], []
    clip = run.optimizer.clip_grad_norm_

    def record_and_clip(limit):
        gradients.append(joined(run, dict(run.optimizer.named_gradients(run.model))))
        energies.append(float(run.optimizer.energy_kept() or 0))
        return clip(limit)

    run.optimizer.clip_grad_norm_ = record_and_clip
    rows = [stepper(step).read() for step in range(1, 4)]
    run.optimizer.clip_grad_norm_ = clip
    evaluations = [validation_loss(run, run.corpus.validation(5))]
    later = losses(stepper, range(4, 11))
    evaluations.append(validation_loss(run, run.corpus.validation(5)))
    return {
        "gradients": gradients[::2],
        "measures": [row["grad_norm"] for row in rows] + energies,
        "losses": [row["loss"] for row in rows] + later + evaluations,
        "state": local_state(run),
    }


def observe_cases(ranks):
    strategies = {"ddp": DDP, "fsdp": FSDP}
    mine = [(strategy, name) for size, strategy, name in CASES if size == ranks]
    return {(strategy, name): observe(VARIANTS[name] | strategies[strategy]) for strategy, name in mine}


def observe_alone():
    return {name: observe(settings | {"train.micro_batch_size": 8}) for name, settings in VARIANTS.items()}


@functools.cache
def observed(size):
    return run_ranks(size, observe_cases, size) if size else run_ranks(0, observe_alone)[0]


@every_case
def test_reduced_gradients_are_those_of_one_process(size, strategy, name):
    ours, alone = observed(size)[0][strategy, name], observed(0)[name]
    # By step 3 the weights have taken two steps of Adam, which magnifies the rounding of small gradients.
    for found, expected, limit in zip(ours["gradients"], alone["gradients"], (1e-5, 1e-3), strict=True):
        assert found.keys() == expected.keys()
        for key, gradient in expected.items():
            assert (found[key] - gradient).norm() <= limit * gradient.norm(), key
    assert ours["measures"] == pytest.approx(alone["measures"], rel=1e-4)


@every_case
def test_losses_are_those_of_one_process_across_refreshes(size, strategy, name):
    for rank in observed(size):
        assert rank[strategy, name]["losses"] == pytest.approx(observed(0)[name]["losses"], abs=1e-4)


@every_case
def test_what_ranks_have_in_common_is_identical(size, strategy, name):
    first, *others = (rank[strategy, name]["state"] for rank in observed(size))
    common = [key for key in first if strategy == "ddp" or is_replicated(key)]
    for other in others:
        assert_identical({key: first[key] for key in common}, {key: other[key] for key in common})


@pytest.mark.parametrize("size", [2, 4])
def test_fsdp_divides_weights_and_moments_among_the_ranks(size):
    whole, parts = (
        observed(0)["projected"]["state"],
        [r["fsdp", "projected"]["state"] for r in observed(size)],
    )
    for key in (key for key in whole if not is_replicated(key)):
        assert sum(part[key].numel() for part in parts) == whole[key].numel()
        assert max(part[key].numel() for part in parts) < 1.1 * whole[key].numel() / size


def train_on_uneven_answers(settings):
    """Of a step's eight sequences, only the first two and the last count any token: 16, 1 and 3 of them."""
    run = small_run(settings)
    counted = {}

    def masked(sequences):
        batch = Batch.of(sequences)
        for targets, tokens in zip(batch.targets, sequences, strict=True):
            targets[counted[tuple(tokens.tolist())] :] = -100
        return batch

    for step in range(3):
        counted |= zip(map(tuple, run.loader.batch(step).tolist()), [16, 1, 0, 0, 0, 0, 0, 3], strict=True)
    run.batch = masked
    first = run.loader.batch(0)
    evaluated = validation_loss(run, first)
    if run.config.parallel.strategy == "ddp":
        inputs, targets, _ = masked(first)
        exact = F.cross_entropy(run.model(inputs).double().flatten(0, 1), targets.flatten())
        assert evaluated == pytest.approx(exact.item(), rel=1e-6)
    return [evaluated, *losses(Stepper(run), range(1, 4))]


def train_each_way(cases):
    return [train_on_uneven_answers(settings) for settings in cases]


def test_every_counted_token_weighs_the_same_however_the_step_is_split():
    whole, *others = run_ranks(
        0, train_each_way, [{"train.micro_batch_size": 8}, {}, {"model.fused": False}]
    )[0]
    assert whole[0] == pytest.approx(whole[1], rel=1e-6)
    for split in others + run_ranks(2, train_each_way, [DDP, FSDP])[0]:
        assert split == pytest.approx(whole, rel=1e-5)
