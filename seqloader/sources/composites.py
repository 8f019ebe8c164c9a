"""The four ways in which datasets are built from other datasets, whichever library built them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset


class Gathered(NamedTuple):
    """Item i is `source[indexes[i]]`."""

    source: Any
    indexes: Any


class Mapped(NamedTuple):
    """Item i is `function` of item i of each source."""

    function: Callable[..., Any]
    sources: Sequence[Any]
    name: Callable[[], str] | None = (
        None  # for errors, if `function` does not name its stage itself
    )


class Zipped(NamedTuple):
    """Item i is a tuple, or with `names` a dict, of item i of each source."""

    sources: Sequence[Any]
    names: Sequence[str] | None = None


class Joined(NamedTuple):
    """The sources one after another, each ending at its entry in `ends`."""

    sources: Sequence[Any]
    ends: Sequence[int]


Composite = Gathered | Mapped | Zipped | Joined


class Composed:
    """One of our own stages, which can say what it is made of."""

    def parts(self) -> Composite | None:
        return None


class Wrapper:
    """A sequence that only gives another one a face. Readers go straight to that other one."""

    _wrapped: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("__getitem__", "__getitems__", "__iter__", "__len__"):
            if name in vars(cls) and Wrapper not in cls.__bases__:
                raise TypeError(
                    f"{cls.__name__} cannot define {name}, as loaders and later stages would not "
                    "call it. Add a stage such as map(), or write a Dataset that holds a pipeline."
                )


def unwrapped(source: Any) -> Any:
    return source._wrapped if isinstance(source, Wrapper) else source


def reads_like(source: Any, cls: type) -> bool:
    """Whether `source` is a `cls` that has not changed how it is read."""
    if not isinstance(source, cls):
        return False
    for name in ("__getitem__", "__getitems__", "__len__"):
        method = getattr(source, name, None)
        if getattr(method, "__func__", method) is not getattr(cls, name, None):
            return False
    return True


COMPOSITE_DATASETS = TensorDataset, Subset, StackDataset, ConcatDataset


def dissect_dataset(source: Any) -> Composite | None:
    """The parts of one of torch's composite datasets, or None for anything else."""
    if reads_like(source, TensorDataset):
        return Zipped(source.tensors)
    if reads_like(source, Subset):
        return Gathered(source.dataset, source.indices)
    if reads_like(source, StackDataset):
        if isinstance(source.datasets, dict):
            return Zipped(list(source.datasets.values()), list(source.datasets))
        return Zipped(source.datasets)
    if reads_like(source, ConcatDataset):
        # Repeating `a += b` nests these deeper than a recursive walk could follow.
        sources, ends = source.datasets, source.cumulative_sizes
        while reads_like(first := sources[0], ConcatDataset) and len(first) == ends[0]:
            sources, ends = [*first.datasets, *sources[1:]], [*first.cumulative_sizes, *ends[1:]]
        return Joined(sources, ends)
    return None
