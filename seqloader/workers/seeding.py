"""Seeding a worker's global random generators exactly as torch's loader does."""

import random

import numpy as np
import torch


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed `random`, torch and numpy, and return the seed that `get_worker_info()` reports."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed
