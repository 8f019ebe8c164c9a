"""Whether a dataset reads from a server, whose data no fingerprint can cover.

It does if it holds or calls a client that we know. Any other library may be a client too, so it
also does if the code that reads its samples both gets at a URL and calls such a library.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import Dataset

from seqloader.base.messages import is_ours
from seqloader.caching.fingerprint.bytecode import dotted_names, usage_of, would_be_users
from seqloader.reading.composites import sources_of
from seqloader.reading.reachable import LIBRARIES

# How the full names of clients, and of the functions that make or use one, begin.
_CLIENT = re.compile(
    r"""(
    _?socket\.(socket|create_connection) | xmlrpc\.client | ftplib | paramiko | grpc | zmq
    | urllib\.request\.(urlopen|urlretrieve|build_opener|OpenerDirector) | http\.client
    | requests\.(api|sessions|[Ss]ession|request|get|post) | httpx2? | aiohttp
    | urllib3\.(request|\w*[Pp]ool\w*|connection) | openai | anthropic
    | boto3 | (aio)?botocore\.(client|session) | s3fs | gcsfs | adlfs | minio | obstore
    | google\.cloud | azure\.storage | cloudpathlib
    | pyarrow\.(_s3fs|_gcsfs|_hdfs|_azurefs|fs\.(S3|Gcs|Hadoop|Azure)FileSystem)
    | psycopg2? | asyncpg | pymysql | MySQLdb | mysql | pyodbc | oracledb | sqlalchemy | snowflake
    | pymongo | redis | cassandra | elasticsearch | clickhouse_\w+ | neo4j
    )(\.|$)""",
    re.VERBOSE,
)
_LOCAL_PROTOCOLS = {"file", "zip", "tar", "dir"}  # the last three hold the file system under them
_RUN_ONCE = {"__init__", "__new__", "__post_init__", "__del__"}
# The packages that, like Python's own, fetch no URL. And the exceptions in them.
_OFFLINE = {
    *("numpy", "scipy", "torch", "torchvision", "PIL", "seqloader"),
    *("tokenizers", "transformers", "tiktoken", "sentencepiece", "regex", "tqdm"),
}
_FETCHES = re.compile(
    r"subprocess|os\.(system|popen)|numpy\..*(loadtxt|genfromtxt|DataSource)|torch\.hub"
    r"|torchvision\.datasets\.utils|transformers\..*load_|seqloader\..*open_shards"
)
_URL = re.compile(r"(\S+::)?(?!file:|sqlite|duckdb|zip:|tar:)[a-z][\w+]*://[\w\[{%]")
_LAST_NAME = re.compile(r"""(\w+)(?:['"]\])?(?:\[\d+\])*$""")


class Urls:
    """Where a dataset holds URLs, by the paths of its parts."""

    def __init__(self) -> None:
        self._urls: Counter[str] = Counter()
        self._texts: Counter[str] = Counter()

    def add(self, path: str, text: str, is_data: bool) -> None:
        if "://" in text and _URL.match(text):
            self._urls[path] += 1
        elif is_data and " " in text:
            self._texts[path] += 1

    def under(self, names: set[str]) -> Iterator[str]:
        """The parts with URLs that code with these names can get at, bar columns of prose."""
        for path, count in self._urls.items():
            if count >= self._texts[path] and _is_named(path, names):
                yield path


def _is_named(path: str, names: set[str]) -> bool:
    """Whether a part's path ends in one of these names, or in none, as a stage's argument does."""
    return (name := _LAST_NAME.search(path)) is None or name[1] in names


def is_remote(value: Any) -> bool:
    """Whether it is a socket, a client of a server, or a file system that is not this machine's."""
    names = [f"{base.__module__}.{base.__name__}" for base in type(value).__mro__]
    if "fsspec.spec.AbstractFileSystem" in names:
        protocols = [value.protocol] if isinstance(value.protocol, str) else value.protocol
        return _LOCAL_PROTOCOLS.isdisjoint(protocols)
    return any(map(_CLIENT.match, names))


def remote_calls(found: list[Any], urls: Urls, strings: set[tuple[str, str]]) -> Iterator[str]:
    """In words, what fetches data in a dataset with these objects, and these strings by path."""
    functions = users_functions(found)
    mentioned = {name for each in functions for name in usage_of(each.__code__).names}
    mentioned |= {name for each in found if issubclass(type(each), type) for name in vars(each)}
    names, calls = {"dataset", "datasets"}, []
    for function in _reading(functions, found, mentioned):
        usage = usage_of(function.__code__)
        names.update(usage.names, usage.strings, function.__code__.co_varnames, [function.__name__])
        calls += [(function.__qualname__, call) for call in dotted_names(function)]
    yield from (f"{caller} uses {call}" for caller, call in calls if _CLIENT.match(call))
    held = (each for each in found if type(each) is FunctionType and each.__name__ not in mentioned)
    calls += [
        ("", f"{each.__module__}.{each.__name__}") for each in held if each.__name__[0] != "_"
    ]
    if client := next((call for _, call in calls if _may_fetch(call)), None):
        names |= {text for path, text in strings if _is_named(path, names)}  # as in row[self.field]
        for table in found:
            for name, value in _first_record(table).items():
                urls.add(f"dataset[{name!r}]", value if type(value) is str else "", is_data=True)
        yield from (f"{path} holds a URL that {client} may fetch" for path in urls.under(names))


def users_functions(found: list[Any]) -> list[FunctionType]:
    functions = (each for each in found if type(each) is FunctionType)
    return [each for each in functions if not each.__code__.co_filename.startswith(LIBRARIES)]


def _reading(
    functions: list[FunctionType], found: list[Any], mentioned: set[str]
) -> Iterator[FunctionType]:
    """Those that may run for a sample: not a constructor, nor what only that calls."""
    by_name: defaultdict[str, list[FunctionType]] = defaultdict(list)
    for function in functions:
        by_name[function.__name__].append(function)
    # Reading starts at a special method, or at a function that is held rather than called by name.
    waiting = [name for name in by_name if name.startswith("__") or name not in mentioned]
    waiting += [getattr(each, "__name__", "") for each in found if type(each) is MethodType]
    waiting += ["forward"]
    while waiting:
        name = waiting.pop()
        for function in [] if name in _RUN_ONCE else by_name.pop(name, []):
            waiting += sorted(usage_of(function.__code__).names)
            yield function


def _may_fetch(call: str) -> bool:
    top = call.partition(".")[0]
    is_offline = top in _OFFLINE or top in sys.stdlib_module_names or would_be_users(top)
    return not is_offline or bool(_FETCHES.match(call))


def _first_record(table: Any) -> dict[Any, Any]:
    """The first row of a table whose strings a fingerprint sees only as bytes or as a file."""
    cls = type(table)
    with suppress(Exception):  # it is empty, or its rows are not records
        if hasattr(cls, "iloc") and table.ndim == 2:
            return dict(table.iloc[0])
        if hasattr(cls, "to_pylist") and hasattr(cls, "column_names"):
            return dict(table.slice(0, 1).to_pylist()[0])
        if issubclass(cls, Dataset) and is_ours(cls) and not sources_of(table):
            return dict(table[0].items())
    return {}
