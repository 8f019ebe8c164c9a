"""A faster drop-in DataLoader for PyTorch, made of lazy seqtools stages.

The names in `__all__` are the whole public interface. The submodules are private.
"""

from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory
from seqloader.batches.padding import PadCollate
from seqloader.loader.dataloader import DataLoader
from seqloader.loader.frameworks import adopt
from seqloader.sources.take import take

__all__ = [
    "DataLoader",
    "PadCollate",
    "adopt",
    "default_collate",
    "into_tensors",
    "pin_memory",
    "take",
]
