"""The base of the wrappers, which behave like the loader that they wrap."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from seqloader.arguments import non_negative
from seqloader.loader.position import EpochIterator
from seqloader.reports import type_name
from seqloader.stages.pipeline import Pipeline
from seqloader.stages.streamed import is_stateful
from seqloader.wrappers.replayed import Replayed, pass_epoch_on


class LoaderWrapper:
    """An iterable around a loader, whose other attributes it passes on.

    Its iterators do nothing until they are read, as Lightning makes one and throws it away.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ValueError(f"loader must be iterable, and a {type_name(loader)} is not")
        self.loader: Any = loader
        self._source: Any = loader if is_stateful(loader) else Replayed(loader)

    def __getattr__(self, name: str) -> Any:
        loader = vars(self).get("loader")  # while a wrapper is being unpickled, it has none yet
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if not name.startswith("_") and hasattr(loader, name):
            if not isinstance(loader, Pipeline):
                return getattr(loader, name)
            message += ". The pipeline's is left out, as its result would not be wrapped."
        raise AttributeError(message, name=name, obj=self)

    def __bool__(self) -> bool:
        return bool(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, also for the loader or its sampler."""
        pass_epoch_on(self._source, non_negative("epoch", epoch))

    def close(self) -> None:
        """Stop reading, and close the loader if it can be closed."""
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def start(batches: Iterator[Any]) -> Iterator[Any]:
    """Have an iterator begin its epoch now, rather than when it is first read."""
    if isinstance(batches, EpochIterator):
        batches.start()
    return batches


def finish(batches: Iterator[Any]) -> bool:
    """Tell an iterator that it will be read no further, and return whether its epoch has ended."""
    return isinstance(batches, EpochIterator) and batches.finish()
