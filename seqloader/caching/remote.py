"""Telling that a dataset reads from a server, whose data no fingerprint can cover."""

import re
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from seqloader.caching.modules import dotted_names, usage_of
from seqloader.integrations.library_internals import streams_from_a_server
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


def is_remote(value: Any) -> bool:
    """Whether it is a socket, a client of a server, or a file system that is not this machine's."""
    names = [f"{base.__module__}.{base.__name__}" for base in type(value).__mro__]
    if "fsspec.spec.AbstractFileSystem" in names:
        protocols = [value.protocol] if isinstance(value.protocol, str) else value.protocol
        return _LOCAL_PROTOCOLS.isdisjoint(protocols)
    return any(map(_CLIENT.match, names)) or streams_from_a_server(value)


def remote_calls(found: list[Any]) -> Iterator[str]:
    """In words, the calls of a client that the user's functions among some objects make.

    A constructor that downloads the data does not count, nor does what only it calls.
    """
    by_name: defaultdict[str, list[FunctionType]] = defaultdict(list)
    for each in found:
        if type(each) is FunctionType and not each.__code__.co_filename.startswith(LIBRARIES):
            by_name[each.__name__].append(each)
    functions = [function for group in by_name.values() for function in group]
    mentioned = {name for each in functions for name in usage_of(each.__code__).names}
    mentioned |= {name for each in found if issubclass(type(each), type) for name in vars(each)}
    # Reading starts at a special method, or at a function that is held rather than called by name.
    waiting = [name for name in by_name if name.startswith("__") or name not in mentioned]
    waiting += [getattr(each, "__name__", "") for each in found if type(each) is MethodType]
    waiting += ["forward"]
    while waiting:
        name = waiting.pop()
        for function in [] if name in _RUN_ONCE else by_name.pop(name, []):
            waiting += sorted(usage_of(function.__code__).names)
            for call in filter(_CLIENT.match, dotted_names(function)):
                yield f"{function.__qualname__} uses {call}"
