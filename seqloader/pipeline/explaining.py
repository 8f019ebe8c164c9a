"""Which fast paths a chain takes, and what keeps it from the others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from seqloader.batches.collate import follows_stock_rules, is_default_collate
from seqloader.batches.convert import why_not_pin
from seqloader.batches.pad_collate import PadCollate
from seqloader.reports import Report, name_of
from seqloader.sources.composites import Gathered, Joined, Mapped, Zipped, unwrapped
from seqloader.sources.recognition import dissect
from seqloader.sources.seqtools_views import iterates_its_sources
from seqloader.sources.take import as_table, reads_in_bulk
from seqloader.stages.base import Reordering, Stage
from seqloader.stages.batches import Batch
from seqloader.stages.fetching import Fetcher
from seqloader.stages.prefetching import Prefetch
from seqloader.stages.tree import in_reading_order, label_of, sources_of, walk

Finding = tuple[str, bool, str]  # a fast path, whether it applies, and why

NO_WORKERS_NEEDED = "none start, as these arrays in memory are quicker to copy than to send"


def explain(chain: Any) -> Report:
    stages = [stage for _, stage in in_reading_order(chain)]
    findings: list[Finding] = []
    for stage in stages:
        if isinstance(stage, Batch):
            findings.append(by_column(stage.fetcher))
        elif isinstance(stage, Prefetch):
            findings += _prefetching(stage, chain)
        elif label_of(stage) == "pin":
            findings.append(pinning())
    if not any(isinstance(stage, Batch) for stage in stages):
        findings.append(("read by column", False, "there is no batch stage"))
    if not any(isinstance(stage, Prefetch) for stage in stages):
        findings.append(("workers", False, "there is no prefetch stage"))
    return as_report(findings)


def as_report(findings: list[Finding]) -> Report:
    rows = [(name, "on" if applies else "off", why) for name, applies, why in findings]
    return Report("Fast paths", ["path", "", "why"], rows)


def by_column(fetcher: Fetcher) -> Finding:
    name = "read by column"
    if fetcher.table is not None:
        return name, True, "the data is arrays, so a batch is one copy per column"
    if not fetcher.batched:
        return name, False, "batch_size is None"
    if as_table(fetcher.dataset) is not None:
        return name, False, f"collate_fn is {name_of(fetcher.collate_fn)}, not the default"
    return name, False, _obstacle(fetcher.dataset)


def into_slot(collate: Any) -> Finding:
    name = "stack into shared memory"
    if not (is_default_collate(collate) or type(collate) is PadCollate):
        return name, False, f"what {name_of(collate)} returns has to be copied there"
    if not follows_stock_rules([torch.Tensor, np.ndarray]):
        return name, False, "another collate is registered for tensors or arrays"
    return name, True, "each sample is copied once"


def pinning() -> Finding:
    obstacle = why_not_pin()
    return "pinned memory", obstacle is None, obstacle or "there is an accelerator"


def _prefetching(stage: Prefetch, chain: Any) -> Iterator[Finding]:
    nworkers, method = stage.settings[:2]
    outer = _indexer_of(stage, chain, whole=True)
    if not stage.needs_workers():
        yield "workers", False, NO_WORKERS_NEEDED if nworkers else "nworkers is 0"
    elif outer is not None:
        yield "workers", False, f"the later {label_of(outer)} indexes {stage.label} item by item"
    else:
        yield "workers", True, f"{nworkers} {'threads' if method == 'thread' else 'processes'}"
        if method == "sharedmem" and isinstance(stage.sequence, Batch):
            yield into_slot(stage.sequence.collate_fn)
        elif method == "sharedmem":
            why = f"the stage before the prefetch is {label_of(stage.sequence)}, not a batch"
            yield "stack into shared memory", False, why


def _indexer_of(stage: Prefetch, outer: Any, whole: bool) -> Any:
    """The later stage, if any, that keeps `stage` from reading ahead when `outer` is iterated."""
    outer = unwrapped(outer)
    if outer is stage:
        return None
    if isinstance(outer, Prefetch) and outer.needs_workers():
        return outer
    if not isinstance(outer, Stage) and not (whole and iterates_its_sources(outer)):
        return outer
    inner = next(each for each in sources_of(outer) if any(part is stage for part in walk(each)))
    return _indexer_of(stage, inner, whole and not isinstance(outer, Reordering))


def _obstacle(source: Any) -> str:
    """The first thing, in reading order, that keeps `source` from being a table."""
    source = unwrapped(source)
    label, parts = label_of(source), dissect(source)
    if isinstance(parts, Gathered | Zipped | Joined | Mapped):
        for inner in sources_of(source):
            if as_table(inner) is None:
                return _obstacle(inner)
    if isinstance(parts, Mapped):
        return f"{label} runs on each sample"
    if isinstance(parts, Joined):
        return f"the parts of {label} differ in structure, shape or dtype"
    if not follows_stock_rules([torch.Tensor, np.ndarray, tuple, dict]):
        return "another collate is registered for tensors, arrays, tuples or dicts"
    if parts is not None or isinstance(source, np.ndarray | torch.Tensor):
        return f"{label} is empty, needs gradients, or is not plain numbers in CPU memory"
    if reads_in_bulk(source):
        return f"{label} has a batched read of its own, which is used"
    return f"{label} is not an array, so its __getitem__ runs for each sample"
