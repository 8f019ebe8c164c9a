"""Every stage behaves as the list that it stands for."""

import inspect

import numpy as np
import pytest
import seqtools
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import seqloader
from seqloader import Pipeline, mix, stages, take
from seqloader.pipeline import _TAKE_A_LIST, _takes_a_function
from tests.support import ROOT, Computed

BOUNDS = st.none() | st.integers(-9, 9)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, -1, -3]))
AS_INDEX_ARRAY = st.sampled_from(
    [list, lambda i: np.array(i, np.int8), lambda i: torch.tensor(i, dtype=torch.int64)]
)


def draw_step(draw, pipeline, items):
    """Apply one random stage to a pipeline, and the same by hand to its list."""
    length = len(items)
    names = "map starmap slice gather mask zip concat shuffle shard split filter batch thread"
    match draw(st.sampled_from([*names.split(), "seqtools", "mix"])):
        case "map":
            return pipeline.map(repr), [repr(item) for item in items]
        case "starmap":
            return pipeline.zip(range(length)).starmap(lambda x, i: (i, x)), list(enumerate(items))
        case "slice":
            key = draw(SLICES)
            return pipeline[key], items[key]
        case "gather":
            indices = draw(st.lists(st.integers(-length, length - 1), max_size=6)) if items else []
            return pipeline[draw(AS_INDEX_ARRAY)(indices)], [items[i] for i in indices]
        case "mask":
            mask = draw(st.lists(st.booleans(), min_size=length, max_size=length))
            key = draw(st.sampled_from([list, np.array, torch.tensor]))(mask)
            return pipeline.gather(key), [x for x, keep in zip(items, mask, strict=True) if keep]
        case "zip":
            return pipeline.zip(pipeline[::-1]), list(zip(items, items[::-1], strict=True))
        case "concat":
            return pipeline.concat([], "xy", pipeline[:2]), [*items, "x", "y", *items[:2]]
        case "shuffle":
            return pipeline.shuffle(seed=3), [
                items[i] for i in stages.shuffle(range(length), seed=3)
            ]
        case "shard":
            return pipeline.shard(3, 1), items[1::3]
        case "split" if "shuffle" not in repr(pipeline) and "mix" not in repr(pipeline):
            chosen = stages.split(range(length), [0.6, 0.4])[0]
            return pipeline.split([0.6, 0.4])[0], [items[i] for i in chosen]
        case "filter" if "shuffle" not in repr(pipeline) and "mix" not in repr(pipeline):
            kept = pipeline.filter(lambda x: "1" in repr(x), progress=False)
            return kept, [item for item in items if "1" in repr(item)]
        case "batch":
            size, drop = draw(st.integers(1, 4)), draw(st.booleans())
            groups = [items[start : start + size] for start in range(0, length, size)]
            expected = [group for group in groups if len(group) == size or not drop]
            return pipeline.batch(size, drop_last=drop, collate_fn=list), expected
        case "thread":
            return pipeline.prefetch(2, "thread"), items
        case "mix" if items:
            chosen = mix([range(length), [-1]], [2, 1])
            return mix([pipeline, ["z"]], torch.tensor([2, 1])), [[*items, "z"][i] for i in chosen]
    return pipeline.pipe(seqtools.smap, lambda x: [x]), [[item] for item in items]


def assert_behaves_as(pipeline, items, key):
    length = len(items)
    assert len(pipeline) == length
    assert list(pipeline) == items
    assert [pipeline[i] for i in range(-length, length)] == items + items
    assert [pipeline[np.uint8(i)] for i in range(min(length, 3))] == items[:3]
    assert [pipeline[i] for i in torch.arange(length)] == items
    assert list(take(pipeline, list(range(length)))) == items
    assert list(pipeline[key]) == items[key]
    for beyond in (length, -length - 1):
        with pytest.raises(IndexError):
            pipeline[beyond]


@pytest.mark.timeout(180)
@pytest.mark.usefixtures("quick_smap")
@settings(max_examples=400)
@given(st.data(), st.integers(0, 8), st.integers(1, 5), SLICES)
def test_random_chains(data, length, depth, key):
    # This source never raises IndexError, so only its length can end an iteration.
    pipeline, items = Pipeline(Computed(int, length)), list(range(length))
    for _ in range(depth):
        pipeline, items = draw_step(data.draw, pipeline, items)
    with pipeline:
        assert_behaves_as(pipeline, items, key)


def test_none_of_seqtools_faults_shows_through():
    small = [0, 1, 2]
    mapped = stages.smap(abs, small)
    assert list(mapped[3:]) == list(mapped[-9::-1]) == list(stages.smap(abs, [])[0:]) == []
    assert list(stages.gather(mapped, torch.tensor([2, 0]))) == [2, 0]
    assert list(stages.gather(small, [True, False, True])) == [0, 2]
    assert list(mapped[torch.tensor([1])]) == [1]
    assert stages.batch(range(1000), 100)[np.uint8(3)][0] == 300
    assert [len(part) for part in stages.split(small, [3, 0, 0])] == [3, 0, 0]
    assert Pipeline(seqtools.arange(3))[-1] == 2
    assert list(Pipeline(seqtools.smap(abs, Computed(int, 3)))) == small
    with pytest.raises(IndexError):
        Pipeline(seqtools.arange(3))[5]
    with pytest.raises(ValueError, match=r"\[2, 1\]"):
        stages.smap(max, [1, 2], [1])


def test_seqtools_functions_take_our_stages():
    ours = stages.smap(abs, stages.gather([0, -1, -2, -3], [3, 2, 1, 0]))
    assert list(seqtools.gather(ours[1:], [2, 0])) == [0, 2]
    assert list(seqtools.starmap(max, seqtools.collate([ours, ours[::-1]]))) == [3, 2, 2, 3]
    assert list(seqtools.interleave(ours[:1], stages.concat("a", "b"))) == [3, "a", "b"]
    assert [list(part) for part in seqtools.split(ours, 1)] == [[3, 2], [1, 0]]


def test_a_stage_is_immutable():
    indices = np.array([0, 1])
    gathered = Pipeline("abc").gather(indices)
    indices[0] = 2
    assert list(gathered) == ["a", "b"]
    with pytest.raises(TypeError, match="item assignment"):
        gathered[0] = "z"


@pytest.mark.parametrize(
    ("build", "error", "advice"),
    [
        (lambda p: Pipeline(iter(p)), TypeError, "needs a sequence"),
        (lambda p: Pipeline({"a": 1}), TypeError, "needs a sequence"),
        (lambda p: p.pipe(seqtools.cycle), TypeError, "needs a length"),
        (lambda p: p.concat(pytest.importorskip("pandas").Series([1])), TypeError, "to_numpy"),
        (lambda p: p.map(3), TypeError, "must be callable"),
        (lambda p: p.filter(None), TypeError, "predicate"),
        (lambda p: p.gather([4]), IndexError, "index 4 is out of range for 4"),
        (lambda p: p.gather([True]), IndexError, "mask of 1"),
        (lambda p: p.gather([0.5]), TypeError, "integers"),
        (lambda p: p.gather([[0]]), TypeError, "flat"),
        (lambda p: p["a"], TypeError, "An index must be"),
        (lambda p: p.zip("ab"), ValueError, r"\[4, 2\]"),
        (lambda p: p.concat(5), TypeError, "needs a sequence"),
        (lambda p: p.shuffle(seed=-1), ValueError, "seed"),
        (lambda p: p.random_map(max, seed=None), TypeError, "seed"),
        (lambda p: p.shard(2, 2), ValueError, "less than num_shards"),
        (lambda p: p.split([0.5, 0.4]), ValueError, "add up to 0.9"),
        (lambda p: p.split([3, 3]), ValueError, "counts that add up to 4"),
        (lambda p: p.split([-1, 5]), ValueError, "negative"),
        (lambda p: p.split(0.5), ValueError, "list of numbers"),
        (lambda p: p.shuffle()[:2].split([1, 1]), ValueError, "before the shuffle"),
        (lambda p: p.shuffle().batch(2).filter(bool), ValueError, "before the shuffle"),
        (lambda p: p.batch(0), ValueError, "size must be at least 1"),
        (lambda p: p.batch(2.0), TypeError, "size must be an integer"),
        (lambda p: p.batch(2, collate_fn="stack"), TypeError, "collate_fn"),
        (lambda p: p.prefetch(-1), ValueError, "nworkers"),
        (lambda p: p.prefetch(2, "process"), ValueError, "sharedmem"),
        (lambda p: p.prefetch(2, max_buffered=1), ValueError, "max_buffered must be at least 2"),
        (lambda p: p.prefetch(2, start_hook=1), TypeError, "start_hook"),
        (lambda p: p.epoch(-1), ValueError, "n must"),
        (lambda p: p.epochs(1.5), TypeError, "n must"),
        (lambda p: mix([p, p], [1]), ValueError, "one weight for each"),
        (lambda p: mix([p, p], [0, 0]), ValueError, "zero"),
        (lambda p: mix([p, []], [1, 1]), ValueError, "Sequence 1 is empty"),
    ],
)
def test_a_bad_argument_fails_when_the_stage_is_built(build, error, advice):
    with pytest.raises(error, match=advice):
        build(Pipeline(range(4)))


def invert(number):
    return 1 / number


@pytest.mark.parametrize(
    "finish",
    [
        lambda p: p,
        lambda p: p.shuffle().batch(3),
        lambda p: p.batch(3).prefetch(2),
        lambda p: p.prefetch(2, "thread").batch(3),
    ],
)
def test_an_error_names_its_stage_its_index_and_the_line_that_made_the_stage(finish):
    faulty = Pipeline([5, 4, 0, 2]).map(invert)
    expected = r"item 2 of the stage map\(invert\) .*test_like_lists.py, line \d+: `faulty = Pipe"
    with finish(faulty) as pipeline, pytest.raises(ZeroDivisionError, match=expected):
        list(pipeline)


def test_an_error_in_a_collate_or_a_predicate_names_its_stage():
    with pytest.raises(TypeError, match=r"item 0 of the stage batch\(2, invert\) \(made at"):
        Pipeline([1, 2]).batch(2, collate_fn=invert)[0]
    with pytest.raises(ZeroDivisionError, match=r"item 1 of the stage filter\(invert\) \(made at"):
        Pipeline([1, 0]).filter(invert, progress=False)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterators_stay_in_step_after_an_error(workers):
    faulty = Pipeline([1, 0, 1, 1, 1, 1]).map(invert).prefetch(workers, "thread")
    with faulty.zip(range(6)).batch(3, collate_fn=list) as pipeline:
        iterator = iter(pipeline)
        with pytest.raises(ZeroDivisionError):
            next(iterator)
        assert list(iterator) == [[(1, 3), (1, 4), (1, 5)]]


@pytest.mark.parametrize("finish", [lambda p: p, lambda p: p.batch(2), lambda p: p.prefetch(1)])
def test_stop_iteration_never_shortens_a_pipeline(finish):
    pipeline = finish(Pipeline([[1], []]).map(iter).map(next))
    with pipeline, pytest.raises(RuntimeError, match="raised StopIteration"):
        list(pipeline)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((seqtools.starmap, max), "ab"),
        ((stages.sfilter, "a".__eq__), "a"),
        ((seqtools.concatenate, "c"), "abc"),
        ((seqtools.concatenate, ["c", ...]), "cab"),
        ((seqtools.interleave, "xy"), "axby"),
        ((seqtools.case, [1, 0], "xy", ...), "ay"),
        ((seqtools.prefetch, 1), "ab"),
        ((sorted,), "ab"),
        ((lambda f, n: list(f)[:n], 1), "a"),
        ((lambda sequences: list(sequences)[::-1],), "ba"),
        ((lambda function, items: list(map(function, items)), str.upper, ...), "AB"),
    ],
)
def test_pipe_puts_the_pipeline_in_its_place(arguments, expected):
    source = ["aa", "ab"] if arguments[0] is seqtools.starmap else "ab"
    with Pipeline(source).pipe(*arguments) as piped:
        assert "".join(piped) == expected


def test_pipe_knows_each_function_whose_first_argument_is_not_a_sequence():
    for module in (seqtools, stages, seqloader):
        for function in filter(inspect.isfunction, (getattr(module, n) for n in module.__all__)):
            first = next(iter(inspect.signature(function).parameters.values()), None)
            name = first.name if first and first.kind is not first.VAR_POSITIONAL else None
            assert _takes_a_function(function) == (name in ("f", "function", "predicate"))
            assert (function in _TAKE_A_LIST) == (name == "sequences")


def test_a_concat_goes_on_after_an_error():
    iterator = iter(Pipeline([0, 1]).map(invert).concat([], [5]))
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [1, 5]


def test_an_error_in_seqtools_smap_names_its_stage_too():
    faulty = Pipeline([1, 0]).pipe(seqtools.smap, invert)
    with pytest.raises(
        ZeroDivisionError, match=r"item 1 of the stage seqtools.smap\(invert\).*`faulty ="
    ):
        faulty.batch(2)[0]


def test_index_does_not_hide_an_index_error():
    assert Pipeline("abab").index("a", 1) == 2
    with pytest.raises(IndexError):
        Pipeline([[]]).map(lambda item: item[0]).index(1)


def test_a_pipeline_shows_only_its_documented_methods():
    documented = (ROOT / "docs/reference/pipelines.md").read_text()
    public = {name for name in dir(Pipeline([])) if not name.startswith("_")} - set(dir([]))
    assert [name for name in public if f"{name}(" not in documented] == []
