"""Finding the part of an object that will not pickle, so that an error can name it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from seqloader.reading.reachable import steps_into


def name_unpicklable(value: Any, path: str, dump: Callable[[Any], object]) -> str:
    """A remark such as ` (dataset.db is a Connection)`, which extends `path` down to the fault."""

    def fails(part: Any) -> bool:
        with suppress(Exception):
            dump(part)
            return False
        return True

    visited = {id(value)}
    while True:
        steps = (s for s in steps_into(value) if id(s[1]) not in visited and fails(s[1]))
        if (step := next(steps, None)) is None:
            return f" ({path.lstrip('.')} is a {type(value).__qualname__})" if path else ""
        path, value = path + step[0], step[1]
        visited.add(id(value))
