"""Seeding random generators, and putting them back as they were."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data.graph_settings import apply_random_seed

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBAL_GENERATORS: dict[str, Any] = {
    "python": random,
    "numpy": np.random,
    "torch": torch.default_generator,
}


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed the global generators as torch does, and return the seed for `get_worker_info()`."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed


def is_generator(value: Any) -> bool:
    """Whether it is a random generator with a state."""
    return issubclass(type(value), _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)  # `torch.manual_seed` is slow, and seeds CUDA too
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if hasattr(generator, "getstate") else seed >> 32)


def seed_datapipe(pipe: Any, seed: int) -> None:
    """Seed the shuffles of a DataPipe, which all its workers and ranks must agree on."""
    apply_random_seed(pipe, torch.Generator().manual_seed(seed))


@contextmanager
def random_state_kept(others: Sequence[Any] = ()) -> Iterator[None]:
    """Put the three global generators, and any others, back as they were when the block began."""
    states = [(each, state_of(each)) for each in (*GLOBAL_GENERATORS.values(), *others)]
    try:
        yield
    finally:
        for generator, state in states:
            restore_state(generator, state)


def state_of(generator: Any) -> Any:
    """As plain data that `==` can compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    return _listed(
        generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    )


def restore_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _listed(state: Any) -> Any:
    """numpy also restores a list far more quickly than an array."""
    if isinstance(state, dict):
        return {name: _listed(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
