"""Seeding random generators, and putting them back as they were."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data.graph_settings import apply_random_seed

GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_GLOBAL_GENERATORS: tuple[Any, ...] = (random, np.random, torch.default_generator)


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed the global generators as torch does, and return the seed for `get_worker_info()`."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed


def seed_generators(seed: int, others: Sequence[Any] = ()) -> None:
    """Seed `random`, numpy, torch's generator for the CPU, and any others."""
    for generator in (*_GLOBAL_GENERATORS, *others):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed % 2**32)


def seed_datapipe(pipe: Any, seed: int) -> None:
    """Seed the shuffles of a DataPipe, which all its workers and ranks must agree on."""
    apply_random_seed(pipe, torch.Generator().manual_seed(seed))


def random_states(others: Sequence[Any] = ()) -> list[Any]:
    return [_state_of(generator) for generator in (*_GLOBAL_GENERATORS, *others)]


@contextmanager
def random_state_kept(others: Sequence[Any] = ()) -> Iterator[None]:
    """Put the three global generators, and any others, back as they were when the block began."""
    states = random_states(others)
    try:
        yield
    finally:
        for generator, state in zip((*_GLOBAL_GENERATORS, *others), states, strict=True):
            _restore(generator, state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()  # which is far quicker to restore
    return state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)
