"""Sending an exception between processes, so that it arrives as its own type.

Pickling one often fails, as its constructor may want other arguments or it may hold a lock. The
user's `except` clauses must match all the same, and the message must have the worker's traceback.
"""

import traceback
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from seqloader.base.messages import add_note
from seqloader.base.stored import stored_as
from seqloader.workers import pickling


@stored_as("UnquotedMessage")
class UnquotedMessage(str):
    """A message for `KeyError`, which would otherwise show it quoted and on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    """An exception in picklable form, whatever its constructor or contents.

    Its parts are pickled one by one, so that one which fails costs only itself.
    """

    message: str
    cls: bytes | None
    arguments: bytes | None
    attributes: dict[str, bytes | None]

    @classmethod
    def capture(cls, error: BaseException, where: str) -> "Failure":
        text = "".join(traceback.format_exception(error)).rstrip()
        message = f"Caught {type(error).__name__} {where}.\nOriginal {text}"
        # Raised as they are, these would end the training loop or the program silently.
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            return cls(message, None, None, {})
        reduced: Any = _builtin_base(type(error)).__reduce__(error)
        arguments, attributes = reduced[1], dict(*reduced[2:])
        attributes.pop("__notes__", None)  # they are in the text
        pickled = {name: _try_dumps(value) for name, value in attributes.items()}
        return cls(message, _try_dumps(type(error)), _try_dumps(arguments), pickled)

    def rebuild(self) -> Exception:
        """The exception, with the worker's traceback in its message as in torch."""
        cls: type[Exception] = _try_loads(self.cls) or RuntimeError
        base, arguments = _builtin_base(cls), _try_loads(self.arguments) or ()
        try:
            # The class's own constructor may want other arguments than the ones it keeps.
            error = base.__new__(cls, *arguments)
            base.__init__(error, *arguments)
        except Exception:
            with suppress(Exception):
                return cls(self.message)
            return RuntimeError(self.message)
        for name, value in self.attributes.items():
            if value is not None:
                with suppress(Exception):
                    object.__setattr__(error, name, pickling.loads(value))
        _set_message(error, self.message)
        return error

    def reraise(self) -> NoReturn:
        raise self.rebuild()


def _set_message(error: Exception, message: str) -> None:
    """Make `str(error)` show the message, or else add that as a note."""
    arguments = error.args
    with suppress(Exception):
        text = UnquotedMessage(message) if isinstance(error, KeyError) else message
        object.__setattr__(error, "args", (text,))
        if isinstance(error, OSError) and error.strerror is not None:
            error.strerror = message
        elif isinstance(error, ImportError):
            error.msg = message
        if message in str(error):
            return
    # This class makes its own text, perhaps from its arguments.
    BaseException.args.__set__(error, arguments)  # type: ignore[attr-defined]
    add_note(error, message)


def _builtin_base(cls: type[Exception]) -> type[Exception]:
    builtin = (base for base in cls.__mro__ if base.__module__ == "builtins")
    return next(base for base in builtin if issubclass(base, Exception))


def _try_dumps(value: object) -> bytes | None:
    with suppress(Exception):
        return pickling.dumps(value, pickling.reduce_by_identity)
    return None


def _try_loads(data: bytes | None) -> Any:
    with suppress(Exception):
        return None if data is None else pickling.loads(data)
    return None
