"""What a loader keeps from one epoch to the next. A copy of the loader starts without it."""

from seqloader.loader.bad_samples import BadSample
from seqloader.loader.stats import Meter
from seqloader.resuming.courses import Course
from seqloader.workers.roster import PoolRegistry


class Runtime:
    def __init__(self) -> None:
        self.roster = PoolRegistry()
        # Of the latest epoch:
        self.course: Course | None = None
        self.errors: list[BadSample] = []
        self.meter = Meter(None, 0)

    @property
    def course_under_way(self) -> Course | None:
        return self.course if self.course is not None and self.course.is_under_way() else None
