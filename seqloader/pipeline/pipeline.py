"""`Pipeline`: the stage functions as methods, so that a chain reads from left to right."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Self

import seqtools

from seqloader import stages
from seqloader.pipeline.describing import describe
from seqloader.pipeline.explaining import explain
from seqloader.pipeline.profiling import Profile, profile
from seqloader.pipeline.showing import show
from seqloader.sources.recognition import unwrapped
from seqloader.stages.arguments import check_callable, check_sequence, integer
from seqloader.stages.base import Stage
from seqloader.stages.prefetching import Passing, Prefetch
from seqloader.stages.tree import at_epoch, walk

Function = Callable[..., Any]

_FUNCTION_FIRST = (seqtools.smap, seqtools.starmap, stages.smap, stages.starmap)
_TAKE_A_LIST = (seqtools.collate, seqtools.concatenate)


class Pipeline(Passing):
    """An immutable, lazy sequence. Each method calls its namesake in `seqloader.stages`.

    >>> p = Pipeline(range(10)).map(lambda n: n * n).batch(4)
    >>> len(p), p[-1]
    (3, tensor([64, 81]))
    """

    label = ""

    def __init__(self, sequence: Any) -> None:
        check_sequence(sequence)
        self.sequence = unwrapped(sequence)

    def unwrapped(self) -> Any:
        return self.sequence

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        is_selection = isinstance(found, Stage) and any(source is self for source in found.sources)
        return Pipeline(found) if is_selection else found

    def map(self, function: Function) -> Pipeline:
        """Call `function` on each item."""
        return Pipeline(stages.smap(function, self))

    def starmap(self, function: Function) -> Pipeline:
        """Call `function` with each item's parts as its arguments."""
        return Pipeline(stages.starmap(function, self))

    def random_map(self, function: Function, *, seed: int = 0) -> Pipeline:
        """Call `function(item, random)`, with a numpy Generator set by seed, epoch and sample."""
        return Pipeline(stages.random_map(function, self, seed=seed))

    def gather(self, indexes: Any) -> Pipeline:
        """The items at these indices, or under this mask."""
        return Pipeline(stages.gather(self, indexes))

    def zip(self, *others: Any) -> Pipeline:
        """Tuples of each item with its counterparts in other sequences."""
        return Pipeline(stages.szip(self, *others))

    def concat(self, *others: Any) -> Pipeline:
        """These items, then those of other sequences."""
        return Pipeline(stages.concat(self, *others))

    def shuffle(self, *, seed: int = 0) -> Pipeline:
        """The items in an order that depends only on the seed and the epoch."""
        return Pipeline(stages.shuffle(self, seed=seed))

    def shard(self, num_shards: int, index: int) -> Pipeline:
        """Every `num_shards`-th item, from `index`."""
        return Pipeline(stages.shard(self, num_shards, index))

    def split(self, sizes: Iterable[float], *, seed: int = 0) -> list[Pipeline]:
        """Disjoint random parts, by fractions or by counts."""
        return [Pipeline(part) for part in stages.split(self, sizes, seed=seed)]

    def filter(self, predicate: Function, *, progress: bool = True) -> Pipeline:
        """The items that pass. It reads every item now, once, to build its index."""
        return Pipeline(stages.sfilter(predicate, self, progress=progress))

    def batch(
        self, size: int, *, drop_last: bool = False, collate_fn: Function | None = None
    ) -> Pipeline:
        """Groups of `size` items, stacked by `default_collate` unless you give a `collate_fn`."""
        return Pipeline(stages.batch(self, size, drop_last=drop_last, collate_fn=collate_fn))

    def prefetch(
        self,
        nworkers: int,
        method: Literal["sharedmem", "thread"] = "sharedmem",
        *,
        max_buffered: int | None = None,
        start_hook: Callable[[], object] | None = None,
    ) -> Pipeline:
        """The same items, computed ahead by workers when iterated."""
        return Pipeline(
            stages.prefetch(
                self, nworkers, method, max_buffered=max_buffered, start_hook=start_hook
            )
        )

    def tensors(self) -> Pipeline:
        """Each item with its numpy leaves as tensors."""
        return Pipeline(stages.tensors(self))

    def pin(self) -> Pipeline:
        """Each item with its tensors pinned, if there is an accelerator."""
        return Pipeline(stages.pin(self))

    def pipe(self, function: Function, /, *args: Any, **kwargs: Any) -> Pipeline:
        """Apply a function from sequence to sequence, such as any of seqtools'.

        The pipeline goes wherever you write `...`. Otherwise it is the first sequence that the
        function takes.

        >>> list(Pipeline("ab").pipe(seqtools.cycle, 3).pipe(seqtools.smap, str.upper))
        ['A', 'B', 'A']
        """
        check_callable("function", function)
        if any(each is ... for each in args):
            args = tuple(self if each is ... else each for each in args)
        elif function in _FUNCTION_FIRST:
            args = (*args[:1], self, *args[1:])
        elif function in _TAKE_A_LIST:
            args = ([self, *args],)
        else:
            args = (self, *args)
        return Pipeline(function(*args, **kwargs))

    def epoch(self, number: int) -> Pipeline:
        """The same pipeline with that epoch's order and randomness. A new one is at epoch 0."""
        return Pipeline(at_epoch(self.sequence, integer("number", number, 0)))

    def epochs(self, count: int) -> Iterator[Pipeline]:
        """Epochs 0 to `count - 1` in turn, which all run on the same workers."""
        return (self.epoch(number) for number in range(integer("count", count, 0)))

    def close(self) -> None:
        """Stop the workers of every prefetch in the chain. Iterating again starts new ones."""
        for stage in walk(self):
            if isinstance(stage, Prefetch):
                stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def describe(self, index: int = 0) -> str:
        """The structure, shapes, dtypes and bytes of one item."""
        return describe(self[index], index)

    def show(self, n: int = 8) -> Any:
        """Draw the first `n` images as a labelled grid, and return the matplotlib figure."""
        return show(self, integer("n", n, 1))

    def explain(self) -> str:
        """Which fast paths apply to this chain, and what switched the others off."""
        return explain(self)

    def profile(self, n: int = 20) -> Profile:
        """Time each stage over up to `n` items, in this process, and name the bottleneck."""
        return profile(self, integer("n", n, 1))
