"""Importing seqloader leaves the rest of a program as it was."""

import subprocess
import sys
from pathlib import Path

import pytest

EXCEPTIONS = """
import copyreg, pickle, threading

class Custom(Exception):
    pass

copyreg.pickle(Custom, reduce := lambda error: (str, ("custom",)))
import seqloader, seqloader.integrations.adoption

error = ValueError("bad record")
error.__cause__ = KeyError(threading.Lock())
assert pickle.loads(pickle.dumps(error)).args == error.args
registered = {c: f for c, f in copyreg.dispatch_table.items() if issubclass(c, BaseException)}
theirs = {c: f for c, f in registered.items() if not c.__module__.startswith("seqloader")}
assert theirs == {Custom: reduce}, theirs
"""


@pytest.mark.programs
def test_exceptions_pickle_as_they_did():
    subprocess.run([sys.executable, "-c", EXCEPTIONS], cwd=Path(__file__).parents[1], check=True)
