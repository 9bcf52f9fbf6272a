"""The graphs' bookkeeping on a CPU, with a stand-in for a graph that replays torch ops on fixed tensors."""

import contextlib
import itertools
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from galore_fp8.data.loader import Batch
from galore_fp8.tools.bench.training import ours
from galore_fp8.training import graphs
from galore_fp8.training.build import build
from galore_fp8.training.step import Stepper, prefers_graph
from tests.support.runs import planned, small_config


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it is blind to what Python does later, and its capture changes no tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, value in reversed(self.overwritten):
            tensor.copy_(value)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target.data, target.data.clone()))
        result = op(*args, **kwargs)
        self.calls.append((op, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            new = op(*args, **kwargs)
            for target, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if isinstance(target, torch.Tensor) and not op._schema.is_mutable:
                    target.copy_(value)


@pytest.fixture
def gpu(monkeypatch):
    """`tapes` are weak references to all that were made. No replay finishes while `is_idle` is false."""
    gpu = SimpleNamespace(tapes=[], is_idle=True)
    event = SimpleNamespace(query=lambda: gpu.is_idle)
    stream = SimpleNamespace(wait_stream=lambda other: None, record_event=lambda: event)

    def new_tape():
        gpu.tapes.append(weakref.ref(tape := Tape()))
        return tape

    cuda = mock.Mock(CUDAGraph=new_tape, Stream=lambda: stream, current_stream=lambda: stream)
    cuda.stream = contextlib.nullcontext
    stand_in = SimpleNamespace(cuda=cuda, _C=mock.Mock(), OutOfMemoryError=torch.OutOfMemoryError)
    monkeypatch.setattr(graphs, "torch", stand_in)
    return gpu


def stepper_for(folder, *overrides, graphed=True):
    stepper = Stepper(build(small_config(folder, *overrides)))
    stepper.uses_graph = graphed
    return stepper


def losses(stepper, diagnosed=()):
    return [stepper(step, diagnose=step in diagnosed).read()["loss"] for step in range(1, 10)]


needs_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="real graphs are tested instead")


@needs_cpu
@pytest.mark.parametrize(
    ("case", "kept", "captures"),
    [
        ("train.grad_accum=3 precision=fp8", 12, 6),
        ("train.grad_accum=1 data.mask_documents=true", 1, 5),
        ("train.grad_accum=2 train.reuse_weights=false model.activation_checkpointing=true", 2, 4),
        ("train.grad_accum=2 model.fused=false optim.cohorts=1", 12, 4),
        ("train.grad_accum=2 optim.gradient=full", 12, 2),
    ],
)
def test_replays_train_as_eager_steps_do(case, kept, captures, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT", kept)
    eager, graphed = (stepper_for(tmp_path, *case.split(), graphed=each) for each in (False, True))
    assert losses(graphed, diagnosed=[7]) == losses(eager, diagnosed=[7])
    torch.testing.assert_close(graphed.run.model.state_dict(), eager.run.model.state_dict(), rtol=0, atol=0)
    assert len(gpu.tapes) == captures


@needs_cpu
def test_a_refreshs_graph_is_captured_before_the_update_of_the_step_before(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT", 1)
    stepper, before_update = stepper_for(tmp_path, "train.grad_accum=1"), []
    optimizer = stepper.run.optimizer
    optimizer.register_step_pre_hook(lambda *_: before_update.append(len(gpu.tapes)))
    due = []
    for step in range(1, 10):
        stepper(step)
        due.append(optimizer.refresh_due)
    assert 0 < sum(due) < len(due)
    assert before_update == [1 + count for count in itertools.accumulate(due)]


@needs_cpu
def test_a_frozen_matrix_takes_no_room_from_the_cohorts(gpu, tmp_path):
    eager, graphed = (stepper_for(tmp_path, graphed=each) for each in (False, True))
    for stepper in (eager, graphed):
        stepper.run.model.model.layers[0].mlp.down_proj.weight.requires_grad_(False)
    assert losses(graphed) == losses(eager)


BATCH = Batch.of(torch.zeros(1, 2))


def runner_of(micro_batch):
    return graphs.Graphs(micro_batch, BATCH, contextlib.nullcontext, first_differs=False)


def test_a_graph_for_one_use_lives_until_its_replays_are_over(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "KEPT", 1)
    runner, gpu.is_idle = runner_of(mock.Mock()), False
    for kind in "aba":
        runner.run(kind, [BATCH] * 2)
    assert [tape() is not None for tape in gpu.tapes] == [True, True]
    gpu.is_idle = True
    runner.run("a", [BATCH] * 2)
    assert [tape() is not None for tape in gpu.tapes] == [True, False]


def test_a_capture_that_runs_out_of_memory_is_tried_once_more(gpu):
    runner = runner_of(
        mock.Mock(side_effect=[None, torch.OutOfMemoryError, None, *[torch.OutOfMemoryError] * 2])
    )
    runner.run("a", [BATCH])
    runner.run("b", [BATCH])
    graphs.torch.cuda.empty_cache.assert_called_once()
    with pytest.raises(torch.OutOfMemoryError):
        runner.run("c", [BATCH])


@needs_cpu
def test_the_benchmark_times_no_capture_of_a_graph_that_is_kept(gpu, tmp_path):
    stepper = stepper_for(tmp_path)
    untimed = ours._untimed_steps(stepper)
    for step in range(1, untimed + 2):
        stepper(step)
    captures = len(gpu.tapes)
    timed = ours._time_steps(stepper, 2, 0.0, untimed)[1 + untimed :]
    assert len(gpu.tapes) == captures
    assert {step["refreshes"] for step in timed} == {False, True}


@pytest.mark.parametrize(("preset", "expected"), [("bench_1b", True), ("7b_24gb", True), ("bench_7b", False)])
def test_auto_chooses_graphs_where_launches_are_the_limit(preset, expected):
    config = planned(f"experiment={preset}")
    assert prefers_graph(config, config.model.hidden_size) is expected
