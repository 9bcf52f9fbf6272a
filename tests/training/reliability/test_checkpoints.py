"""The files of checkpoints: what is written, what is kept, and what happens to damaged ones."""

import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from galore_fp8.training.build import build
from galore_fp8.training.checkpoint import Checkpoints, find_checkpoint
from galore_fp8.training.checkpoint.saved import join, read_manifest, write_manifest
from galore_fp8.training.checkpoint.store import _DTYPES, Staging
from galore_fp8.training.command import _PRESETS_0_1
from galore_fp8.training.config import flatten
from galore_fp8.training.parallel import World
from galore_fp8.training.step import Stepper
from tests.support.small_runs import (
    SMALL,
    assert_identical,
    decoded_state,
    local_state,
    losses,
    saved_state,
    small_config,
)

CPU = torch.device("cpu")
FILE = "rank_00000.safetensors"


def cpu_run(settings=None):
    return build(small_config(settings or {}), World(CPU))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def trained():
    run = cpu_run()
    losses(Stepper(run), [1])
    return run


@pytest.fixture
def store(trained, tmp_path):
    """With checkpoints of steps 1 and 2."""
    store = Checkpoints(tmp_path, trained.parallel, keep=2)
    for step in (1, 2):
        store.save(step, {"note": step})
    store.wait()
    return store


@given(st.lists(st.tuples(st.sampled_from(list(_DTYPES)), st.integers(1, 9), st.integers(1, 9))))
def test_safetensors_reads_what_was_staged_across_buffers(tmp_path, monkeypatch, layouts):
    monkeypatch.setattr("galore_fp8.training.checkpoint.store._CHUNK", 32)
    tensors = {
        f"é/{i}": torch.arange(i, i + rows * columns).view(rows, columns).to(dtype).T
        for i, (dtype, rows, columns) in enumerate(layouts)
    }
    stage = Staging(CPU)
    stage.fill({"left over": torch.ones(50)})
    stage.fill(tensors)
    assert stage.write(tmp_path / FILE)["bytes"] == (tmp_path / FILE).stat().st_size
    torch.testing.assert_close(load_file(tmp_path / FILE), tensors, rtol=0, atol=0)


@given(st.integers(1, 5), st.integers(0, 1), st.integers(0, 1), st.integers(0, 6), st.integers(1, 4))
def test_any_slice_is_read_from_any_split(parts, saved_dim, dim, start, length):
    whole = torch.arange(110).view(10, 11)
    shard = SimpleNamespace(dim=dim, start=start, length=length)
    found = join(list(whole.chunk(parts, saved_dim)), saved_dim, shard)
    assert torch.equal(found, whole.narrow(dim, start, length))


def test_weights_are_plain_safetensors_under_their_hugging_face_names(store, trained):
    tensors = load_file(store.directory / "step_00000002" / FILE)
    weights = {key: tensor for key, tensor in tensors.items() if "/" not in key}
    assert_identical(weights, trained.model.state_dict())
    assert_identical(dict(find_checkpoint(store.directory).weights), weights)
    assert names(store.directory / "step_00000002") == ["manifest.json", FILE]


def test_training_goes_on_during_a_save_and_does_not_reach_it(tmp_path, monkeypatch):
    run, release, write = cpu_run(), threading.Event(), Staging.write
    monkeypatch.setattr(Staging, "write", lambda *args: release.wait(60) and write(*args))
    stepper, store, extra = Stepper(run), Checkpoints(tmp_path, run.parallel), {"seen": [1]}
    losses(stepper, [1])
    expected = local_state(run)
    store.save(1, extra)
    losses(stepper, [2])
    extra["seen"].append(2)
    assert not list(tmp_path.glob("step_*"))
    release.set()
    store.wait()
    assert_identical(saved_state(tmp_path), expected)
    assert store.latest().extra == {"seen": [1]}


def test_the_random_generator_is_restored(store):
    store.save(3, {})
    expected = torch.rand(4)
    store.wait()
    store.restore(store.latest())
    assert torch.equal(torch.rand(4), expected)


def test_the_last_few_are_kept_and_what_a_crash_left_is_cleared(store):
    (store.directory / ".partial-step_00000007").mkdir()
    assert store.latest().step == 2
    store.save(10, {})
    store.wait()
    assert names(store.directory) == ["step_00000002", "step_00000010"]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "has 1000 bytes": lambda folder: (folder / FILE).write_bytes((folder / FILE).read_bytes()[:1000]),
    f"{FILE} does not match": lambda folder: flip_last_byte(folder / FILE),
    f"{FILE} cannot be read": lambda folder: (folder / FILE).unlink(),
    "manifest.json cannot be read": lambda folder: (folder / "manifest.json").unlink(),
    "not valid JSON": lambda folder: flip_last_byte(folder / "manifest.json"),
    "not a JSON object": lambda folder: (folder / "manifest.json").write_text("[]"),
    "manifest.json does not match": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"note": 2', '"note": 3')
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_passed_over(store, caplog, cause):
    DAMAGE[cause](store.directory / "step_00000002")
    assert find_checkpoint(store.directory).step == 1
    assert store.latest().extra == {"note": 1}
    assert "step_00000002 is damaged" in caplog.text and cause in caplog.text
    store.save(3, {})
    store.wait()
    assert names(store.directory) == ["damaged-step_00000002", "step_00000001", "step_00000003"]


def test_with_no_whole_checkpoint_the_run_does_not_start_over(store):
    for folder in store.directory.iterdir():
        flip_last_byte(folder / FILE)
    with pytest.raises(ValueError, match=r"step_00000002 is damaged.*step_00000001 is damaged"):
        store.latest()
    assert names(store.directory) == ["step_00000001", "step_00000002"]


def test_a_later_format_is_refused_and_not_taken_for_damage(store):
    folder = store.directory / "step_00000002"
    write_manifest(folder, read_manifest(folder) | {"version": 3})
    with pytest.raises(ValueError, match="format version 3"):
        store.latest()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("file", [FILE, "manifest.json"])
def test_a_full_disk_is_one_clear_error_and_loses_nothing(store, file):
    (store.directory / ".partial-step_00000003").mkdir()
    (store.directory / ".partial-step_00000003" / file).symlink_to("/dev/full")
    store.save(3, {})
    with pytest.raises(OSError, match=r"cannot save step 3 in .*No space left on device"):
        store.wait()
    assert names(store.directory) == ["step_00000001", "step_00000002"]
    assert store.latest().step == 2


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"model.num_hidden_layers": 2}, "model.layers.2.input_layernorm.weight is only in"),
        ({"model.intermediate_size": 64}, r"gate_proj.weight has shape \(48, 32\)"),
        ({"optim.rank": 4}, "the rank differs"),
        ({"optim.moments": "8bit"}, "exp_avg_codes"),
    ],
)
def test_another_model_or_optimizer_is_refused(store, settings, message):
    with pytest.raises(ValueError, match=message):
        Checkpoints(store.directory, cpu_run(settings).parallel).restore(store.latest())


def test_a_folder_without_checkpoints_says_so(tmp_path):
    with pytest.raises(ValueError, match="holds no checkpoint"):
        find_checkpoint(tmp_path)


def test_a_stored_checkpoint_of_format_1_resumes(tmp_path):
    """Two FSDP ranks wrote it, with 8-bit moments and the losses that followed. Never write it anew."""
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    release = json.loads(_PRESETS_0_1.read_text())
    run = cpu_run(flatten({"optim": release["defaults"]["optim"]}) | SMALL | expected["settings"])
    store = Checkpoints(tmp_path, run.parallel)
    store.restore(store.latest())
    state = decoded_state(run)
    for key, values in expected["tensors"].items():
        limit = 2**-4 if "/exp_avg" in key else 0  # The moments are coded again, for one rank.
        assert (state[key] - torch.tensor(values)).norm() <= limit * state[key].norm(), key
    assert losses(Stepper(run), [4, 5, 6]) == pytest.approx(expected["losses"], abs=2e-3)
