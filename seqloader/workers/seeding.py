"""Seeding a worker's global random generators exactly as torch's loader does."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data.graph_settings import apply_random_seed


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed `random`, torch and numpy, and return the seed that `get_worker_info()` reports."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed


def seed_generators(seed: int) -> None:
    """Seed `random`, numpy and torch's generator for the CPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_datapipe(pipe: Any, seed: int) -> None:
    """Seed the shuffles of a DataPipe, which all its workers and ranks must agree on."""
    apply_random_seed(pipe, torch.Generator().manual_seed(seed))


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put the three global generators back as they were when the block began."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
