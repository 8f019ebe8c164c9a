import runpy
import sys

import pytest

from tests.support import ROOT


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(ROOT / "examples" / name, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_out_of_core(run_example):
    output = run_example("out_of_core.py", "--rows", "70000")
    assert "63,000 rows for training and 7,000 for validation" in output
    assert output.endswith("row 0.000000\nEvery row met its own target.\n")
