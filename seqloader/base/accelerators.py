"""The accelerator and the threads that use it, on each version of torch.

`torch.accelerator` is recent, and older versions have a module for each kind of device. Every use
of either is here, so that pinning and `DevicePrefetch` need not know the difference.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
# torch 2.6 has part of `torch.accelerator`, but its loader does not use it yet.
_HAS_API = _VERSION >= (2, 7)
WARNS_IF_NOT_PINNING = _HAS_API
IGNORES_PIN_MEMORY_DEVICE = _VERSION >= (2, 9)


def available() -> torch.device | None:
    """The kind of accelerator that this process can use, if any."""
    if _HAS_API:
        return torch.accelerator.current_accelerator(check_available=True)
    for kind in ("cuda", "xpu", torch._C._get_privateuse1_backend_name(), "mps"):
        module = torch.backends.mps if kind == "mps" else getattr(torch, kind, None)
        if module is not None and module.is_available():
            return torch.device(kind)
    return None


def count(kind: str) -> int:
    """How many devices of a kind, such as "cuda", this process can use."""
    accelerator = available()
    if accelerator is None or accelerator.type != kind:
        return 0
    if _HAS_API:
        return torch.accelerator.device_count()
    return 1 if kind == "mps" else int(getattr(torch, kind).device_count())


def why_not_pin() -> str | None:
    """What keeps this machine from pinning memory, in the words of torch's own warning."""
    accelerator = available()
    if accelerator is None:
        return "no accelerator is found"
    return "not supported on MPS" if accelerator.type == "mps" else None


def loader_pins(pin_memory_device: str) -> bool:
    """Whether torch's loader would pin. Before 2.7, it did so unasked only for CUDA."""
    if why_not_pin():
        return False
    return _HAS_API or bool(pin_memory_device) or torch.cuda.is_available()


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor in pinned memory. Old versions have to be told of any device but CUDA."""
    accelerator = None if _HAS_API else available()
    if accelerator is None or accelerator.type == "cuda":
        return tensor.pin_memory()
    return tensor.pin_memory(accelerator.type)


def device_for_pinning() -> Callable[[], object]:
    """A function that gives the thread that calls it the current device of this one."""
    if _HAS_API:
        return partial(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    accelerator = available()
    assert accelerator is not None
    return device_for_reading(accelerator)


def device_for_reading(target: torch.device) -> Callable[[], object]:
    """The same for a thread that works for `target`. For the CPU, it initialises no device."""
    if target.type in ("cpu", "meta"):
        module: Any = torch.cuda if torch.cuda.is_initialized() else None
    else:
        module = getattr(torch, target.type, None)
    if not (hasattr(module, "current_device") and hasattr(module, "set_device")):
        return lambda: None
    return partial(_set_device, module, module.current_device())


def _set_device(module: Any, index: int) -> None:
    # Setting even the current device creates a context on it, which the program may never use.
    if module.current_device() != index:
        module.set_device(index)


def use_one_core() -> None:
    """Keep this thread's tensor operations off the other cores.

    `torch.set_num_threads` would also set the count of each thread that starts later, so it serves
    only where OpenMP's own function cannot be found.
    """
    torch.get_num_threads()  # a thread's first call gives it the process's count
    try:
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
    except (AttributeError, OSError):
        torch.set_num_threads(1)
