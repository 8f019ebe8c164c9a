"""A faster drop-in DataLoader for PyTorch, made of lazy seqtools stages.

The names in `__all__` and in `stages.__all__` are the whole public interface.
"""

from seqloader import stages
from seqloader.batches.collate import default_collate
from seqloader.batches.convert import into_tensors, pin_memory
from seqloader.batches.padding import PadCollate
from seqloader.loader.dataloader import DataLoader
from seqloader.loader.diagnosis import diagnose
from seqloader.loader.frameworks import adopt
from seqloader.pipeline.pipeline import Pipeline, mix, prefetch
from seqloader.sources.take import take

__all__ = [
    "DataLoader",
    "PadCollate",
    "Pipeline",
    "adopt",
    "default_collate",
    "diagnose",
    "into_tensors",
    "mix",
    "pin_memory",
    "prefetch",
    "stages",
    "take",
]
