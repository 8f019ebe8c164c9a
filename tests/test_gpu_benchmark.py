import os

import pytest
import torch

if os.name != "posix":
    pytest.skip("the benchmarks need fork", allow_module_level=True)

from benchmarks import gpu


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu.main()


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("in_memory", [False, True])
def test_its_comparison_runs_on_the_cpu(in_memory, capsys):
    dataset = gpu.make_dataset(in_memory, side=8, count=6)
    gpu.report(gpu.compare(dataset, 2, "cpu", workers=1, rounds=1, width=2))
    assert capsys.readouterr().out.count("ms a step") == 3
