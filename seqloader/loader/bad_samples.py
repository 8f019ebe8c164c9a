"""An epoch's account of the samples that `max_errors` let it survive."""

import logging
from typing import Any, NamedTuple

from seqloader.stages.mending import Mended

_logger = logging.getLogger("seqloader")


class BadSample(NamedTuple):
    """A sample that failed to read, and was replaced."""

    index: Any
    error: Exception


class Ledger:
    """Counts bad samples as their batches are delivered, so the count is the same on every run."""

    def __init__(self, max_errors: int) -> None:
        self.max_errors = max_errors
        self.errors: list[BadSample] = []

    def settle(self, item: Any) -> Any:
        """The batch, once its bad samples are recorded. The first beyond the limit is raised."""
        if not isinstance(item, Mended):
            return item
        for index, stand_in, failure in item.replacements:
            if len(self.errors) >= self.max_errors:
                excess = f"This is one bad sample more than max_errors={self.max_errors} allows."
                failure._replace(message=f"{failure.message}\n{excess}").reraise()
            self.errors.append(BadSample(index, failure.rebuild()))
            _logger.warning(
                "Sample %s stands in for the bad one at index %s. %s",
                stand_in,
                index,
                failure.message,
            )
        return item.batch


def without_account(item: Any) -> Any:
    """The batch alone, for a look at an epoch that has been accounted for already."""
    return item.batch if isinstance(item, Mended) else item
