"""What stops a trace or refuses a batch, what that leaves behind, and what `explain()` says."""

import inspect
import random
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import seqloader
from tests.support import (
    TorchLoader,
    assert_matches_torch,
    assert_same,
    random_states,
    run_script,
)
from tests.tracing.checks import (
    assert_reads_like_torch,
    assert_traced,
    contents,
    dataset_of,
    epoch_of,
    is_traced,
    row_of,
)

LENGTH = 40
RARE = 17


def written(getitem, **attributes):
    x = np.arange(LENGTH * 3.0).reshape(LENGTH, 3)
    usual = {"x": x, "t": torch.tensor(x), "y": list(range(LENGTH)), "calls": 0, "log": []}
    return dataset_of(getitem, LENGTH, **usual | attributes)


def read(getitem, **options):
    return assert_reads_like_torch(lambda: written(getitem), **{"batch_size": 4, **options})


def scaled(self, i):
    return self.x[i] * 2, torch.tensor(self.y[i])


# Each of these has one line that cannot be traced, with a word for what it does there.


def counts(self, i):
    x = self.x[i]
    self.calls += 1  # stops: calls
    return x


def logs(self, i):
    self.log.append(i)  # stops: append|log
    return self.x[i]


def edits_an_array(self, i):
    row = self.x[i]
    row += 1  # stops: in place
    return row


def edits_a_tensor(self, i):
    row = self.t[i].double()  # which is the same tensor, as it is a double already
    row.mul_(2)  # stops: in place|mul_
    return row


def edits_through_from_numpy(self, i):
    row = torch.from_numpy(self.x[i])
    row[0] = -1  # stops: in place|assigns|writes
    return row


def draws_from_python(self, i):
    x = self.x[i]
    return x + random.random()  # stops: random


def draws_from_numpy(self, i):
    noise = np.random.normal(size=3)  # stops: normal|random
    return self.x[i] + noise


def draws_from_torch(self, i):
    return self.t[i] + torch.randn(3)  # stops: randn|random


def branches_on_its_data(self, i):
    x = self.x[i]
    if x[0] == RARE * 3:  # stops: test|branch
        x = -x
    return x


def reduces(self, i):
    x = self.t[i]
    return x - x.mean()  # stops: mean


def prints(self, i):
    print("reading", i)  # stops: print
    return self.x[i]


def opens_a_file(self, i):
    with open(__file__, "rb") as file:  # stops: open
        return self.x[i], file.read(1)


def softened(x):
    return torch.exp(-x)  # stops: exp


def stops_in_a_helper(self, i):
    return softened(self.t[i])


def swallows_everything(self, i):
    try:  # noqa: SIM105
        self.calls += 1
    except:  # noqa: E722  # stops: bare except
        pass
    return self.x[i]


def falls_back_on_any_exception(self, i):
    try:
        return self.x[i] * (2 if self.y[i] == RARE else 1)  # stops: test|branch
    except BaseException:
        return self.x[0]


STOPPED = [
    *(counts, logs, edits_an_array, edits_a_tensor, edits_through_from_numpy, draws_from_python),
    *(draws_from_numpy, draws_from_torch, branches_on_its_data, reduces, prints, opens_a_file),
    *(stops_in_a_helper, swallows_everything, falls_back_on_any_exception),
]


@pytest.mark.parametrize("getitem", STOPPED)
def test_side_effects_happen_as_often_as_under_torch(getitem):
    loader, errors = read(getitem, epochs=2, shuffle=True)
    assert errors == []
    assert not is_traced(loader)


@pytest.mark.parametrize("getitem", STOPPED)
def test_explain_names_the_line_and_the_operation(getitem):
    lines, first = inspect.getsourcelines(softened if getitem is stops_in_a_helper else getitem)
    [(number, line)] = [each for each in enumerate(lines, first) if "# stops: " in each[1]]
    row = row_of(seqloader.DataLoader(written(getitem), 4), "read by the batch")
    place, _, operation = row.partition(", as it ")
    assert place.startswith("off tracing Written stopped at ")
    assert place.endswith(f"{Path(__file__).name}:{number}")
    assert any(word in operation for word in line.partition("# stops: ")[2].strip().split("|"))


@pytest.mark.parametrize("getitem", [*STOPPED, scaled])
def test_explain_has_no_side_effects(getitem, capsys):
    dataset = written(getitem)
    before = contents(vars(dataset)), random_states()
    seqloader.DataLoader(dataset, 4).explain()
    assert_same((contents(vars(dataset)), random_states()), before)
    assert capsys.readouterr() == ("", "")


def test_each_line_is_printed_once(capsys):
    list(seqloader.DataLoader(written(prints), 4))
    assert capsys.readouterr().out.splitlines() == [f"reading {i}" for i in range(LENGTH)]


@pytest.mark.posix
def test_workers_count_each_read_once():
    def getitem(self, i):
        self.reads[i] += 1
        return self.x[i]

    dataset = written(getitem, reads=torch.zeros(LENGTH).share_memory_())
    list(seqloader.DataLoader(dataset, 4, num_workers=2))
    assert dataset.reads.tolist() == [1] * LENGTH


def test_a_property_with_a_side_effect_runs_once_for_each_sample():
    def counted(self):
        self.calls += 1
        return self.x

    def build():
        dataset = written(lambda self, i: self.counted[i])
        type(dataset).counted = property(counted)
        return dataset

    loader, _ = assert_reads_like_torch(build, batch_size=4)
    assert loader.dataset.calls == LENGTH


def test_a_file_that_is_opened_at_the_first_read(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(LENGTH))

    def getitem(self, i):
        if self.file is None:
            self.file = np.load(path)
        return self.file[i]

    assert_reads_like_torch(lambda: written(getitem, file=None), epochs=2, batch_size=4)


def retries_the_next_index(self, i):
    while True:
        try:
            return self.t[i].exp()
        except:  # noqa: E722
            i = (i + 1) % len(self)


def retries_the_same_index(self, i):
    while True:
        try:
            return self.t[i].exp()
        except:  # noqa: E722
            continue


def retries_at_random(self, i):
    while True:
        with suppress(BaseException):
            return self.t[i].exp()
        i = random.randrange(len(self))


def retries_by_recursion(self, i):
    try:
        return self.t[i].exp()
    except:  # noqa: E722
        return self[(i + 1) % len(self)]


def retries_in_a_helper(self, i):
    def attempt(x):
        while True:
            try:
                return 1 if x > 5 else 0
            except BaseException:
                pass

    return attempt(self.y[i])


def skips_rows(self, i):
    while self.y[i] % RARE == 0:
        i += 1
    return self.x[i]


# These would swallow the timeout's exception too, so only its thread could end them.
@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize(
    "getitem",
    [
        *(retries_the_next_index, retries_the_same_index, retries_at_random),
        *(retries_by_recursion, retries_in_a_helper, skips_rows),
    ],
)
def test_a_loop_that_retries_ends(getitem):
    loader, errors = read(getitem)
    assert errors == []
    assert not is_traced(loader)


def with_rare(item):
    return [item if row == RARE else row for row in range(LENGTH)]


def checks_the_index(self, i):
    assert i != RARE
    return self.x[i]


def catches_a_none(self, i):
    try:
        return self.y[i] + 1
    except TypeError:
        return -1


# For each, one batch does not fit: a `__getitem__`, the rare item of `y`, and the errors.
MISFITS = {
    "None": (scaled, None, [RuntimeError]),
    "a float among integers": (scaled, 0.5, []),
    "a huge integer": (lambda self, i: self.y[i] % 7, 10**30, []),
    "a product that overflows": (lambda self, i: self.y[i] * 4 // 8, 2**62, []),
    "an index off the end": (lambda self, i: self.x[self.y[i]], LENGTH, [IndexError]),
    "a window off the end": (lambda self, i: self.t[i : i + 2], RARE, [RuntimeError]),
    "a division by zero": (lambda self, i: 1 / (self.y[i] + 1), -1, [ZeroDivisionError]),
    "a failed assertion": (checks_the_index, RARE, [AssertionError]),
    "a None that is tested for": (lambda self, i: 0 if self.y[i] is None else 1, None, []),
    "a None that is caught": (catches_a_none, None, []),
}


@pytest.mark.parametrize(("getitem", "item", "expected"), MISFITS.values(), ids=MISFITS)
def test_only_the_batch_that_does_not_fit_is_read_by_sample(getitem, item, expected):
    loader, errors = assert_reads_like_torch(
        lambda: written(getitem, y=with_rare(item)), batch_size=4
    )
    assert len(errors) == len(expected)
    assert getitem is scaled or errors == expected  # the versions of torch differ about None
    assert is_traced(loader)
    if not errors:
        assert_traced(loader, refused=1)


def test_a_tensor_that_overflows_its_place_in_an_array():
    def getitem(self, i):
        row = np.zeros(2, np.int32)
        row[0] = torch.tensor(self.y[i])
        return row

    loader, _ = assert_reads_like_torch(lambda: written(getitem, y=with_rare(2**40)), batch_size=4)
    assert is_traced(loader) or np.__version__ < "2"  # which promotes by value


def looks_up(self, i):
    return self.x[self.y[i]]


def test_an_error_is_the_datasets_own_and_names_the_index(make_loader):
    loader = make_loader(written(looks_up, y=with_rare(1000)), 4)
    with pytest.raises(IndexError, match="index 1000 is out of bounds") as caught:
        list(loader)
    assert f"index {RARE}" in "".join(traceback.format_exception_only(caught.value))
    assert is_traced(loader)


@pytest.mark.parametrize("row", [0, LENGTH - 1])
def test_a_bad_first_or_last_row_raises_only_in_its_own_batch(row):
    y = [1000 if each == row else each for each in range(LENGTH)]
    _, errors = assert_reads_like_torch(lambda: written(looks_up, y=y), batch_size=4, shuffle=True)
    assert errors == [IndexError]


def test_a_bad_row_that_the_sampler_leaves_out_raises_nothing():
    y, sampler = [None, *range(1, LENGTH)], range(1, LENGTH)
    _, errors = assert_reads_like_torch(lambda: written(scaled, y=y), batch_size=4, sampler=sampler)
    assert errors == []


def test_max_errors_replaces_what_it_would_without_tracing(make_loader):
    dataset = written(looks_up, y=with_rare(1000))
    traced, plain = (make_loader(dataset, 4, max_errors=1, vectorize=on) for on in (True, False))
    assert_same(list(traced), list(plain))
    assert [(bad.index, type(bad.error)) for bad in traced.errors] == [(RARE, IndexError)]
    assert_traced(traced, refused=1)


def test_one_error_more_than_max_errors_raises():
    dataset = written(looks_up, y=[1000, *with_rare(1000)[1:]])
    loaders = [seqloader.DataLoader(dataset, 4, max_errors=1, vectorize=on) for on in (True, False)]
    traced, plain = map(epoch_of, loaders)
    assert_same(traced, plain)
    assert traced[RARE // 4] is IndexError


@pytest.mark.parametrize("keys", [[1.0, 2.0], [True, False], [torch.tensor(1)] * 2, [[1, 2]] * 2])
def test_keys_that_are_not_integers(keys):
    def getitem(self, i):
        return (self.x[i] if isinstance(i, int) else -self.x[i]), i

    read(getitem, batch_size=2, sampler=[0, 1, *keys, np.int64(2), np.uint8(3)])


@pytest.mark.parametrize("option", [{"vectorize": False}, {"collate_fn": list}])
def test_what_switches_tracing_off(option):
    dataset = written(scaled)
    loader = seqloader.DataLoader(dataset, 4, **option)
    assert_same(list(loader), list(TorchLoader(dataset, 4, collate_fn=option.get("collate_fn"))))
    assert not is_traced(loader)
    assert is_traced(seqloader.DataLoader(dataset, 4))


def test_a_dataset_with_getitems_is_read_by_that():
    def scenario(loader_class):
        dataset = written(scaled)
        type(dataset).__getitems__ = lambda self, keys: [-self.x[key] for key in keys]
        return list(loader_class(dataset, 4))

    assert_matches_torch(scenario)


def from_a_cell(source):
    """A `__getitem__` whose source text is nowhere to be found."""
    exec(compile(source, "<cell 3>", "exec"), names := {"torch": torch})
    return names["getitem"]


def test_code_with_no_source_text_is_traced():
    loader, _ = read(from_a_cell("def getitem(self, i):\n    return torch.tensor(self.x[i]) / 3"))
    assert_traced(loader)


def test_code_with_no_source_text_has_a_place_in_the_report():
    loader, _ = read(from_a_cell("def getitem(self, i):\n    x = self.t[i]\n    return x.exp()"))
    assert "stopped at <cell 3>:3, as it " in row_of(loader, "read by the batch")


@pytest.mark.posix
@pytest.mark.programs
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_trace_too(method, tmp_path):
    source = """
        import sys
        import numpy as np
        import torch
        import seqloader

        SCALE = 3

        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.x, self.y = np.arange(120.0).reshape(40, 3), list(range(40))
                self.y[17] = 10**30

            def __len__(self):
                return 40

            def __getitem__(self, i):
                return torch.from_numpy(self.x[i]).float() / SCALE, self.y[i] % 7

        if __name__ == "__main__":
            from tests.support import assert_same

            loader = seqloader.DataLoader(
                Rows(), 4, num_workers=1, multiprocessing_context=sys.argv[1]
            )
            assert_same(list(loader), list(torch.utils.data.DataLoader(Rows(), 4)))
            print(loader.explain())
    """
    report = " ".join(run_script(tmp_path, source, method).split())
    assert "Rows was traced" in report
    # Only a worker that has traced the dataset can have refused a batch.
    assert "in every batch off 1 read by sample" in report
