"""Running the known end of a chain of transforms by the batch, after the rest has run by sample.

Each sample draws its random numbers at the moment that it would have, and carries them to the
default collate. So whatever else draws, the order stays torch's.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from seqloader.base.messages import name_of
from seqloader.batches.collate import collate_into, default_collate, register_builtin
from seqloader.batches.containers import map_children
from seqloader.batches.memory import HEAP, Memory
from seqloader.reading.tables import (
    Column,
    Drawn,
    NotATable,
    assemble,
    check_collates,
    draw_integers,
)
from seqloader.reading.transforms import Program, as_row, steps_for, why_unknown
from seqloader.reading.verification import on_a_copy, verify

# Each new shape costs a comparison, so images of many sizes go on by sample until they have one.
_MAX_SHAPES = 3
_MAX_MISSES = 16  # after which even looking at a value is a waste
_SMALL_IMAGE = 3 * 128 * 128


class Finisher(Protocol):
    """What makes a batch of some deferred rows, as a `Program` does."""

    column: Column
    ranges: tuple[int, ...]

    def run(self, rows: Any, drawn: Drawn, memory: Memory) -> NDArray[Any]: ...


class Deferred:
    """A value in a sample, with the steps that are still to be applied to it."""

    __slots__ = ("drawn", "program", "row")

    def __init__(self, row: NDArray[Any], drawn: Drawn, program: Finisher) -> None:
        self.row = row
        self.drawn = drawn
        self.program = program


class Deferring:
    """Some transforms in turn, as a transform that leaves the last ones to the collate."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._transforms = transforms
        self.first = max((n + 1 for n, t in enumerate(transforms) if why_unknown(t)), default=0)
        self.obstacle = why_unknown(transforms[self.first - 1]) if self.first else None
        self._programs: list[dict[Column, Program | None]] = [{} for _ in transforms]
        self._misses = [0] * len(transforms)  # in a row, at each transform

    def __call__(self, value: Any) -> Any:
        for number, transform in enumerate(self._transforms):
            if number >= self.first and (deferred := self._defer(number, value)) is not None:
                return deferred
            value = transform(value)
        return value

    def batched(self) -> Sequence[Any]:
        """The transforms that have been run by the batch so far."""
        used = (n for n, programs in enumerate(self._programs) if any(programs.values()))
        return self._transforms[next(used, len(self._transforms)) :]

    def _defer(self, number: int, value: Any) -> Deferred | None:
        programs = self._programs[number]
        if self._misses[number] > _MAX_MISSES:
            return None
        column = column_of(value)
        if column is not None and column not in programs and len(programs) < _MAX_SHAPES:
            programs[column] = self._compile(self._transforms[number:], column, value)
        if column is None or (program := programs.get(column)) is None:
            self._misses[number] += 1
            return None
        self._misses[number] = 0
        return _deferred(value, program)

    def _compile(self, transforms: Sequence[Any], column: Column, value: Any) -> Program | None:
        try:
            steps = steps_for(transforms, column)
            is_large = math.prod(column.row_shape) > _SMALL_IMAGE
            if not steps or (is_large and any(step.moves_pixels for step in steps)):
                return None
            if is_large and math.prod(steps[-1].column.row_shape) < math.prod(column.row_shape):
                return None  # or a whole batch would be held at its full size
            check_collates((program := Program(steps)).column)
            values = [value, variant_of(value)]
            verify(
                lambda: collate_into([_deferred(each, program) for each in values], HEAP),
                lambda: default_collate([on_a_copy(transforms, each) for each in values]),
                ", ".join(map(name_of, transforms)),
                program.ranges,
            )
        except NotATable as obstacle:
            self.obstacle = str(obstacle)
            return None
        return program


@singledispatch
def column_of(value: Any) -> Column | None:
    """What `as_row` would give as the column, for values whose row takes time to make."""
    found = as_row(value)
    return None if found is None else found[0]


@singledispatch
def variant_of(value: Any) -> Any:
    """A value of the same kind with other contents, to show whether rows affect each other."""
    return value // 2


def resolved(sample: Any) -> Any:
    """A sample with everything that was deferred applied to it."""
    if type(sample) is not Deferred:
        return map_children(resolved, sample)
    return _run([sample], HEAP)[0]


@register_builtin(Deferred)
def _collate_deferred(samples: Sequence[Any], memory: Memory = HEAP) -> Any:
    groups = defaultdict(list)
    for place, sample in enumerate(samples):
        groups[sample.program if type(sample) is Deferred else None].append(place)
    if len(groups) == 1:
        return _run(samples, memory)
    rows = list(samples)
    for places in (places for program, places in groups.items() if program is not None):
        for place, row in zip(places, _run([samples[n] for n in places], HEAP), strict=True):
            rows[place] = row
    return collate_into(rows, memory)


def _deferred(value: Any, program: Program) -> Deferred:
    _, row = as_row(value)  # type: ignore[misc]
    if not isinstance(row.base, bytes):  # its maker may fill it again for the next sample
        row = row.copy()
        row.flags.writeable = False
    return Deferred(row, draw_integers(1, program.ranges) if program.ranges else None, program)


def _run(samples: Sequence[Deferred], memory: Memory) -> Any:
    program = samples[0].program
    drawn = np.concatenate([each.drawn for each in samples]) if program.ranges else None
    try:
        result = program.run([each.row for each in samples], drawn, memory)
    except NotATable as refusal:  # the samples have been read, so there is no other way to try
        error = refusal.__cause__ or ValueError(f"Cannot finish this batch, as {refusal}.")
    else:
        return assemble(program.column, iter([result]), memory)
    raise error
