"""The stage that cuts many series into a past and a future, for `forecast_windows`."""

import zlib
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from seqloader.arrays.dataset import ArrayDataset, as_dataset
from seqloader.arrays.frames import is_table
from seqloader.base.arguments import check_sequence, integer
from seqloader.base.messages import warn
from seqloader.base.stored import Field, derived, fields, stored_as
from seqloader.orders.order import Integers
from seqloader.reading.composites import Composite, Regrouped, unwrapped
from seqloader.reading.tables import Rows
from seqloader.series.steps import Names, Roles, Steps, check_zones, steps_of_arrays, steps_of_table
from seqloader.series.table import WindowTable
from seqloader.stages.base import Finding, Stage

_IDS_SHOWN = 5


@stored_as("ForecastWindows")
class ForecastWindows(Stage):
    """Item i is a dict of one series' id, some steps of its past, and the steps that follow.

    series:  a b c d    x y z
    items:   (a b, c) (b c, d) (x y, z), for a past of 2 and a future of 1

    It holds the columns that it needs, and not their table. So it begins a chain, and a table of
    shards is read only once.
    """

    _table: WindowTable | None = None
    _stored = fields(
        "label",
        steps=Field.of_tuple("_steps", Steps),
        lengths="_lengths",
        stride="_stride",
        starts="_starts",
        counts="_counts",
        known="_known",
        ahead="_ahead",
    )
    _derived = derived("_table")

    def __init__(
        self,
        series: Any,
        lengths: tuple[int, int],
        stride: int,
        roles: Roles,
        gaps: str,
        start: Any,
        stop: Any,
    ) -> None:
        past, future = integer("past", lengths[0], 1), integer("future", lengths[1], 1)
        self._lengths, self._stride = (past, future), integer("stride", stride, 1)
        self.label = f"forecast_windows({past}, {future}, stride={self._stride})"
        self._steps = steps = _steps_of(series, roles, {"start": start, "stop": stop})
        self._known, self._ahead = _columns_of(steps, roles)
        cuts = np.union1d(steps.bounds, _gaps_in(steps, gaps))
        firsts, ends, owners = cuts[:-1], cuts[1:], steps.owners(cuts[:-1])
        if start is not None:
            firsts = np.maximum(firsts, steps.first_from("start", start)[owners] - past)
        if stop is not None:
            ends = np.minimum(ends, steps.first_from("stop", stop)[owners])
        counts = (ends - firsts - past - future) // self._stride + 1
        self._starts, self._counts = firsts[counts > 0], counts[counts > 0]
        if not len(self._starts):
            raise ValueError(
                f"No series has {past} + {future} steps in a row with that future between start "
                f"and stop. The longest has {np.diff(steps.bounds).max():,} steps in all."
            )
        if left_out := self._left_out():
            warn(f"{left_out}.")
        self.table()  # now, so that forked workers share it

    def __len__(self) -> int:
        return self.table().length

    def table(self) -> WindowTable:
        if self._table is None:
            runs, columns = (self._starts, self._counts), (self._known, self._ahead)
            self._table = WindowTable(self._steps, self._lengths, self._stride, *runs, *columns)
        return self._table

    def read(self, rows: Rows) -> list[Any]:
        return self.table().samples(rows)

    def item(self, position: int) -> Any:
        return self.read(np.array([position]))[0]

    @property
    def sources(self) -> Sequence[Any]:
        return ()

    def with_sources(self, sources: Sequence[Any]) -> Self:
        return self

    def structure(self) -> Composite:
        return Regrouped((), self.with_sources, self.read, self.table)

    def parameters(self) -> Sequence[Any]:
        return *self._steps, self._starts, self._counts, self._known, self._ahead

    def settings(self) -> str:
        runs = np.concatenate([self._starts, self._counts]).astype("<i8")
        return f"{self.label} at steps with checksum {zlib.crc32(runs.tobytes()):08x}"

    def findings(self) -> Sequence[Finding]:
        left_out = self._left_out()
        return [("windows of every series", not left_out, left_out or "each is long enough")]

    def _left_out(self) -> str:
        steps = self._steps
        if not len(ids := np.delete(steps.ids, steps.owners(self._starts))):
            return ""
        shown = ", ".join(map(str, ids[:_IDS_SHOWN])) + ", ..." * (len(ids) > _IDS_SHOWN)
        return (
            f"{len(ids):,} of {len(steps.ids):,} series are too short for {self.label}, and are "
            f"left out: {shown}"
        )


def as_names(given: Any) -> Names:
    """One column or several, as a list."""
    if isinstance(given, Set):
        raise TypeError("Give the columns as a list, since a set has no fixed order.")
    if isinstance(given, str | Integral):
        return [given]
    return [] if given is None else list(given)


def _steps_of(series: Any, roles: Roles, limits: Mapping[str, object]) -> Steps:
    if isinstance(series, dict):
        raise TypeError(
            "forecast_windows takes no dict. Pass ArrayDataset(**columns) for a table, or a list "
            "of the series."
        )
    if is_table(series) and roles.targets:  # its other columns may hold anything
        named = roles.id, roles.time, *roles.targets, *roles.past, *roles.future, *roles.static
        series = ArrayDataset(series, columns=[str(name) for name in named if name is not None])
    check_sequence(series := unwrapped(as_dataset(series)), "forecast_windows")
    if not len(series):
        raise ValueError("forecast_windows was given no series.")
    roles.check()
    if isinstance(series[0], Mapping):
        if roles.time is not None:
            check_zones(series, roles.time, limits)
        return steps_of_table(series, roles)
    if isinstance(series, np.ndarray | torch.Tensor) and series.ndim < 3:
        raise TypeError(
            f"An array of shape {tuple(series.shape)} may be one series or several. Pass [array] "
            "for one, or list(array) if each row is a series."
        )
    return steps_of_arrays(series, roles)


def _columns_of(steps: Steps, roles: Roles) -> tuple[Names | None, Names | None]:
    """Those of the past and those of the future. None is the whole of an array."""
    if None not in steps.columns:
        return list(steps.columns), [name for name in steps.columns if name not in roles.past]
    if roles.targets:
        return [*roles.targets, *roles.past, *roles.future], [*roles.targets, *roles.future]
    if roles.past or roles.future:
        raise ValueError("With covariates, also give the numbers of the targets' columns.")
    return None, None


def _gaps_in(steps: Steps, gaps: str) -> Integers:
    """The steps at which a series begins anew."""
    if gaps not in ("error", "split", "ignore"):
        raise ValueError(f'gaps must be "error", "split" or "ignore", not {gaps!r}')
    found = np.empty(0, np.int64) if gaps == "ignore" else steps.after_gaps()
    if len(found) and gaps == "error":
        raise ValueError(
            f"The times are not evenly spaced: there is a gap in {steps.place_of(found[0] - 1)}. "
            'Fill in the missing rows, pass gaps="split" to cut no window across a gap, or pass '
            'gaps="ignore" to take each row as one step, as for trading days.'
        )
    return found
