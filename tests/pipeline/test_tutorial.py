"""The tutorial in a real IPython and a real Jupyter kernel. pytest also runs it as a doctest."""

import doctest
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

pytestmark = [pytest.mark.timeout(120), pytest.mark.programs]
EXAMPLES = doctest.DocTestParser().get_examples((ROOT / "docs" / "tutorial.md").read_text())


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)


def test_in_ipython():
    # A blank line ends each block, as it does for a person typing.
    typed = "".join(e.source + "\n" * (e.source.count("\n") > 1) for e in EXAMPLES)
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-autoindent", "--quick"]
    environment = os.environ | {"MPLBACKEND": "agg"}
    shell = subprocess.run(command, input=typed, env=environment, capture_output=True, text=True)
    assert "Traceback" not in shell.stdout + shell.stderr
    assert [e.want for e in EXAMPLES if e.want not in shell.stdout] == []


@pytest.mark.filterwarnings("default")
def test_in_a_jupyter_kernel():
    cells = [nbformat.v4.new_code_cell(example.source) for example in EXAMPLES]
    cells.append(nbformat.v4.new_code_cell("p.show(2)"))
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), kernel_name="python3").execute()
    shown = {}
    for cell in cells:
        outputs = [
            output.get("data", {"text/plain": output.get("text")}) for output in cell.outputs
        ]
        shown[cell.source.strip()] = outputs
    for example in EXAMPLES:
        if example.want:
            assert shown[example.source.strip()][-1]["text/plain"].strip() == example.want.strip()
    for source in ("p", "p.describe()", "p.explain()"):
        assert "<table>" in shown[source][0]["text/html"]
    for source in ("figure = p.show(8)", "p.show(2)"):
        assert ["image/png" in output for output in shown[source]] == [True]
