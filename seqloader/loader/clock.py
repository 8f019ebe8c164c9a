"""The one owner of a loader's epoch.

Samplers and datasets may have a `set_epoch` and an `epoch` of their own, and users and frameworks
set whichever they know of. The rules that keep them in step are these:

1. Each `iter()` is the next epoch.
2. Whoever changes the `epoch` of a sampler or a dataset chooses the loader's next one.
3. With a seed, the loader tells them all of each epoch. Without one it tells only our samplers,
   so that its batches stay torch's.

A call of `set_epoch` with the number that an object shows already changes nothing that we could
see. Our samplers, and with a seed torch's `DistributedSampler`, avoid that by showing the epoch of
their next pass. Other samplers and datasets cannot, as they are in use all through the epoch. For
them there is one more rule, since many programs look at a batch and then set epoch 0:

4. If the first look at a batch leaves such an object showing its epoch, that epoch is run again.
"""

import copy
import pickle
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from torch.utils.data import DistributedSampler

from seqloader.base.messages import warn
from seqloader.base.seeding import Seeds
from seqloader.compat.states import EARLIER_MIX, from_version_2
from seqloader.loader.course import COURSE, Course
from seqloader.loader.draws import encode_states, restore_encoded
from seqloader.loader.keys import Keys, Start
from seqloader.loader.mix_edits import EDITS
from seqloader.loader.position import Clock, History, Position, State
from seqloader.loader.saved_order import course_of
from seqloader.loader.survey import Survey, set_epochs
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import Sampling, epoch_of

Epochs = Sequence[int | None]  # one for each sampler or dataset, with None for none

# Loaders may share a sampler or a dataset, and must not take each other's doing for the user's.
# By its id: the epoch that a loader has left it showing, and the one that this loader ran.
_left_by_loaders: dict[int, tuple[int | None, int]] = {}


class LoaderClock(Clock):
    """A loader's clock, which also keeps its samplers and datasets in step.

    A position that has been loaded holds the loaded state as its checkpoint.
    """

    def __init__(self) -> None:
        super().__init__()
        self.latest: Keys | None = None  # of the last epoch that was begun
        self.is_chosen = False  # whether the next epoch has been set on the loader itself
        self.datasets_epoch: int | None = None  # the last that was passed on without a seed
        self.has_earlier_mix = False
        self.mix_edits: list[Any] | None = None  # which hold for the rest of the run
        self.course = Course()  # which is followed only once a state has been loaded
        self._datasets_told: Epochs = ()  # without a seed, what workers' copies are to be set to
        # What they showed when we last looked. Our samplers also count the calls of `set_epoch`.
        self._datasets_seen: Epochs = ()
        self._samplers_seen: Sequence[tuple[int | None, int]] = ()
        self._before_start: State | None = None  # `carried_over`, while an epoch is being begun
        self._was_resumed = self._has_warned = self._follows_a_peek = False
        self._last_set: object = None  # what the datasets have been told of the upcoming epoch
        self._delivered: int | None = None  # of the latest epoch, if a wrapper has read ahead

    @property
    def loaded(self) -> State | None:
        state: State | None = self.upcoming.checkpoint
        return state

    def next_epoch(self, survey: Survey) -> int:
        theirs = self.outside_epoch(survey)
        return self.upcoming.epoch if theirs is None else self.resolve(theirs)

    def choose(self, survey: Survey, epoch: int, tells_all: bool) -> None:
        """Choose the next epoch. Unless `tells_all`, only those of rule 3 are told."""
        self.set_epoch(epoch)
        self.is_chosen, self._before_start, self._delivered = True, None, None
        self._pass_on(survey, epoch, tells_all)
        if tells_all:
            self._tell_datasets(survey, epoch)

    def resume(self, survey: Survey, state: State) -> None:
        """Make a state that suits the loader the upcoming position."""
        details, is_seeded = state["position"], survey.config.seed is not None
        self.load(Position(state["epoch"], details.get("batches", 0), state))
        self.latest = self._delivered = None
        self.has_earlier_mix, self.mix_edits = EARLIER_MIX in details, details.get(EDITS)
        self.course = Course.of(state)
        if is_seeded:
            self._tell_datasets(survey, state["epoch"], _saved_dataset_epochs(survey, details))
        else:
            self._tell_datasets(survey, details["datasets_epoch"])
            for part, own in zip(survey.datasets, details.get("dataset_epochs", ()), strict=False):
                if own not in (None, details["datasets_epoch"], epoch_of(part)):
                    part.set_epoch(own)
            self._note_datasets(survey)
        epochs = [state["epoch"]] * len(survey.sampling.samplers)
        self._tell_samplers(survey.sampling, epochs if is_seeded else details["sampler_epochs"])

    def prepare(self, survey: Survey) -> Start:
        """Decide which epoch comes next, and put the samplers and the datasets at its start.

        Only `commit` uses that position up, so an `iter()` that fails can be tried again.
        """
        config, sampling = survey.config, survey.sampling
        epoch = self._decide(survey)
        if self.latest is not None:
            self.latest.is_superseded = True
            if config.seed is None and self.loaded is None:
                self._warn_if_unchanged(sampling, self.latest)
        dataset_epochs, self._before_start = self.dataset_epochs(survey, epoch), None
        if self.loaded is None:
            saved: State = {}
            with suppress(Exception):  # which must not stop a run that will never be resumed
                self._before_start = self.carried_over(sampling)
        else:
            saved = copy.deepcopy(self.loaded["position"])
            restore_encoded(saved.get("generators", {}), sampling.generators())
        if "batches" in saved and config.seed is None:
            self._tell_samplers(sampling, saved["sampler_epochs"])
        if config.seed is not None and survey.datasets:
            dataset_epochs = _saved_dataset_epochs(survey, saved) or dataset_epochs
            self._set_under_seed(survey.datasets, dataset_epochs, Seeds(config.seed, epoch, 0))
        follows_resume = bool(saved) or self._was_resumed
        if sampling.skipped and "batches" not in saved:
            saved["batches"] = sampling.skipped
        sampler_state = (self._before_start or {}).get("sampler")
        epochs = sampling.epochs(), dataset_epochs
        return Start(
            epoch,
            saved,
            follows_resume,
            *epochs,
            sampler_state,
            self.has_earlier_mix,
            self.mix_edits,
            self.course,
        )

    def commit(self, keys: Keys) -> History:
        """Begin the epoch that was prepared, whose order has been drawn if there is a seed."""
        self.latest, self._was_resumed = keys, "batches" in keys.start.saved
        if self.loaded is not None or self.course.legs:
            self.course = course_of(keys)
        self._note_datasets(keys.survey)
        history = self.begin(keys.position())
        self.is_chosen, self._before_start, self._delivered = False, None, None
        self._last_set = None
        self._leave_samplers(keys)
        return history

    def abandon(self, delivered: int) -> None:
        self._delivered = delivered

    def outside_epoch(self, survey: Survey) -> int | None:
        """The epoch that someone else has given a sampler, or else a dataset, since we looked."""
        sampling = survey.sampling
        loaded = self.loaded["position"]["sampler_epochs"] if self.loaded else ()
        seen = chain(self._samplers_seen, repeat((0, 0)))
        for sampler, now, then in zip(sampling.samplers, _shown_by(sampling), seen, strict=False):
            epoch, is_ours = now[0], isinstance(sampler, EpochSampler)
            # Ours move on by themselves at each pass, so only their counts tell.
            if epoch is not None and epoch >= 0 and now[is_ours] != then[is_ours]:
                left, ran = _left_by_loaders.get(id(sampler), (None, 0))
                is_another_loaders = left == epoch and not is_ours
                return None if epoch in loaded else ran if is_another_loaders else epoch
        changed = () if self.is_chosen else self._datasets_set(survey)
        return next((epoch for epoch in changed if epoch is not None and epoch >= 0), None)

    def take_outside_epoch(self, survey: Survey) -> int | None:
        """`outside_epoch`, which is then forgotten. A wrapper with epochs of its own follows it."""
        epoch = self.outside_epoch(survey)
        self.note_samplers(survey.sampling)
        self._note_datasets(survey)
        return epoch

    def confirm(self, keys: Keys) -> None:
        """Go on with the epoch under way, to which a sampler or a dataset has been set again."""
        self._note_datasets(keys.survey)
        self._leave_samplers(keys)

    def note_samplers(self, sampling: Sampling) -> None:
        """Record the samplers' epochs, so that a later change shows as someone else's."""
        self._samplers_seen = _shown_by(sampling)

    def carried_over(self, sampling: Sampling) -> State:
        """What the samplers carry from one epoch into the next. A sampler's state is pickled."""
        if self._before_start is not None:
            return dict(self._before_start)
        carried: State = {"sampler_epochs": sampling.epochs()}
        if generators := sampling.generators():
            carried["generators"] = encode_states(generators)
        if (stateful := sampling.stateful()) is not None:
            carried["sampler"] = pickle.dumps(stateful.state_dict())
        return carried

    def dataset_epochs(self, survey: Survey, epoch: int) -> list[int | None]:
        """What each dataset is to be set to in that epoch. One that the user has set keeps that."""
        default = None if survey.config.seed is None else epoch
        ours = chain(self._datasets_told, repeat(default))
        pairs = zip(self._datasets_set(survey), ours, strict=False)
        return [told if own is None else own for own, told in pairs]

    def saved(self) -> State:
        return super().saved() | {
            "is_chosen": self.is_chosen,
            "was_resumed": self._was_resumed,
            "datasets_epoch": self.datasets_epoch,
            "datasets_told": self._datasets_told,
            "datasets_seen": self._datasets_seen,
            "samplers_seen": self._samplers_seen,
            EARLIER_MIX: self.has_earlier_mix,
            EDITS: self.mix_edits,
            COURSE: self.course.saved(),
        }

    def restore(self, saved: State) -> None:
        super().restore(saved)
        self.is_chosen, self._was_resumed = saved["is_chosen"], saved["was_resumed"]
        self.datasets_epoch, self._datasets_told = saved["datasets_epoch"], saved["datasets_told"]
        self._datasets_seen, self._samplers_seen = saved["datasets_seen"], saved["samplers_seen"]
        self.has_earlier_mix = saved.get(EARLIER_MIX, False)
        self.mix_edits = saved.get(EDITS)
        self.course = Course.restored(saved.get(COURSE))
        if self.loaded is not None:
            self.upcoming = self.upcoming._replace(checkpoint=from_version_2(self.loaded))

    def _decide(self, survey: Survey) -> int:
        """End the epoch under way, choose the next, and pass it on to the samplers."""
        theirs, was_peek = self.outside_epoch(survey), self._was_peek()
        epoch = self.upcoming.epoch
        if theirs is not None:
            epoch = self.resolve(theirs)
            self.lag = epoch - theirs
        elif was_peek and not self._follows_a_peek and _may_have_been_set_again(survey, epoch - 1):
            epoch -= 1
        self._follows_a_peek = was_peek and theirs is None
        self.set_epoch(epoch)
        if survey.config.seed is not None or self.lag or theirs is not None or was_peek:
            self._pass_on(survey, epoch, tells_all=self.lag != 0)
        return epoch

    def _was_peek(self) -> bool:
        """Whether the latest epoch was left after its first batch."""
        if self._delivered is not None:
            return self._delivered < 2
        return self.is_under_way and self.position.batches < 2

    def _pass_on(self, survey: Survey, epoch: int, tells_all: bool) -> None:
        tells_all |= survey.config.seed is not None
        told = (tells_all or isinstance(each, EpochSampler) for each in survey.sampling.samplers)
        self._tell_samplers(survey.sampling, [epoch if each else None for each in told])

    def _tell_samplers(self, sampling: Sampling, epochs: Epochs) -> None:
        for sampler, epoch in zip(sampling.samplers, epochs, strict=False):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        self.note_samplers(sampling)

    def _leave_samplers(self, keys: Keys) -> None:
        sampling = keys.survey.sampling
        if _shows_next_pass(keys.survey):
            sampling.single.set_epoch(keys.start.epoch + 1)
            _note_left(sampling.single, keys.start.epoch)
        self.note_samplers(sampling)

    def _tell_datasets(self, survey: Survey, epoch: int | None, own: Epochs = ()) -> None:
        """Set the datasets to an epoch that has been chosen, or to epochs of their `own`."""
        seed, epochs = survey.config.seed, list(own) or [epoch] * len(survey.datasets)
        if epoch is not None and seed is not None:
            self._set_under_seed(survey.datasets, epochs, Seeds(seed, epoch, 0))
        elif epoch is not None:
            self.datasets_epoch = epoch
            for part in survey.datasets:
                part.set_epoch(epoch)
                _note_left(part, epoch)
        self._note_datasets(survey)
        if epoch is not None and seed is None:
            self._datasets_told = epochs

    def _set_under_seed(self, datasets: list[Any], epochs: Epochs, seeds: Seeds) -> None:
        """Call their `set_epoch` once for an epoch, as each worker's copy has it called once."""
        before = list(map(epoch_of, datasets))
        if not datasets or self._last_set == (seeds, epochs, before):
            return
        set_epochs(datasets, epochs, seeds)
        self._last_set = seeds, epochs, (after := list(map(epoch_of, datasets)))
        for part, had, has in zip(datasets, before, after, strict=True):
            if has != had:
                _note_left(part, seeds.epoch)

    def _note_datasets(self, survey: Survey) -> None:
        if survey.config.seed is None:
            self._datasets_told = self.dataset_epochs(survey, 0) if survey.datasets else ()
        self._datasets_seen = list(map(epoch_of, survey.datasets))

    def _datasets_set(self, survey: Survey) -> list[int | None]:
        """For each dataset, the epoch that the user has given it since we looked."""
        found = []
        for part, then in zip(survey.datasets, chain(self._datasets_seen, repeat(0)), strict=False):
            now, (left, ran) = epoch_of(part), _left_by_loaders.get(id(part), (None, 0))
            if left not in (None, now):
                _left_by_loaders[id(part)] = None, ran
            found.append(None if now in (then, left) else now)
        return found

    def _warn_if_unchanged(self, sampling: Sampling, previous: Keys) -> None:
        was_a_peek = previous.stats.batches < 2 and not previous.has_ended
        if self._has_warned or was_a_peek or sampling.epochs() != previous.start.sampler_epochs:
            return
        if any(waits_to_be_set(each) and getattr(each, "shuffle", 0) for each in sampling.samplers):
            self._has_warned = True
            warn(
                "This DistributedSampler is starting another epoch in the same order as the "
                "last. Call loader.set_epoch(n) before each epoch, or give the loader a seed."
            )


def _saved_dataset_epochs(survey: Survey, saved: State) -> list[int | None]:
    """The datasets' epochs in a position from the middle of an epoch, if it has one for each."""
    epochs: list[int | None] = saved.get("dataset_epochs", []) if "batches" in saved else []
    return epochs if len(epochs) == len(survey.datasets) else []


def waits_to_be_set(sampler: object) -> bool:
    """Whether it is a `DistributedSampler` that stays at its epoch, as torch's does."""
    is_torchs = isinstance(sampler, DistributedSampler) and not isinstance(sampler, EpochSampler)
    return is_torchs and hasattr(sampler, "epoch")


def _shows_next_pass(survey: Survey) -> bool:
    """Whether the sampler is torch's, with its order drawn at `iter()`, so that it can move on."""
    return survey.config.seed is not None and type(survey.sampling.single) is DistributedSampler


def _may_have_been_set_again(survey: Survey, epoch: int) -> bool:
    """Whether a sampler or a dataset still shows that epoch, and would show no call that set it."""
    sampling = survey.sampling
    pairs = zip(sampling.samplers, sampling.epochs(), strict=True)
    shown = [its for sampler, its in pairs if not isinstance(sampler, EpochSampler)]
    return epoch in shown or epoch in map(epoch_of, survey.datasets)


def _shown_by(sampling: Sampling) -> list[tuple[int | None, int]]:
    counts = (
        each._times_set if isinstance(each, EpochSampler) else 0 for each in sampling.samplers
    )
    return list(zip(sampling.epochs(), counts, strict=True))


def _note_left(holder: object, ran: int) -> None:
    with suppress(TypeError):  # it cannot be referred to weakly
        if id(holder) not in _left_by_loaders:
            weakref.finalize(holder, _left_by_loaders.pop, id(holder), None)
        _left_by_loaders[id(holder)] = epoch_of(holder), ran
