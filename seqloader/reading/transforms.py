"""Transforms by the batch: what a batched form is, and how one is found and run.

A transform's batched form is a list of `Step`s on numpy arrays, and a `Program` runs some in turn,
on pieces of the batch that fit the processor's cache. Steps do a library's operations in its own
order, as a division and a multiplication by the inverse round differently.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, singledispatch
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from seqloader.base.dispatch import extension_point, import_plugin
from seqloader.base.generators import global_states, random_state_kept
from seqloader.base.messages import name_of
from seqloader.base.torch_internals import is_plain_call
from seqloader.batches.collate import default_collate
from seqloader.batches.memory import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Memory,
    integers_like,
    is_dense,
)
from seqloader.reading.tables import OBJECTS, Column, Drawn, NotATable

# A batch goes through the steps in pieces of about this size, which stay in the processor's cache.
_PIECE_BYTES = 1 << 19


class Step(NamedTuple):
    """One operation on a batch of a column.

    `apply(batch, drawn, out)` returns the result, which may be a view of `batch`. It is written
    to `out` if there is one and the step can use it.
    """

    column: Column  # what a row is afterwards
    apply: Callable[[NDArray[Any], Any, NDArray[Any] | None], NDArray[Any]]
    ranges: tuple[int, ...] = ()  # of the random integers that it needs for each row
    in_place: bool = False  # whether it has no use for `out`, as it changes a writable `batch`
    moves_pixels: bool = False  # for a large image, PIL does that faster than numpy
    is_pointwise: bool = False  # whether it always does the same to each value of a channel
    joined: "Callable[[Step], Step | None] | None" = None  # this and a pointwise one, as one step


def unchanged(batch: NDArray[Any], drawn: Any, out: Any) -> NDArray[Any]:
    """What a step applies if it changes only the type of the rows. A program leaves it out."""
    return batch


@extension_point
@singledispatch
def transform_batch(transform: Any, batch: Any) -> Any:
    """Apply a transform to each row of a tensor or an array, and stack the results.

    Register a faster way for a class of your own, and loaders and pipelines will call it once for
    each batch. It must give exactly what the transform gives each row, and draw no random numbers.

    >>> class Negate:
    ...     def __call__(self, image):
    ...         return -image
    >>> @transform_batch.register(Negate)
    ... def negate_batch(transform, images):
    ...     return -images
    >>> transform_batch(Negate(), torch.ones(2, 1)).tolist()
    [[-1.0], [-1.0]]
    """
    return default_collate([transform(row) for row in batch])


@singledispatch
def batched_form(transform: Any, column: Column) -> list[Step]:
    """The steps that do to a batch of `column` exactly what `transform` does to each row.

    It raises `NotATable` if there are none for rows of that kind.
    """
    handler = partial(transform_batch.dispatch(type(transform)), transform)
    if column.dtype is OBJECTS or not issubclass(column.row_type, torch.Tensor | np.ndarray):
        raise NotATable(f"{name_of(transform)} is not given tensors or arrays")
    return [opaque_step(handler, column, name_of(transform))]


@singledispatch
def why_unknown(transform: object) -> str | None:
    """Why a transform has to run on each sample, or None if it has a batched form."""
    return None if is_users(transform) else f"{name_of(transform)} runs on each sample"


@singledispatch
def parts_of(transform: object) -> Sequence[Any] | None:
    """The transforms that one applies in turn, if that is all that it does, as `Compose` does."""
    return None


@singledispatch
def finds_its_image(transform: object) -> bool:
    """Whether a transform takes a whole sample, and changes only the image that comes first."""
    return False


@singledispatch
def as_row(value: Any) -> tuple[Column, NDArray[Any]] | None:
    """A value as one row of a column, or None if it is not one that steps can take."""
    if type(value) is np.ndarray and value.dtype in TORCH_DTYPES and value.ndim:
        return Column(np.ndarray, value.shape, value.dtype), value
    return None


@as_row.register(torch.Tensor)
def _tensor_as_row(tensor: torch.Tensor) -> tuple[Column, NDArray[Any]] | None:
    is_plain = type(tensor) is torch.Tensor and is_dense(tensor) and not tensor.requires_grad
    if not (is_plain and tensor.ndim):
        return None
    view_dtype = None if tensor.dtype in NUMPY_DTYPES else tensor.dtype
    array = (tensor.view(integers_like(view_dtype)) if view_dtype else tensor).numpy(force=True)
    return Column(torch.Tensor, array.shape, array.dtype, view_dtype), array


def is_users(transform: object) -> bool:
    """Whether a user has registered a batched form for exactly its class."""
    has_hook = isinstance(transform, torch.nn.Module) and not is_plain_call(transform)
    return type(transform) in transform_batch.registry and not has_hook


def opaque_step(function: Callable[[Any], Any], column: Column, name: str) -> Step:
    """A step that calls a function on the batch, as a tensor unless the rows are numpy's."""

    def call(batch: NDArray[Any]) -> tuple[Column, NDArray[Any]]:
        given: Any = np.require(batch, requirements=["C", "W"])
        if column.row_type is not np.ndarray:
            given = torch.from_numpy(given)
            given = given.view(column.view_dtype) if column.view_dtype else given
        found = as_row(function(given))
        if found is None or len(found[1]) != len(batch):
            raise NotATable(
                f"the batched form of {name} gives no tensor with a row for each sample"
            )
        return found

    with random_state_kept():
        before = global_states()
        try:
            whole, _ = call(np.ones((2, *column.row_shape), column.dtype))
        except NotATable:
            raise
        except Exception as error:
            raise NotATable(f"the batched form of {name} raised {error!r}") from None
        if global_states() != before:
            raise NotATable(f"the batched form of {name} draws random numbers")
    result = replace(whole, row_shape=whole.row_shape[1:])

    def apply(batch: NDArray[Any], drawn: Any, out: Any) -> NDArray[Any]:
        try:
            found, array = call(batch)
        except NotATable:
            raise
        except Exception as error:
            raise NotATable.after(f"the batched form of {name}", error) from error
        if found != replace(result, row_shape=(len(batch), *result.row_shape)):
            raise NotATable(
                f"the batched form of {name} has changed the shape or dtype that it gives"
            )
        return array

    return Step(result, apply)


def flattened(transform: object) -> tuple[list[Any], list[Any]]:
    """The single transforms that one consists of, and the containers that hold them."""
    import_plugin(type(transform))
    if (parts := parts_of(transform)) is None:
        return [transform], []
    found = [flattened(part) for part in parts]
    singles = [single for part, _ in found for single in part]
    return singles, [transform, *(container for _, part in found for container in part)]


def steps_for(transforms: Sequence[Any], column: Column) -> list[Step]:
    """The steps of some single transforms in turn. It raises `NotATable` if one has none."""
    steps: list[Step] = []
    for transform in transforms:
        if reason := why_unknown(transform):
            raise NotATable(reason)
        is_new = any(step.column.dtype != column.dtype for step in steps)
        if getattr(transform, "inplace", False) and not is_new:
            raise NotATable(f"{name_of(transform)} may change the data in place")
        steps += batched_form(transform, steps[-1].column if steps else column)
    return steps


def _joined(steps: Sequence[Step]) -> list[Step]:
    """The steps that do something, with those joined that can be."""
    found: list[Step] = []
    for step in (each for each in steps if each.apply is not unchanged):
        join = found[-1].joined if found and step.is_pointwise else None
        if both := join and join(step):
            found[-1] = both
        else:
            found.append(step)
    return found


class Program:
    """Some steps, ready to run on batches."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.column, steps = steps[-1].column, _joined(steps)
        self.ranges = tuple(n for step in steps for n in step.ranges)
        ends = accumulate((len(step.ranges) for step in steps), initial=0)
        last_copy = max((n for n, step in enumerate(steps) if not step.in_place), default=-1)
        self._steps = [
            (step, slice(*bounds), n == last_copy)
            for n, (step, bounds) in enumerate(zip(steps, pairwise(ends), strict=True))
        ]
        row_bytes = int(np.prod(self.column.row_shape)) * self.column.dtype.itemsize
        self._piece = max(1, _PIECE_BYTES // max(1, row_bytes))

    def run(self, rows: Any, drawn: Drawn, memory: Memory) -> NDArray[Any]:
        """The result for an array of rows, which it may change, or a list of read-only ones."""
        result = memory.array((len(rows), *self.column.row_shape), self.column.dtype)
        self.run_into(result, rows, drawn)
        return result

    def run_into(self, result: NDArray[Any], rows: Any, drawn: Drawn) -> None:
        for start in range(0, len(rows), self._piece):
            piece = slice(start, start + self._piece)
            batch, out = rows[piece], result[piece]
            if type(batch) is list:
                batch = batch[0][None] if len(batch) == 1 else np.stack(batch)
            for step, own, fills_out in self._steps:
                numbers = drawn[piece, own] if step.ranges else None  # type: ignore[index]
                batch = step.apply(batch, numbers, out if fills_out else None)
            if batch is not out:
                np.copyto(out, batch, casting="no")
