"""What the wrappers share: standing in for the loader that they wrap."""

from collections.abc import Iterable
from typing import Any, Self

from seqloader.stages.streamed import is_stateful
from seqloader.wrappers.replayed import Replayed


class LoaderWrapper:
    def __init__(self, loader: Iterable[Any]) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ValueError(f"loader must be iterable, and a {type(loader).__name__} is not")
        self.loader: Any = loader
        self._source: Any = loader if is_stateful(loader) else Replayed(loader)

    def __getattr__(self, name: str) -> Any:
        # While a wrapper is being unpickled, it has no loader yet.
        if not name.startswith("_") and hasattr(vars(self).get("loader"), name):
            return getattr(self.loader, name)
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        raise AttributeError(message, name=name, obj=self)

    def close(self) -> None:
        """Stop reading, and close the loader if it can be closed."""
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def is_count(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= 1


def end_epoch(batches: Any) -> bool:
    """Tell an iterator that it will be read no further. False if it is not one that listens."""
    if hasattr(batches, "_end_epoch"):
        return batches._end_epoch() is not False
    return False
