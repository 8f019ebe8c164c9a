"""The samplers of Accelerate, Lightning and transformers, described as layers.

It is imported when one of their objects turns up in a loader. The classes are known by name, as
Lightning comes as several packages and a program seldom has all three frameworks.
"""

from typing import Any

from torch.utils.data import IterableDataset, Sampler

from seqloader.loader.survey import is_filtered_by_rank
from seqloader.samplers.layers import Dealing, Layer, layer_of

_FRAMEWORKS = ("accelerate.", "lightning", "transformers.")


@layer_of.register(Sampler)
def _layer_of_frameworks(sampler: Any) -> Layer:
    layer, cls = layer_of.dispatch(object)(sampler), type(sampler)
    match cls.__name__ if cls.__module__.startswith(_FRAMEWORKS) else None:
        case "SkipBatchSampler":
            return layer._replace(skips=sampler.skip_batches)
        case "BatchSamplerShard":
            ranks = sampler.num_processes, sampler.process_index
            dealing = Dealing(*ranks, sampler.split_batches, sampler.even_batches)
            return layer._replace(dealing=dealing)
        case "SeedableRandomSampler":
            return layer._replace(permutation_seed=sampler.initial_seed)
        case "DistributedSamplerWrapper":
            return layer._replace(inner=sampler.dataset._sampler, shares_inner=True)
        case "LengthGroupedSampler" | "DistributedLengthGroupedSampler":
            return layer._replace(goes_by_length=True)
    return layer


@is_filtered_by_rank.register(IterableDataset)
def _is_accelerates_shard(stream: IterableDataset[Any]) -> bool:
    cls = type(stream)
    return cls.__name__ == "IterableDatasetShard" and cls.__module__.startswith("accelerate.")
