"""Turning a loader's arguments into the executor that makes its batches.

Without a seed, batches stay with the workers that torch would give them to. With one, a map-style
batch is the same whoever makes it, which is what balancing, `"auto"` and a cluster rely on.
"""

from seqloader.loader import datapipes
from seqloader.loader.config import LoaderConfig
from seqloader.loader.survey import Survey
from seqloader.workers.executor import Executor, ExecutorSettings, PoolRegistry

# With "auto" or a cluster, a sampler that has to be pulled is pulled as for this many workers.
_AUTO_LOOKAHEAD = 16


def executor_for(
    survey: Survey, pools: PoolRegistry, base_seed: int, pipe_seed: int | None
) -> Executor:
    """What runs a loader's prefetch stage."""
    config = survey.config
    hook = config.worker_init_fn
    if config.is_datapipe:
        hook = datapipes.prepare_sharing(config, pipe_seed)
    settings = ExecutorSettings(
        num_workers=config.num_workers,
        depth=config.num_workers * (config.prefetch_factor or 0),
        threads=config.has_threads,
        persistent=config.persistent_workers,
        start_hook=hook,
        base_seed=base_seed,
        in_order=config.in_order or config.seed is not None,
        timeout=config.timeout,
        multiprocessing_context=config.multiprocessing_context,
        any_worker=config.suits_any_worker,
    )
    if config.is_auto and config.suits_any_worker:
        is_pulled = not survey.sampling.is_planned()
        lookahead = _AUTO_LOOKAHEAD * (config.prefetch_factor or 1) if is_pulled else None
        if config.cluster is None:
            return Executor(settings._replace(is_tuned=True, lookahead=lookahead), pools)
        if is_pulled:
            config.cluster.backend.check_sampler(config.index_sampler)
        depth = lookahead or config.prefetch_factor or 1
        settings = settings._replace(
            cluster=config.cluster, depth=depth, is_depth_per_worker=not is_pulled
        )
    return Executor(settings, pools)


def chosen_workers(config: LoaderConfig, pools: PoolRegistry) -> tuple[int, str]:
    """How many workers the loader uses now, and why if it has chosen that itself."""
    if not config.is_auto:
        return config.num_workers, ""
    if config.cluster is not None:
        return config.cluster.backend.count_workers(), "that is how many threads the cluster has"
    if not config.suits_any_worker:
        return config.num_workers, "this dataset's batches would depend on the number"
    return pools.tuner.count, pools.tuner.reason
