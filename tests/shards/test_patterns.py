"""Too many names are refused before they are made."""

import itertools
import tracemalloc

import pytest

from seqloader.shards import listing
from tests.shards.files import ids, write, write_many


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["{0..99999999999999999999}.tar"], "too many files"),
        (["{0..999998}" * 50], "too many files"),
        (["{a,b}" * 5000], "too many files"),
        ([f"{number}-{{0..899999}}.tar" for number in range(500)], "too many files"),
        (["{0..899999}.tar"] * 2, "too many files"),
        (["{0.." + "9" * 9000 + "}.tar"], "9,000 digits"),
        (["{" + "0" * 4000 + "..999999}.tar"], "4,000 digits"),
        (["a" * 4000 + "{1..999999}.tar"], "characters in all"),
    ],
)
def test_a_pattern_of_too_many_names(names, message, folder, open_shards):
    with pytest.raises(FileNotFoundError):  # which also imports all that is needed
        open_shards(folder / "{0..1}.tar")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            open_shards([folder / name for name in names])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_globs_and_endless_lists_count_too(folder, open_shards, monkeypatch):
    monkeypatch.setattr(listing, "_MAX_FILES", 6)
    write_many(folder, "jsonl", 3, 1)
    assert len(open_shards([folder, folder / "{000..002}.jsonl"])) == 6
    for paths in ([folder] * 3, [folder, folder / "*", folder / "0*"], itertools.repeat(folder)):
        with pytest.raises(ValueError, match="too many files"):
            open_shards(paths)


def test_a_file_may_be_named_as_a_huge_range(folder, open_shards):
    write(path := folder / "{0..9999999999}.jsonl", [7])
    assert ids(open_shards(path)) == [7]
