"""The random numbers of a whole batch in one call, just as torch draws them sample by sample."""

import numpy as np
import torch
from numpy.typing import NDArray

# `torch.rand(1)` is an integer in this range, divided by it.
RAND_RANGE = 1 << 24


def draw_integers(count: int, ranges: tuple[int, ...]) -> NDArray[np.int64]:
    """For each of `count` samples, what `torch.randint(n, ())` would give for each n in `ranges`.

    For an n under 2²⁸, that call takes one 32-bit word from the generator, modulo n. A draw of 64
    bits takes two words, the high one first.
    """
    total = count * len(ranges)
    words = np.empty(total, np.int64)
    if total > 1:
        pairs = torch.empty(total // 2, dtype=torch.int64).random_(-(1 << 63), None).numpy()
        words[0 : total - 1 : 2], words[1::2] = pairs >> 32, pairs
    if total % 2:
        words[-1] = torch.randint(ranges[-1], ()).item()
    return (words & 0xFFFFFFFF).reshape(count, len(ranges)) % ranges
