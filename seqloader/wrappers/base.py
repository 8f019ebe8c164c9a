"""What the wrappers share: standing in for the loader that they wrap."""

from collections.abc import Iterable
from typing import Any, Self

from seqloader.arguments import non_negative
from seqloader.pipeline.pipeline import Pipeline
from seqloader.stages.streamed import is_stateful
from seqloader.wrappers.replayed import Replayed, pass_epoch_on


class LoaderWrapper:
    """Its iterators do nothing until they are read, as Lightning makes one and throws it away."""

    def __init__(self, loader: Iterable[Any]) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ValueError(f"loader must be iterable, and a {type(loader).__name__} is not")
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


def end_epoch(batches: Any) -> bool:
    """Tell an iterator that it will be read no further, and return whether it took note."""
    return hasattr(batches, "_end_epoch") and bool(batches._end_epoch())


def start_epoch(batches: Any) -> None:
    """Tell an iterator to settle on its epoch now, rather than when it is first read."""
    if hasattr(batches, "_start_epoch"):
        batches._start_epoch()
