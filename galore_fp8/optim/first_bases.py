"""The first bases, from replays of the first batch that each form only some of the full gradients."""

from collections.abc import Callable

import torch

from galore_fp8.optim.bases import BasisFinder
from galore_fp8.optim.low_rank import LowRankBucket
from galore_fp8.optim.matrix import Matrix


def find_first_bases(
    buckets: list[LowRankBucket], replay: Callable[[], None], passes: int, finder: BasisFinder
) -> None:
    matrices = sorted((matrix for bucket in buckets for matrix in bucket.slots), key=lambda m: m.index)
    pending = [matrix for matrix in matrices if not matrix.has_bases and matrix.param.requires_grad]
    # A backward pass that does not project forms every full gradient anyway.
    passes = min(passes if any(matrix.subspace for matrix in pending) else 1, len(pending))
    try:
        for i in range(passes):
            chosen = set(pending[i * len(pending) // passes : (i + 1) * len(pending) // passes])
            _pause(matrices, set(matrices) - chosen)
            replay()
            with torch.no_grad():
                for bucket in buckets:
                    bucket.refresh([matrix for matrix in bucket.slots if matrix in chosen], finder)
                    for matrix in bucket.slots:
                        matrix.plan(bucket.group["update_proj_gap"])
                    bucket.discard()
    finally:
        _pause(matrices, set())


def _pause(matrices: list[Matrix], paused: set[Matrix]) -> None:
    for matrix in matrices:
        if matrix.subspace is not None:
            matrix.subspace.paused = matrix in paused
