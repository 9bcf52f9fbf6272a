"""Attention within documents and windows, against each document alone in fp64."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from galore_fp8.models import Architecture, Decoder
from galore_fp8.ops import attention
from galore_fp8.ops.attention import Documents, attention_path
from tests.support.accuracy import randn, relative_error

LENGTH = 160
OFFSETS = [0, 1, 150, 160, 200, 320]


def alone(q, k, v, offsets, window):
    results = []
    for start, end in itertools.pairwise(offsets):
        keys, values = (x[start:end].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q[start:end], keys) / q.shape[2] ** 0.5
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = scores.masked_fill((back < 0) | (back >= (window or LENGTH)), -torch.inf)
        results.append(torch.einsum("hij,jhd->ihd", scores.softmax(2), values))
    return torch.cat(results)


def both_passes(attend, joined):
    """q, k and v are columns of one matrix, as on the fused path."""
    joined = joined.detach().requires_grad_()
    mixed = attend(*joined.split([4, 2, 2], 1))
    return mixed, *torch.autograd.grad(mixed, joined, randn(*mixed.shape, seed=1).to(mixed))


def on(device, offsets):
    return offsets and torch.tensor(offsets, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("window", [None, 3, 140])
@pytest.mark.parametrize("offsets", [None, OFFSETS + [320] * 5, [0, 1, 150, 200]])
def test_both_passes_match(real_device, dtype, bound, window, offsets):
    joined, documents = (
        randn(2 * LENGTH, 8, 64, dtype=dtype),
        Documents(2, LENGTH, on(real_device, offsets), real_device),
    )
    with mock.patch.object(attention, "varlen_attn", wraps=attention.varlen_attn) as kernel:
        found = both_passes(lambda *x: documents.attend(*x, window), joined.to(real_device))
    exact = both_passes(lambda *x: alone(*x, OFFSETS if offsets else [0, 160, 320], window), joined.double())
    assert max(map(relative_error, found, exact)) < bound
    path = attention_path(real_device, dtype, 64, bool(offsets or window))
    wanted = real_device.type == "cuda" and dtype == torch.bfloat16 and bool(offsets or window)
    assert kernel.called == (path == "varlen") == wanted


@pytest.mark.parametrize("window", [None, 3])
def test_the_kernel_is_asked_for_the_same_thing(window, monkeypatch):
    """torch's own wrapper runs, down to the operator that a CPU lacks."""

    def operator(q, k, v, offsets, key_offsets, longest, longest_keys, is_causal, scale, sides, *others):
        assert offsets.dtype == torch.int32 and torch.equal(offsets, key_offsets) and sides[1] == 0
        assert offsets.diff().max() <= longest == longest_keys
        return alone(q, k, v, offsets.tolist(), sides[0] + 1), None, None

    joined, documents = randn(2 * LENGTH, 8, 16).double(), Documents(2, LENGTH, on("cpu", OFFSETS), "cpu")
    expected = documents.attend(*joined.split([4, 2, 2], 1), window)
    monkeypatch.setattr(attention, "_takes_varlen", lambda *_: True)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    assert relative_error(documents.attend(*joined.split([4, 2, 2], 1), window), expected) < 1e-12


def test_positions_restart_in_each_document_and_sequence(real_device):
    documents = Documents(2, 4, on(real_device, [0, 3, 6, 8, 8]), real_device)
    assert documents.positions.tolist() == [0, 1, 2, 0, 0, 1, 0, 1]


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def test_padding_the_offsets_changes_no_bit(real_device):
    joined = randn(1024, 8, 64, dtype=torch.bfloat16, device=real_device)
    with deterministic():
        few, many = (
            both_passes(
                Documents(1, 1024, on(real_device, [0, 900] + [1024] * n), real_device).attend, joined
            )
            for n in (1, 40)
        )
    assert all(map(torch.equal, few, many))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_a_cuda_graph_follows_new_tokens_and_offsets(mode, monkeypatch):
    """With QK norm, a window, and the gradients of a tied embedding added in place."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options = {"sliding_window": 50, "layer_types": ["full_attention", "sliding_attention"]}
    config = Architecture(
        1024, 256, 384, 2, 4, 2, 128, tie_word_embeddings=True, model_type="qwen3", **options
    )
    torch.manual_seed(0)
    model, twin = Decoder(config).cuda(), Decoder(config, fused=False)
    twin.load_state_dict(model.state_dict())
    tokens, count = torch.randint(100, (2, 2, LENGTH)).cuda(), torch.tensor(320.0).cuda()
    offsets = on("cuda", [0, 160] + [320] * 6)

    def micro_batch():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(*tokens, offsets, divisor=count) / count
        loss.backward()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with mode(), torch.cuda.stream(stream):
        for _ in range(2):  # The second finds a `.grad`.
            micro_batch()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
            micro_batch()
    torch.cuda.synchronize()
    model.zero_grad(set_to_none=False)
    tokens.random_(100)
    offsets.copy_(on("cuda", [*OFFSETS, 320, 320]))
    graph.replay()
    (twin.double()(*tokens.cpu(), offsets.cpu()) / 320).backward()
    for (name, param), exact in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert relative_error(param.grad, exact.grad) < 0.03, name
