"""Random generators: seeding them, and saving and restoring their states.

Python, numpy and torch each have a global generator and classes of their own, all with different
methods. The functions here treat them alike. The global ones are shared by all the threads of a
process, which is why only the training loop's thread may seed them.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data.graph_settings import apply_random_seed

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_NUMPY: Any = np.random  # whose stubs lack some of its functions
GLOBAL_GENERATORS: dict[str, Any] = {
    "python": random,
    "numpy": np.random,
    "torch": torch.default_generator,
}


def draw_seed(generator: torch.Generator | None) -> int:
    """One draw of the kind that torch's loader makes, from the global generator by default."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def seed_worker(base_seed: int, worker: int) -> int:
    """Seed the global generators as torch does, and return the seed for `get_worker_info()`."""
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    return seed


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state."""
    return is_generator_class(type(value))


def is_generator_class(cls: type) -> bool:
    return issubclass(cls, _GENERATOR_TYPES) and not issubclass(cls, random.SystemRandom)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed any kind of generator with 63 bits. numpy's old kind takes only the upper half."""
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
    restores = list(save_globals())
    restores += [partial(restore_state, each, state_of(each)) for each in others]
    try:
        yield
    finally:
        for restore in restores:
            restore()


def save_globals() -> tuple[Callable[[], object], ...]:
    """A function for each global generator that puts it back as it is now."""
    generator = torch.default_generator
    return (
        partial(random.setstate, random.getstate()),
        partial(_restore_numpy, _NUMPY.get_bit_generator(), np.random.get_state(legacy=False)),
        partial(generator.set_state, generator.get_state()),
    )


def _restore_numpy(bits: np.random.BitGenerator, state: dict[str, Any]) -> None:
    if _NUMPY.get_bit_generator() is not bits:
        _NUMPY.set_bit_generator(bits)
    np.random.set_state(_listed(state))


def global_states() -> list[Any]:
    """The state of each global generator, for telling whether something has drawn from it."""
    return list(map(state_of, GLOBAL_GENERATORS.values()))


def state_of(generator: Any) -> Any:
    """A generator's state, as plain data that `==` can compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    return _listed(
        generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    )


def restore_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `state_of` returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _listed(state: Any) -> Any:
    """A numpy state with lists for its arrays, which numpy also restores far more quickly."""
    if isinstance(state, dict):
        return {name: _listed(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


class BackgroundThread(threading.Thread):
    """One of our threads. It runs beside the training loop, whose generators it must not touch."""


def is_beside_the_loop() -> bool:
    """Whether this is such a thread. In a forked worker it is the main one, whatever its class."""
    thread = threading.current_thread()
    return isinstance(thread, BackgroundThread) and thread is not threading.main_thread()


def may_seed_generators(owner: threading.Thread) -> bool:
    """Whether this thread owns the global generators, so that nobody draws meanwhile."""
    thread = threading.current_thread()
    return thread is owner and not isinstance(thread, BackgroundThread)
