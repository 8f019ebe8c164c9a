"""Generated `__getitem__` bodies give what they give under torch's loader, traced or not.

`SEQLOADER_TEST_BODIES=5000` runs that many, and `SEQLOADER_TEST_BODIES=1234:1235` those seeds.
"""

import functools
import os
import random
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import seqloader
from tests.support import TorchLoader, assert_same, random_states, seed_everything
from tests.tracing import bodies
from tests.tracing.checks import contents, epoch_of, is_traced, refusals, used_up
from tests.tracing.columns import LENGTH

SEEDS = range(*map(int, os.environ.get("SEQLOADER_TEST_BODIES", "200").split(":")))
GROUP = 50
SAMPLERS = {
    "with repeats and negative keys": [*range(-LENGTH, 0, 2), *range(LENGTH), 5, 5, 5],
    "of numpy's integers": np.arange(LENGTH)[::-1],
}


class Observed(NamedTuple):
    errors: list  # for each step, the type of its error or None
    batches: list
    state: list  # of the dataset and its surroundings
    generators: list


class Result(NamedTuple):
    ran: bool  # whether most batches came without an error
    traced: bool  # and whether most of them were then read by the batch
    refused: bool  # whether it was traced, but some batch did not fit


def options_for(seed):
    rng = random.Random(f"options {seed}")
    options = {"batch_size": rng.choice([1, 3, 3, 8, 8, 8, 13, 13, 16, 16, 40])}
    if rng.random() < 0.1:
        return {**options, "sampler": SAMPLERS[rng.choice(list(SAMPLERS))]}
    return {**options, "shuffle": rng.random() < 0.7}


def state_of(dataset, surroundings):
    return contents([vars(dataset), surroundings()])


def observe(loader_class, source, options):
    dataset, surroundings = bodies.run(source)
    seed_everything(0)
    loader = loader_class(dataset, **options)
    steps = epoch_of(loader)
    errors = [step if isinstance(step, type) else None for step in steps]
    return loader, Observed(
        errors, used_up(steps), state_of(dataset, surroundings), random_states()
    )


def assert_alike(ours, theirs):
    assert ours.errors == theirs.errors, "other errors"
    assert_same(ours.batches, theirs.batches)
    has_same_effects = ours.state == theirs.state
    assert has_same_effects, "other side effects"
    assert_same(ours.generators, theirs.generators)


def compare(seed, body, options):
    _, theirs = observe(TorchLoader, body.source, options)
    loader, ours = observe(seqloader.DataLoader, body.source, options)
    assert_alike(ours, theirs)
    if seed % 40 == 0 and not body.has_hazard and ours.state == state_of(*bodies.run(body.source)):
        # torch's workers treat samples of mixed dtypes otherwise than its caller does.
        _, ours = observe(seqloader.DataLoader, body.source, {**options, "num_workers": 2})
        assert_alike(ours, theirs)
    good, traced, refused = theirs.errors.count(None), is_traced(loader), refusals(loader)
    ran = good > len(loader) / 2
    return Result(ran, ran and traced and refused < good / 2, traced and refused > 0)


@functools.cache
def result_of(seed):
    """A `Result`, or the report of a failure."""
    with warnings.catch_warnings(action="ignore"):  # of overflows and the like, which are meant
        body, options = bodies.generate(seed), options_for(seed)
        try:
            return compare(seed, body, options)
        except Exception:
            rerun = f"SEQLOADER_TEST_BODIES={seed}:{seed + 1}"
            cause = traceback.format_exc(limit=-1)[:1500]
            return f"Seed {seed} ({rerun}), with {options}\n\n{body.source}\n{cause}"


@pytest.mark.parametrize("start", SEEDS[::GROUP])
def test_bodies_give_what_they_give_under_torch(start):
    results = map(result_of, range(start, min(start + GROUP, SEEDS.stop)))
    if failures := sorted((each for each in results if isinstance(each, str)), key=len):
        pytest.fail(f"\n{'-' * 80}\n".join(failures), pytrace=False)


def share_that(what):
    results = [result_of(seed) for seed in range(100)]
    return sum(isinstance(each, Result) and getattr(each, what) for each in results) / len(results)


def test_most_bodies_run():
    assert share_that("ran") >= 0.8


def test_a_good_share_of_bodies_is_traced():
    assert share_that("traced") >= 0.25


def test_some_traced_bodies_have_batches_that_do_not_fit():
    assert share_that("refused") >= 0.02
