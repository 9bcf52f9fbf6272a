"""Checkpoints: safetensors files and a JSON manifest. docs/reliability.md describes the format."""

from galore_fp8.training.checkpoint.saved import Checkpoint, find_checkpoint
from galore_fp8.training.checkpoint.state import load_weights
from galore_fp8.training.checkpoint.store import Checkpoints, remove_checkpoints

__all__ = ["Checkpoint", "Checkpoints", "find_checkpoint", "load_weights", "remove_checkpoints"]
