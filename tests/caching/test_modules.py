"""What a dataset reads from the user's own modules is part of its fingerprint."""

import importlib
import sys
from textwrap import dedent

import pytest

from tests.support import Computed

CONFIG = """
    LIMIT, OTHER = {}, {}
    def limit(): return LIMIT
    def tagged(): pass
    tagged.limit = LIMIT
    class Settings:
        limit = LIMIT
"""
BY_NAME = [
    "from project import config\ndef f(): return config.LIMIT",
    "import project.config\ndef f(): return project.config.LIMIT",
    "import project.config as c\ndef f(): return max(c.LIMIT for _ in 'a')",
    "from project import config\ndef f(): return config.limit()",
    "from project import config\ndef f(): return config.tagged.limit",
    "from project import config\ndef f(): return config.Settings.limit",
    "def make():\n from project import config\n return lambda: config.LIMIT\nf = make()",
    "def f():\n import project.config\n return project.config.LIMIT",
    "def f():\n import project.config as c\n return (lambda: c.LIMIT)()",
    "def f():\n from project.config import limit, LIMIT as x\n return x",
    "def f():\n from . import config\n return config.LIMIT",
]
AS_A_WHOLE = [
    "from project import config\ndef f(): return getattr(config, 'LIMIT')",
    "from project import config\ndef f(): return config.__dict__['LIMIT']",
    "from project import config\ndef f(c=config): return c.LIMIT",
    "from . import config\nclass A:\n def f(s): return s.c.LIMIT\na = A(); a.c = config; f = a.f",
    "import importlib\ndef f(): return importlib.import_module('project.config').LIMIT",
    "from project.config import LIMIT\ndef f(): return globals()['LIMIT']",
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    def forget():
        for name in ("project", "project.config", "project.data"):
            sys.modules.pop(name, None)

    def dataset(source, limit, other):
        """As a new process would make it. No spot check reads the sample that differs."""
        (package / "config.py").write_text(dedent(CONFIG).format(limit, other))
        (package / "data.py").write_text(source)
        forget()
        importlib.invalidate_caches()
        function = importlib.import_module("project.data").f
        return Computed(lambda n: function() if n == 3 else 0, 50)

    (package := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield dataset
    forget()


@pytest.mark.parametrize("source", BY_NAME + AS_A_WHOLE)
def test_a_changed_setting_rebuilds(why_rebuilt, load, source):
    assert why_rebuilt(load(source, 1, 0)) == why_rebuilt(load(source, 1, 0)) == ""
    assert "limit" in why_rebuilt(load(source, 2, 0)).partition("changed in")[2].lower()


@pytest.mark.parametrize("source", BY_NAME)
def test_a_setting_that_is_not_read_does_not(why_rebuilt, load, source):
    assert why_rebuilt(load(source, 1, 0)) == why_rebuilt(load(source, 1, 5)) == ""


def test_an_import_that_fails_is_no_matter(why_rebuilt, load):
    source = "def f():\n try: import project.absent, absent\n except ImportError: return 1"
    assert why_rebuilt(load(source, 1, 0)) == ""


def test_the_environment_counts_but_not_the_rank(why_rebuilt, load, monkeypatch):
    source = "import os\ndef f(): return os.getenv('LOCAL_RANK') and os.environ['LIMIT']"
    for rank, limit, rebuilds in [("0", "1", False), ("1", "1", False), ("1", "2", True)]:
        monkeypatch.setenv("LOCAL_RANK", rank)
        monkeypatch.setenv("LIMIT", limit)
        assert ("environment variable LIMIT" in why_rebuilt(load(source, 1, 0))) == rebuilds


DEFAULTS = "\nclass A{}:\n limit: int = {}\ndef f(): return A().limit"
DISPATCH = "import functools\n@functools.singledispatch\ndef g(x): pass\n"


@pytest.mark.parametrize(
    "source",
    [
        "import pydantic as p" + DEFAULTS.format("(p.BaseModel)", "VALUE"),
        "import pydantic as p"
        + DEFAULTS.format("(p.BaseModel)", "p.Field(default_factory=lambda: VALUE)"),
        "import dataclasses as d\n@d.dataclass(slots=True)" + DEFAULTS.format("", "VALUE"),
        "import dataclasses as d\n@d.dataclass"
        + DEFAULTS.format("", "d.field(default_factory=lambda: VALUE)"),
        "import attrs\n@attrs.define" + DEFAULTS.format("", "VALUE"),
        "import attrs\n@attrs.define" + DEFAULTS.format("", "attrs.Factory(lambda: VALUE)"),
        DISPATCH + "@g.register\ndef _(x: int): return VALUE\ndef f(): return g(0)",
        "import functools\nclass A:\n @functools.singledispatchmethod\n def g(s, x): pass\n"
        " g.register(int, lambda s, x: VALUE)\ndef f(): return A().g(0)",
    ],
)
def test_an_edit_to_what_a_library_keeps_for_the_user_rebuilds(why_rebuilt, load, source):
    for value, rebuilds in [("1", False), ("1", False), ("2", True)]:
        assert bool(why_rebuilt(load(source.replace("VALUE", value), 0, 0))) == rebuilds


@pytest.mark.parametrize(
    ("key", "name"), [("name", "'MY_LIMIT'"), ("name", "NAME"), ("f'MY_{name.upper()}'", "'limit'")]
)
def test_the_environment_counts_through_a_helper(why_rebuilt, load, monkeypatch, key, name):
    source = f"import os\nNAME = 'MY_LIMIT'\ndef get(name): return os.environ[{key}]\n"
    for limit, other, rebuilds in [("1", "0", False), ("1", "1", False), ("2", "1", True)]:
        monkeypatch.setenv("MY_LIMIT", limit)
        monkeypatch.setenv("MY_OTHER", other)
        assert bool(why_rebuilt(load(f"{source}def f(): return get({name})", 0, 0))) == rebuilds
