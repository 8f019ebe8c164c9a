import re
import runpy
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.programs


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_out_of_core(run_example):
    output = run_example("out_of_core.py", "--rows", "70000")
    assert "63,000 rows for training and 7,000 for validation" in output
    assert output.endswith("row 0.000000\nEvery row met its own target.\n")


@pytest.mark.parametrize("where", [[], ["--in-memory"]], ids=["files", "memory"])
def test_tables(run_example, where):
    output = run_example("tables.py", "--rows", "20000", *where)
    assert int(re.findall(r"(\d+)% right", output)[-1]) >= 83  # never clicking gets 68


def test_text(run_example):
    output = run_example("text.py", "--epochs", "1")
    shuffled, sortish = re.findall(r"(\d+)% padding.* (\d+)% accuracy", output)
    assert int(sortish[0]) < int(shuffled[0]) / 3
    assert int(sortish[1]) > 30


def test_shards(run_example, tmp_path):
    assert "epoch 0: 1,500 of 5,000" in run_example("shards.py", str(tmp_path), "--steps", "30")
    rest = run_example("shards.py", str(tmp_path), "--epochs", "1")
    assert int(re.fullmatch(r"epoch 0: 3,500 of 5,000 samples, (\d+)% right\n", rest)[1]) > 85


def test_images(run_example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_example("images.py", "--no-cuda", "--cache-dir", "cache")
    assert int(re.findall(r"(\d+)% right", output)[-1]) > 90
    assert list(tmp_path.glob("cache/images-256-*"))
