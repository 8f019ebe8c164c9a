"""A scan that is bound by the CPU takes no more files at once than it can use."""

import threading

import pytest

from seqloader.base.resources import Cores
from seqloader.shards import csv_files, json_array


@pytest.mark.parametrize(
    ("form", "name", "text", "is_served", "expected"),
    [
        (csv_files.Csv, "csv", "a\n1\n", False, 3),
        (csv_files.Csv, "csv", "a\n1\n", True, 6),
        (json_array.JsonArray, "json", '[{"a": 1}]', False, 1),
    ],
)
def test_files_at_once(
    form, name, text, is_served, expected, folder, server, open_shards, monkeypatch
):
    scan, threads, together = form.scan, set(), threading.Barrier(expected, timeout=60)

    def watched(*arguments):
        threads.add(threading.current_thread())
        together.wait()
        return scan(*arguments)

    monkeypatch.setattr(form, "scan", watched)
    monkeypatch.setattr(csv_files, "usable_cores", lambda: Cores(2.5, "a quota"))
    for number in range(6):
        (folder / f"{number}.{name}").write_text(text)
    assert len(open_shards(f"{server.url if is_served else folder}/{{0..5}}.{name}")) == 6
    assert len(threads) == expected
