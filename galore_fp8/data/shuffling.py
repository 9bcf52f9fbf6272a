"""A seeded permutation that is computed where it is needed, rather than stored."""

import numpy as np

_ROUNDS = 6


def permute(positions: np.ndarray, size: int, *seeds: int) -> np.ndarray:
    """The entries at `positions` of the permutation of range(size) that `seeds` select.

    Each round is a bijection on the integers below the next power of two. An entry that lands past `size` is
    sent through again until it lands inside (cycle walking), which keeps the whole a bijection.
    """
    bits = max((size - 1).bit_length(), 4)
    mask, shift = (1 << bits) - 1, bits // 2
    keys = np.random.SeedSequence([seed % (1 << 64) for seed in seeds]).generate_state(2 * _ROUNDS, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        walked = values[pending]
        for factor, offset in keys.reshape(_ROUNDS, 2):
            walked = (walked * (factor | 1) + offset) & mask
            walked ^= walked >> shift
        values[pending] = walked
        pending = pending[walked >= size]
    return values.astype(np.int64)
