"""Windows with `labels` and `position_ids`."""

import pickle

import numpy as np
import pytest
import torch

import seqloader

BOTH = {"labels": True, "position_ids": True}
DOCUMENTS = [[10 * n + k + 1 for k in range(size)] for n, size in enumerate([3, 0, 9, 1, 1, 0, 6])]


def by_hand(documents, length, stride, separator):
    ends = [] if separator is None else [separator]
    steps = [(n, token) for n, each in enumerate(documents) for token in [*each, *ends]]
    for start in range(0, len(steps) - length + 1, stride):
        numbers, tokens = zip(*steps[start : start + length], strict=True)
        positions = [place - numbers.index(n) for place, n in enumerate(numbers)]
        labels = [token if at else -100 for token, at in zip(tokens, positions, strict=True)]
        yield {"input_ids": [*tokens], "labels": labels, "position_ids": positions, "use_cache": []}


def plain(row):
    return {name: np.asarray(values).tolist() for name, values in row.items()}


@pytest.mark.parametrize("separator", [None, 0, 22])
@pytest.mark.parametrize(("length", "stride"), [(1, 1), (4, 4), (5, 2), (3, 7), (20, 1)])
def test_positions_start_again_at_each_document(length, stride, separator):
    rows = seqloader.windows(DOCUMENTS, length, stride, separator=separator, **BOTH)
    expected = list(by_hand(DOCUMENTS, length, stride, separator))
    assert list(map(plain, rows)) == expected
    assert plain(pickle.loads(pickle.dumps(rows))[-1]) == expected[-1]


def in_two_files(tokens):
    return torch.utils.data.ConcatDataset([np.array(tokens[:7]), np.array(tokens[7:])])


@pytest.mark.parametrize("form", [list, np.uint16, torch.tensor, in_two_files])
def test_a_series_is_cut_at_its_separators(form):
    tokens = form([token for each in DOCUMENTS for token in [*each, 0]])
    rows = seqloader.windows(tokens, 5, 3, separator=0, **BOTH)
    assert list(map(plain, rows)) == list(by_hand(DOCUMENTS, 5, 3, 0))


def test_labels_alone_are_a_copy_of_the_tokens():
    row = seqloader.windows(DOCUMENTS, 4, labels=True)[0]
    assert plain(row) == {"input_ids": [1, 2, 3, 21], "labels": [1, 2, 3, 21]}
    assert not np.shares_memory(row["input_ids"], row["labels"])


def test_positions_follow_a_shuffle_of_the_documents():
    shuffled = seqloader.Pipeline(DOCUMENTS).shuffle()
    rows = shuffled.windows(4, separator=0, **BOTH)
    for epoch in range(3):
        assert list(map(plain, rows.epoch(epoch))) == list(by_hand(shuffled.epoch(epoch), 4, 4, 0))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [BOTH, {"labels": True}, {"position_ids": True}])
@pytest.mark.parametrize("source", [DOCUMENTS, np.arange(30, dtype=np.uint16) % 7])
def test_batches_are_read_by_column_and_equal_torchs(source, options, workers):
    separator = 0 if "position_ids" in options else None
    rows = seqloader.windows(source, 4, separator=separator, **options)
    order = [[2, -1, 0], [1]]
    loader = seqloader.DataLoader(rows, batch_sampler=order, num_workers=workers)
    batches = list(loader)
    torch.testing.assert_close(
        batches, list(torch.utils.data.DataLoader(rows, batch_sampler=order))
    )
    assert ("seq_idx" in batches[0]) == ("position_ids" in options)
    [line] = [line for line in loader.explain().splitlines() if "read by the batch" in line]
    assert line.split()[4] == "on"
    assert "refused" not in line


def test_they_mix_with_packed_rows():
    sources = [seqloader.windows(DOCUMENTS, 9, **BOTH), seqloader.pack_sequences(DOCUMENTS, 9)]
    [batch] = seqloader.DataLoader(seqloader.mix(sources, [1, 1], length=4), 4)
    assert len(batch["cu_seq_lens_q"]) == 1 + (batch["position_ids"] == 0).sum()


@pytest.mark.parametrize("series", [np.zeros(9), np.zeros((9, 2), int)])
def test_only_token_ids_have_labels(series):
    with pytest.raises(ValueError, match="labels=True is for token ids"):
        seqloader.windows(series, 3, labels=True)


def test_labels_of_ones_own_are_refused():
    with pytest.raises(TypeError, match="labels must be True or False"):
        seqloader.windows(np.arange(9), 3, labels=np.arange(9))
    rows = seqloader.windows([{"input_ids": [1, 2], "labels": [-100, 2]}], 2, labels=True)
    with pytest.raises(ValueError, match="Use pack_sequences"):
        rows[0]
