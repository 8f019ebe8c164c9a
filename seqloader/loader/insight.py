"""`explain()` and `profile()` for a loader."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from seqloader.arguments import integer
from seqloader.compat import torch_internals
from seqloader.loader.chain import skips_workers
from seqloader.loader.recipes import MapRecipe, StreamRecipe, recipe_for
from seqloader.loader.trials import become_worker, in_a_fork
from seqloader.pipeline import explaining
from seqloader.pipeline.explaining import Finding
from seqloader.pipeline.profiling import Clock, Profile, instrument, measure
from seqloader.reports import Report, name_of
from seqloader.samplers.stock import next_plan, unshuffled_plan
from seqloader.stages.base import reads_ahead
from seqloader.stages.batches import Batch
from seqloader.stages.streamed import StreamStart
from seqloader.stages.tree import label_of, walk
from seqloader.workers.jobs import WorkerContext

if TYPE_CHECKING:
    from seqloader.loader.dataloader import DataLoader


def explain_loader(loader: "DataLoader[Any]") -> Report:
    return explaining.as_report(list(_findings(loader, recipe_for(loader))))


def _findings(loader: "DataLoader[Any]", recipe: MapRecipe | StreamRecipe) -> Iterator[Finding]:
    if isinstance(recipe, MapRecipe):
        yield _order(loader, recipe)
        inner = [part for part in walk(recipe.dataset) if isinstance(part, Batch)]
        for fetcher in [batch.fetcher for batch in inner] or [recipe.fetcher(0)]:
            yield explaining.by_column(fetcher)
        if reads_ahead(recipe.dataset):
            yield "the dataset's prefetch", False, "a loader indexes its dataset; use num_workers"
    else:
        yield "read by column", False, "the dataset is iterable"
    if not loader.num_workers:
        yield "workers", False, "num_workers is 0"
    elif skips_workers(loader, recipe):
        yield "workers", False, explaining.NO_WORKERS_NEEDED
    else:
        kind = "threads" if loader.worker_method == "thread" else "processes"
        needless = isinstance(recipe, MapRecipe) and recipe.fetcher(0).is_trivial()
        remark = ", which only worker_init_fn makes necessary" if needless else ""
        yield "workers", True, f"{loader.num_workers} {kind}{remark}"
        kept = loader.persistent_workers
        yield "workers kept between epochs", kept, f"persistent_workers is {kept}"
        if kind == "processes":
            yield explaining.into_slot(loader.collate_fn)
    if loader.pin_memory:
        yield explaining.pinning()


def _order(loader: "DataLoader[Any]", recipe: MapRecipe) -> Finding:
    sampler = torch_internals.index_sampler(loader)
    if unshuffled_plan(sampler, recipe.batched) is not None:
        return "order as one array", True, "the sampler decides a whole epoch at once"
    name = type(loader.sampler if loader.batch_size or not recipe.batched else sampler).__name__
    return "order as one array", False, f"{name} has to be pulled index by index"


def profile_loader(loader: "DataLoader[Any]", count: int) -> Profile:
    return in_a_fork(partial(_profile, loader, integer("n", count, 1)))


def _profile(loader: "DataLoader[Any]", count: int) -> Profile:
    recipe = recipe_for(loader)
    workers = 0 if skips_workers(loader, recipe) else loader.num_workers
    if workers and loader.worker_method != "thread":
        become_worker(loader, 0, workers, base_seed=0)
    elif workers and loader.worker_init_fn is not None:
        loader.worker_init_fn(0)
    workers = max(1, workers)
    label, inner = f"collate({name_of(loader.collate_fn)})", []
    sampling = Clock("sampler")
    if isinstance(recipe, StreamRecipe):
        inner = [Clock(label_of(recipe.dataset), workers=workers)]
        batches = replace(recipe, dataset=_TimedStream(recipe.dataset, inner[0]))(StreamStart())
        requests = iter(batches.requests())
    else:
        if recipe.fetcher(0).table is None:
            dataset, clock = instrument(recipe.dataset, workers)
            recipe, inner = replace(recipe, dataset=dataset), [clock]
        else:
            label = f"{label_of(recipe.dataset)}, by column"
        sampler = torch_internals.index_sampler(loader)
        plan = next_plan(sampler, recipe.batched)
        batches = recipe((plan, 0))
        requests = iter(sampler) if plan is None else plan.batch_numbers()
    making = Clock(label, inner, workers)
    batches.begin(WorkerContext())

    def make_batches() -> Iterator[Any]:
        try:
            while True:
                yield making.time(batches.compute, sampling.time(next, requests), WorkerContext())
        except StopIteration:
            return

    return measure([sampling, making], make_batches(), count, "batch")


class _TimedStream:
    def __init__(self, dataset: Any, clock: Clock) -> None:
        self._samples = iter(dataset)
        self._clock = clock

    def __iter__(self) -> "_TimedStream":
        return self

    def __next__(self) -> Any:
        return self._clock.time(next, self._samples)
