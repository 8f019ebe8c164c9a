"""The base of the wrappers, which behave like the loader that they wrap."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Self

from torch.utils.data import BatchSampler, DataLoader

from seqloader.base.arguments import non_negative
from seqloader.base.messages import type_name
from seqloader.base.stored import stored_as
from seqloader.compat.loaders import upgraded_wrapper
from seqloader.loader.position import Clock, EpochIterator, Resumable, State, take_outside_epoch
from seqloader.reading.composites import Wrapper
from seqloader.samplers.layers import is_stateful, layers_of
from seqloader.samplers.ranks import world_size_and_rank
from seqloader.wrappers.replayed import Replayed, pass_epoch_on

# Accelerate asks a loader for this before it replaces it, and leaves it alone if it is true.
IS_PREPARED = "_is_accelerate_prepared"
# What Lightning passes when it builds a loader again around another sampler.
_SAMPLING = {"sampler", "batch_sampler", "shuffle", "batch_size", "drop_last"}
_SAMPLING |= {"dataset", "multiprocessing_context"}


class LoaderWrapper(Resumable):
    """An iterable around a loader, whose other attributes it reads and writes.

    Around a `DataLoader` it passes for one, since frameworks share out nothing else. Its iterators
    do nothing until they are read, as Lightning makes one and throws it away.
    """

    _SETTINGS: ClassVar[tuple[str, ...]] = ()  # the public attributes that are the wrapper's own
    # The private attributes that `_reset` makes anew, and that a copy or a pickle leaves out.
    _RUNTIME: ClassVar[tuple[str, ...]] = ("_source", "_clock")

    def __init__(self, loader: Iterable[Any], **sampling: Any) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ValueError(f"loader must be iterable, and a {type_name(loader)} is not")
        if isinstance(loader, Mapping):
            raise ValueError(f"A {type_name(loader)} would give only its keys. Wrap each loader.")
        if sampling and not ("sampler" in sampling and sampling.keys() <= _SAMPLING):
            raise TypeError(f"{type(self).__name__}() has no argument {next(iter(sampling))!r}")
        if sampling:
            loader = _resampled(loader, sampling["sampler"], sampling.get("batch_sampler"))
        self._wrap(loader)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_loader = isinstance(vars(self).get("loader"), DataLoader)
        return passing_for(DataLoader, type(self)) if is_loader else type(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new, (type(self),), self.__getstate__()  # pickle's own would go by `__class__`

    def __getattr__(self, name: str) -> Any:
        loader = vars(self).get("loader")  # while a wrapper is being unpickled, it has none yet
        if name == IS_PREPARED and isinstance(loader, DataLoader):
            return _keep_from_accelerate(self)
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if not name.startswith("_") and hasattr(loader, name):
            if not isinstance(loader, Wrapper):
                return getattr(loader, name)
            message += ". The pipeline's is left out, as its result would not be wrapped."
        raise AttributeError(message, name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        loader, cls = vars(self).get("loader"), type(self)
        is_own = name.startswith("_") or name in ("loader", *self._SETTINGS) or hasattr(cls, name)
        # A subclass is free to use the loader's names, but for the one that frameworks assign to.
        is_own |= "_SETTINGS" not in vars(cls) and name != "worker_init_fn"
        if is_own or isinstance(loader, Wrapper) or not hasattr(loader, name):
            super().__setattr__(name, value)
        else:
            setattr(loader, name, value)

    def __bool__(self) -> bool:
        return bool(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, also for the loader or its sampler."""
        pass_epoch_on(self._source, non_negative("epoch", epoch))

    def samples_at(self, step: int, *, epoch: int | None = None, **options: Any) -> Any:
        """The loader's `samples_at`, by default in our epoch, of which it may be ahead."""
        if epoch is None and options.get("state") is None:
            epoch = self.epoch
        return self.loader.samples_at(step, epoch=epoch, **options)

    def close(self) -> None:
        """Stop reading, and close the loader if it can be closed."""
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> State:
        """The arguments, a subclass's attributes, and our position as plain data."""
        kept = {name: value for name, value in vars(self).items() if name not in self._RUNTIME}
        return kept | {"_seqloader": self._saved()}

    def __setstate__(self, state: State) -> None:
        vars(self).update(upgraded_wrapper(state))
        self._reset()
        self._restore(vars(self).pop("_seqloader"))

    @property
    def _epoch_clock(self) -> Clock:
        return self._clock

    def _take_outside_epoch(self) -> int | None:
        return take_outside_epoch(self._source)

    def _wrap(self, loader: Any) -> None:
        """Take a loader, of which nothing has been read."""
        self.loader: Any = loader
        self._reset()
        if isinstance(loader, DataLoader):
            vars(self)["dataset"] = loader.dataset  # Lightning builds it again from its `vars`

    def _reset(self) -> None:
        self._source: Any = self.loader if is_stateful(self.loader) else Replayed(self.loader)
        self._clock = Clock()

    def _saved(self) -> State:
        is_replayed = self._source is not self.loader
        return {"replayed": self._source.clock.saved() if is_replayed else None}

    def _restore(self, saved: State) -> None:
        if saved["replayed"] is not None:
            self._source.clock.restore(saved["replayed"])

    def _count_in_steps(self, batches_per_step: int) -> None:
        """Allow for a framework that takes that many batches for each step."""


def start(batches: Iterator[Any]) -> Iterator[Any]:
    """Have an iterator begin its epoch now, rather than when it is first read."""
    if isinstance(batches, EpochIterator):
        batches.start()
    return batches


def finish(batches: Iterator[Any]) -> bool:
    """Tell an iterator that it will be read no further, and return whether its epoch has ended."""
    return isinstance(batches, EpochIterator) and batches.finish()


def innermost(loader: Any) -> Any:
    """The loader inside any wrappers."""
    return innermost(loader.loader) if isinstance(loader, LoaderWrapper) else loader


def rewrapped(wrapped: Any, loader: Any, batches_per_step: int = 1) -> Any:
    """`loader`, inside copies of the wrappers that `wrapped` has."""
    if not isinstance(wrapped, LoaderWrapper):
        return loader
    clone = copy.copy(wrapped)
    clone._wrap(rewrapped(wrapped.loader, loader, batches_per_step))
    clone._count_in_steps(batches_per_step)
    return clone


def passing_for(base: type, cls: type) -> type:
    """A `__class__` for instances of `cls`, by which `isinstance` takes them for `base`."""
    return joined(cls.__name__, cls, base)


@cache
def joined(name: str, *bases: type) -> type:
    """The one class of that name with those bases."""
    return type(name, bases, {"__module__": bases[0].__module__})


def _resampled(wrapped: Any, sampler: Any, batch_sampler: Any) -> Any:
    """A copy of a loader and its wrappers, with another sampler or batch sampler."""
    loader = copy.copy(innermost(wrapped))
    if sampler is not None:
        vars(loader)["sampler"] = sampler
        if (old := loader.batch_sampler) is not None:
            batch_sampler = BatchSampler(sampler, old.batch_size, old.drop_last)
    if batch_sampler is not None:
        vars(loader)["batch_sampler"] = batch_sampler
    vars(loader)["_iterator"] = None
    return rewrapped(wrapped, loader)


def _keep_from_accelerate(wrapper: LoaderWrapper) -> bool:
    """Say that it is prepared already, or Accelerate would build a loader without the wrapper."""
    loader = innermost(wrapper)
    has_share = hasattr(loader, "base_dataloader") or any(each.share for each in layers_of(loader))
    if world_size_and_rank()[0] > 1 and not has_share:
        raise ValueError(
            f"This Accelerator cannot share out a {type(wrapper).__name__}, so all ranks would "
            "get the same samples. Call seqloader.adopt(accelerator) before prepare()."
        )
    return True


@stored_as("new_wrapper")
def _new(cls: Any) -> Any:
    return cls.__new__(cls)
