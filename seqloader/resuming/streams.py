"""The course of an epoch over an iterable dataset."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seqloader.resuming.courses import Course, Start, State
from seqloader.resuming.draws import ALL_GLOBALS, ITER, Draws
from seqloader.seeding import Seeds
from seqloader.stages.batches import Batches
from seqloader.stages.iterators import Applying
from seqloader.stages.streamed import Bookmark, Marked, StreamStart, is_stateful
from seqloader.workers.executors import Run


class StreamCourse(Course):
    """A dataset with state methods sends a bookmark with each batch. Any other is read again."""

    def __init__(
        self, start: Start, seeds: Seeds | None, dataset: Any, workers: int, previous: Course | None
    ) -> None:
        is_left_to_chance = seeds is None and not workers
        super().__init__(
            start, Draws([], ALL_GLOBALS if is_left_to_chance else (), None, start.saved)
        )
        self._is_stateful = is_stateful(dataset)
        saved = start.saved.get("bookmarks", []) if self._is_stateful else []
        self._bookmarks: list[Bookmark | None] = [
            each and Bookmark(**{**each, "state": pickle.dumps(each["state"])}) for each in saved
        ]
        if len(saved) != max(1, workers):  # between epochs, the number of workers may change
            self._bookmarks = [None] * max(1, workers)
        self._to_load = tuple(self._bookmarks)
        # These copies of the dataset live on. Until one delivers, its last bookmark still holds.
        if isinstance(previous, StreamCourse) and previous.has_ended and not start.saved:
            self._bookmarks = previous._spent()
        self._next_worker = start.saved.get("next_worker", 0) if saved else 0
        self._to_replay = 0 if saved else self.first
        # Replayed batches are counted again as they go by.
        self.first -= self._to_replay
        self.taken = self._to_replay

    def launch(self, recipe: Any, pipe_seed: int | None) -> tuple[Batches, Iterable[Any]]:
        is_whole = "batches" not in self.start.saved
        batches = recipe(
            StreamStart(
                self.start.epoch,
                pipe_seed,
                self._to_load,
                self._next_worker,
                may_be_spent=is_whole and self.start.follows_resume and self._is_stateful,
            )
        )
        return batches, batches.requests()

    def opening(self, run: Callable[[], Run]) -> Run:
        return self.draws.run(ITER, run)

    def follow(self, run: Run) -> Iterator[Any]:
        items = self.draws.watching(run)
        while (taken := run.taken) < self._to_replay:
            try:
                next(items)
            except StopIteration:
                raise ValueError(
                    f"The state was saved after {self._to_replay} batches, but the dataset now "
                    f"ends after {taken}. Use loader.set_epoch(n) instead of loading it."
                ) from None
            except Exception:
                if run.taken == taken:  # otherwise the batch itself failed, and the loop went on
                    raise
        return Applying(self._note, items) if self._is_stateful else items

    def final_bookmarks(self) -> list[State | None]:
        return _plain(self._spent())

    def _spent(self) -> list[Bookmark | None]:
        return [each and each._replace(is_spent=True) for each in self._bookmarks]

    def _note(self, item: Marked) -> Any:
        if isinstance(item.bookmark, Bookmark):
            self._bookmarks[item.worker] = item.bookmark
        elif (last := self._bookmarks[item.worker]) is not None:
            self._bookmarks[item.worker] = last._replace(behind=item.bookmark)
        self._next_worker = (item.worker + 1) % len(self._bookmarks)
        return item.batch

    def _details(self) -> State:
        if not self._is_stateful or any(each and each.state is None for each in self._bookmarks):
            return {"seeds": list(self.seeds)}
        return {
            "seeds": list(self.seeds),
            "bookmarks": _plain(self._bookmarks),
            "next_worker": self._next_worker,
        }


def _plain(bookmarks: list[Bookmark | None]) -> list[State | None]:
    return [
        {**each._asdict(), "state": pickle.loads(each.state)} if each and each.state else None
        for each in bookmarks
    ]
