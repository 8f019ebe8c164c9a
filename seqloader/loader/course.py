"""The course of a run: which part of each epoch's order went, or will go, to which step and rank.

The ranks go through one order together. That is all it takes to find a step, but for two things,
which every state carries on: how the order was shared out before each change of ranks or batch
size, and which stretches of it are skipped. A *leg* is a run of steps that are shared out in one
way, and a *hole* is a skipped stretch of an order.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from seqloader.base.stored import stored_as
from seqloader.loader.position import State
from seqloader.orders.lanes import dealt_in_lanes
from seqloader.orders.order import ComputedIndices, Indices, Integers, as_array, pick
from seqloader.samplers.by_length import SortishSampler
from seqloader.samplers.elastic import IN_BLOCKS, Sharing, WholeOrder, describe, sharing_of
from seqloader.samplers.layers import Sampling
from seqloader.samplers.phases import has_schedule
from seqloader.samplers.shuffling import ShardSampler, shuffled_data

COURSE = "course"  # a key of a state's position

# How the ranks take turns: by the sample, padded from the order's start or from its end.
BY_SAMPLE, IN_PHASE = "by sample", "in phase"
# By the batch, and in the last step by the sample, padded from the order's start or that step's.
BY_BATCH, SORTISH = "by batch", "sortish"
DEALT = "dealt"  # by the batch to the end, as under Accelerate

Holes = Sequence[tuple[int, int]]  # the stretches of an order that are skipped, first to last


class Leg(NamedTuple):
    """From this step on, the ranks share out an order in this way."""

    epoch: int
    step: int
    taken: int  # by all ranks before that step. What is skipped does not count.
    order: WholeOrder
    ranks: int
    batch_size: int
    drop_last: bool
    tail: str
    turns: str

    @classmethod
    def of(cls, sampling: Sampling, epoch: int, sampler_epochs: list[int | None]) -> Self | None:
        """A whole epoch as a sampler shares it out, or None unless we know how it does."""
        if (sharing := sharing_of(sampling)) is None:
            return None
        source, turns = sharing.source, BY_SAMPLE
        if any(layer.dealing for layer in sampling.layers):
            turns = DEALT
        elif isinstance(source, SortishSampler):
            turns = SORTISH
        elif has_schedule(
            source.dataset if isinstance(source, ShardSampler) else shuffled_data(source)
        ):
            turns = IN_PHASE
        order = describe(sampling, sampler_epochs)
        shape = sharing.ranks, sharing.batch_size, sharing.drop_last, sharing.tail
        return cls(epoch, 0, 0, order, *shape, turns).moved_to(epoch)

    @property
    def shape(self) -> tuple[int, int, bool, str]:
        return self.ranks, self.batch_size, self.drop_last, self.tail

    def moved_to(self, epoch: int) -> Self:
        """The start of another epoch that is shared out alike."""
        order, later = self.order, epoch - self.epoch
        own = 0 if order.is_drawn or order.kind == "range" else order.epoch + later
        permutation = None if order.permutation is None else order.permutation + later
        order = order._replace(epoch=own, permutation=permutation)
        return self._replace(epoch=epoch, step=0, taken=0, order=order)

    def advanced_to(self, step: int) -> Self:
        taken = self.taken + (step - self.step) * self.ranks * self.batch_size
        return self._replace(step=step, taken=taken)

    def sharing(self, source: Any, rank: int) -> Sharing:
        return Sharing(source, self.ranks, rank, self.batch_size, self.drop_last, self.tail)

    def share(self, order: Indices, rank: int) -> Indices:
        """A rank's samples from this step on, of an order that is without its holes."""
        ranks, size, turns = self.ranks, self.batch_size, self.turns
        steps, rest = divmod(max(0, len(order) - self.taken), ranks * size)
        if turns == DEALT:
            last = min(size, max(0, rest - rank * size))
            last = size if rest and self.tail == "pad" else last
            places = range(steps * size + last * (not self.drop_last))
            place = partial(_in_turn, len(order), self.taken, ranks, rank, size)
            order = dealt_in_lanes(order, ranks, size) if self.order.kind in IN_BLOCKS else order
            return pick(order, ComputedIndices(place, places))
        sharing = self.sharing(None, rank)
        share = sharing.share(order, self.taken, turns == BY_SAMPLE, turns == IN_PHASE)
        if turns != SORTISH or not rest:
            return share
        places_in_last = (rank + ranks * np.arange(len(share) - steps * size)) % rest
        last_step = pick(order, len(order) - rest + places_in_last)
        return np.concatenate([as_array(share[: steps * size]), as_array(last_step)])

    def steps_left(self, length: int, rank: int) -> int:
        """How many batches a rank has from this step on, if the order keeps that many samples."""
        steps, rest = divmod(len(self.share(range(length), rank)), self.batch_size)
        return steps + (rest > 0 and not self.drop_last)


class Skip(NamedTuple):
    """A stretch of an epoch's order that is left out."""

    epoch: int
    start: int
    stop: int
    order: WholeOrder  # which that epoch keeps on any number of ranks


class Course(NamedTuple):
    """The legs of a run, each of which holds until the next, and what it skips."""

    legs: tuple[Leg, ...] = ()
    skips: tuple[Skip, ...] = ()

    @classmethod
    def of(cls, state: State) -> Self:
        return cls.restored(state["position"].get(COURSE))

    @classmethod
    def restored(cls, saved: list[Any] | None) -> Self:
        legs, skips = saved or ((), ())
        return cls(
            tuple(Leg._make(_with_order(each)) for each in legs),
            tuple(Skip._make(_with_order(each)) for each in skips),
        )

    def saved(self) -> list[Any]:
        return [[[*each[:3], list(each.order), *each[4:]] for each in part] for part in self]

    def at(self, epoch: int, step: int) -> Leg | None:
        """How the order is shared out from that step on, or None if the course starts later."""
        leg = next((each for each in self.legs[::-1] if each[:2] <= (epoch, step)), None)
        if leg is not None and leg.epoch != epoch:
            leg = leg.moved_to(epoch)
            leg = leg._replace(order=self.order_of(leg))
        return leg and leg.advanced_to(step)

    def order_of(self, usual: Leg) -> WholeOrder:
        """The order of an epoch that has yet to begin: that of its skips, if it has any."""
        orders = (each.order for each in self.skips if each.epoch == usual.epoch)
        return next((each for each in orders if each.can_replace(usual.order)), usual.order)

    def going_on(self, leg: Leg, usual: Leg) -> Self:
        """The course with that leg in place of all later ones, and then whole epochs as `usual`."""
        course = self._replace(legs=tuple(each for each in self.legs if each[:2] < leg[:2]))
        for new in (leg, usual.moved_to(leg.epoch + 1)):
            if not (self.legs or course.legs or new.step):
                course = course._replace(legs=(new.moved_to(0),))
            elif course.at(new.epoch, new.step) != new:
                course = course._replace(legs=(*course.legs, new))
        return course

    def holes(self, epoch: int) -> Holes:
        return sorted((each.start, each.stop) for each in self.skips if each.epoch == epoch)


def _with_order(fields: list[Any]) -> list[Any]:
    return [*fields[:3], WholeOrder(*fields[3]), *fields[4:]]


def kept_before(holes: Holes, position: int) -> int:
    """How many of an order's positions before that one are not skipped."""
    return position - sum(min(stop, position) - start for start, stop in holes if start < position)


@stored_as("past_holes")
def past_holes(holes: Holes, kept: Any) -> Any:
    """The position in an order that has that many before it which are not skipped, or several."""
    for start, stop in holes:
        kept = kept + (kept >= start) * (stop - start)
    return kept


def without(holes: Holes, order: Indices) -> Indices:
    if not holes:
        return order
    kept = range(kept_before(holes, len(order)))
    return pick(order, ComputedIndices(partial(past_holes, holes), kept))


@stored_as("batches_in_turn")
def _in_turn(length: int, taken: int, ranks: int, rank: int, size: int, places: Integers) -> Any:
    return (taken + (places // size * ranks + rank) * size + places % size) % max(1, length)
