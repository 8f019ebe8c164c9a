"""The singledispatch functions that users extend, and what has been registered on them.

Our own handlers are registered in the same way as a user's. Those for another library's types lie
in a plugin module, which is imported when one of that library's objects first turns up, so that
nobody pays for a library that they do not use. A spawned worker starts with empty registries, and
`Registrations` carries the user's handlers to it.
"""

import importlib
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar

from seqloader.base import torch_internals, versions

Handler = Callable[..., Any]


class ExtensionPoint(Protocol):
    """The interface of a `functools.singledispatch` function."""

    @property
    def registry(self) -> Mapping[Any, Handler]: ...
    def register(self, cls: Any, func: Any = None) -> Any: ...
    def dispatch(self, cls: Any) -> Handler: ...
    def __call__(self, *args: Any) -> Any: ...


Point = TypeVar("Point")
_points: list[Any] = []
# By the start of a library's module names, our module for its types, until one of those turns up.
PLUGINS: dict[str, str] = {}
# The same for the tracer's operations, which are not worth the import of those modules.
TRACING_PLUGINS: dict[str, str] = {}
# By the same prefixes, why a plugin does not fit the version of its library that is installed.
_unfit: dict[str, str] = {}
# By a class's top package and name, as "module:function", what registers how a cache's fingerprint
# sees that class. Unlike the plugins above these are not optional, so one that fails raises.
FINGERPRINT_PLUGINS = {
    name: f"seqloader.integrations.fingerprints:register_{name.partition('.')[0]}"
    for name in (
        *("tokenizers.Tokenizer", "transformers.PreTrainedTokenizerBase", "tiktoken.Encoding"),
        *("sentencepiece.SentencePieceProcessor", "datasets.IterableDataset"),
        *("datasets._BaseExamplesIterable", "datasets.DatasetBuilder", "datasets.DownloadConfig"),
    )
}


def extension_point(function: Point) -> Point:
    """Mark a singledispatch function, so that its registrations reach spawned workers."""
    _points.append(function)
    return function


def import_plugin(cls: type) -> None:
    """Import the module that registers our handlers for the library that `cls` is from, if any."""
    import_plugin_for(str(cls.__module__))


def import_plugin_for(library_module: str, plugins: dict[str, str] = PLUGINS) -> None:
    if not library_module.startswith(tuple(plugins)):
        return
    for prefix, module in list(plugins.items()):
        if library_module.startswith(prefix):
            try:
                importlib.import_module(module)
            except (AttributeError, ImportError) as error:
                library = versions.named(prefix.partition(".")[0])
                _unfit[prefix] = f"seqloader's support does not fit {library}: {error}"
            plugins.pop(prefix, None)


def why_no_plugin(cls: type) -> str | None:
    """Why the objects of a class are read by sample, although its library has a plugin."""
    for base in cls.__mro__:
        import_plugin(base)
        for prefix, reason in _unfit.items():
            if str(base.__module__).startswith(prefix):
                return reason
    return None


def is_builtin(handler: Handler) -> bool:
    """Whether a handler is one of ours, rather than a user's."""
    return type(handler) is FunctionType and str(handler.__module__).startswith("seqloader.")


def user_handler(point: Any, cls: type) -> Handler | None:
    """The function that a user registered for `cls` or one of its bases."""
    handler: Handler = point.dispatch(cls)
    return None if is_builtin(handler) else handler


class Registrations(NamedTuple):
    """What users have registered, with us and in torch's collate map."""

    ours: list[tuple[ExtensionPoint, type, Handler]]
    torch_collate_map: dict[Any, Handler]

    @classmethod
    def capture(cls) -> "Registrations":
        ours = [
            (point, registered, handler)
            for point in _points
            for registered, handler in point.registry.items()
            if not is_builtin(handler)
        ]
        return cls(ours, dict(torch_internals.collate_map))

    def restore(self) -> None:
        for point, registered, handler in self.ours:
            point.register(registered, handler)
        torch_internals.collate_map.clear()
        torch_internals.collate_map.update(self.torch_collate_map)
