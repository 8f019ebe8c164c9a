"""Leaving out the bad inputs of a batch, for the `max_errors` of `map_to_cache`.

A function that raises does not say for which input. So it is tried on halves of the batch until
single inputs remain, and is then called once more on all the others together.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from seqloader.base.messages import add_note
from seqloader.base.seqtools_views import original_error
from seqloader.reading.bad_shards import blamed_shard
from seqloader.reading.take import stream_samples
from seqloader.stages.replacement import note_file

Inputs = dict[int, Any]  # by position
Call = Callable[[list[Any]], list[Any]]


class FunctionError(Exception):
    """Carries what the user's function raised, to tell it from a result that cannot be stored."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def result_of(function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """The function's result. What it raises, even as it yields, comes as a `FunctionError`."""

    def guarded(samples: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from samples
        except Exception as error:
            raise FunctionError(error) from None

    try:
        result = function(inputs)
    except Exception as error:
        raise FunctionError(error) from None
    return guarded(result) if isinstance(result, Iterator) else result


class Skipper:
    """Reads and maps one batch, and collects its bad inputs. The one past the limit is raised."""

    def __init__(self, max_errors: int, dataset: Any) -> None:
        self._dataset = dataset  # or None for a stream
        self.bad: dict[int, Exception] = {}  # by position
        self._max_errors = max_errors

    def read(self, positions: range) -> Inputs:
        dataset = self._dataset
        with suppress(*[Exception] if self._max_errors else []):
            return dict(zip(positions, stream_samples(dataset, positions, True), strict=True))
        inputs = {}
        for position in positions:
            try:
                [inputs[position]] = stream_samples(dataset, range(position, position + 1), True)
            except Exception as error:
                self._leave_out(position, original_error(error))
        return inputs

    def map(self, call: Call, inputs: Inputs) -> list[Any]:
        """The samples of one call on the good inputs. The bad ones are taken out of `inputs`."""
        while inputs:
            try:
                return call(list(inputs.values()))
            except FunctionError as raised:
                error = raised.error
            count = len(self.bad)
            if self._max_errors and not isinstance(error, MemoryError):
                for position, its_error in _culprits(call, list(inputs.items()), error):
                    self._leave_out(position, its_error)
                    del inputs[position]
            if len(self.bad) == count:  # no single input is to blame
                raise error
        return []

    def _leave_out(self, position: int, error: Exception) -> None:
        if blamed_shard(error) or isinstance(error, MemoryError):  # no fault of this input
            raise error
        if len(self.bad) == self._max_errors:
            limit = f"max_errors={self._max_errors}"
            add_note(error, f"Input {position} is one bad input more than {limit} allows.")
            note_file(error, self._dataset, position)
            raise error
        self.bad[position] = error


def _culprits(
    call: Call, inputs: list[tuple[int, Any]], error: Exception
) -> Iterator[tuple[int, Exception]]:
    """Of some inputs that gave an error together, those that give one of its type alone.

    A part may fail in another way just for being small, as when a filter leaves a tokenizer none.
    """
    if len(inputs) == 1:
        yield inputs[0][0], error
        return
    for half in (inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]):
        try:
            call([each for _, each in half])
            continue
        except FunctionError as raised:
            its_error = raised.error
        if type(its_error) is type(error):
            yield from _culprits(call, half, its_error)
