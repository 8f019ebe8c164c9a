"""`cache`: deciding whether what is on disk is valid, and building it if not.

A valid cache opens without a lock. Otherwise one process takes the directory's lock and builds, or
resumes an unfinished build of the same dataset, while the others wait and then open the result.
Each rebuild is logged with its reason.
"""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from seqloader.arrays.dataset import as_dataset
from seqloader.arrays.frames import is_table
from seqloader.base.arguments import check_sequence, integer, local_folder
from seqloader.base.generators import random_state_kept
from seqloader.base.messages import add_note, warn
from seqloader.base.progress import progress_bar
from seqloader.base.systems import make_private_folder
from seqloader.caching.building import Build, encode_attributes, lend_attributes
from seqloader.caching.cached import (
    CachedDataset,
    lacks_attributes,
    open_manifest,
)
from seqloader.caching.chunks import Chunk, DatasetChunks, Replaced, Work, compute_locally
from seqloader.caching.cluster import compute_on_cluster
from seqloader.caching.corpus import corpus_files
from seqloader.caching.directory import (
    LOCK,
    MANIFEST,
    DamagedCacheError,
    builds_in,
    clear,
    delete_all_but,
    delete_replaced,
    finished_build,
    is_held,
    read_manifest,
)
from seqloader.caching.growth import Donor, Plan
from seqloader.caching.identity import Identity, check_key, shallow_copies
from seqloader.caching.origins import has_shards
from seqloader.reading.composites import source_name, unwrapped
from seqloader.reading.fields import check_complete
from seqloader.workers.cluster import Cluster, refuse_workers_beside_client

_logger = logging.getLogger("seqloader")
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CURE_FOR_STATE = {
    "cache": "Make sure that reading a sample does not change the data in place",
    "map_to_cache": "Make sure that the function keeps nothing between calls, such as the texts "
    "that it has seen: do that work on the inputs beforehand",
}


def cache(
    dataset: Any,
    directory: str | os.PathLike[str],
    *,
    key: str | int | None = None,
    num_workers: int = 0,
    chunk_size: int | None = None,
    client: Any = None,
    progress: bool = True,
    max_errors: int = 0,
) -> CachedDataset:
    """Compute a map-style dataset once, and return the same samples from mapped files.

    A later call, from any process, finds them again. It builds anew if the data or the code has
    changed, and carries on if a build was cut short.

    Args:
        directory: the local folder where the cache is kept. Each dataset needs its own.
        key: what tells this dataset from others, in place of a fingerprint of its data and code.
            One that reads from a server needs it.
        num_workers: how many processes compute the samples. With 0, this one does.
        chunk_size: how many samples are computed and written at a time. By default about 8 MB.
        client: a `dask.distributed.Client`, whose workers compute the samples. They must all see
            `directory` under the same path.
        progress: whether to show a progress bar while building.
        max_errors: how many samples may fail to read. Each is logged, listed in the result's
            `errors` and replaced by the next good one. One more raises.
    """
    if is_table(dataset):
        check_complete(dataset := as_dataset(dataset))
    check_sequence(dataset := as_dataset(dataset), "cache()")
    check_key(key)
    path = local_folder("directory", directory)
    title = f"Caching {source_name(dataset)}"
    options = BuildOptions(title, "sample", num_workers, client, progress, max_errors).checked()
    if chunk_size is not None:
        integer("chunk_size", chunk_size, 1)
    return cache_dataset(unwrapped(dataset), path, key, chunk_size, options)


def cache_dataset(
    dataset: Any, path: Path, key: str | int | None, chunk_size: int | None, options: "BuildOptions"
) -> CachedDataset:
    """`cache`, once its arguments are checked."""
    identity = Identity(dataset, key, len(dataset), files=corpus_files(dataset, key is None))
    probed = shallow_copies(dataset) if options.has_workers else dataset
    identity.probe_with(probed, max_errors=options.max_errors)
    num_workers, client = options.num_workers, options.client

    def work_for(build: Build, plan: Plan) -> Work:
        workers = num_workers if client is None else Cluster(client).backend.count_workers()
        spans = plan.to_compute(len(dataset), chunk_size or identity.probe.chunk_size(workers))
        maker = DatasetChunks(dataset, options.max_errors, has_shards(dataset))
        return Work(maker, spans, len(dataset), dataset)

    cached = open_or_build(path, identity, work_for, options)
    if lacks_attributes(cached):
        lend_attributes(cached, dataset)
    return cached


class BuildOptions(NamedTuple):
    """The arguments that say how a cache is built, rather than what it holds."""

    title: str  # of the progress bar
    unit: str  # that it counts
    num_workers: int = 0
    client: Any = None
    progress: bool = True
    max_errors: int = 0

    @property
    def has_workers(self) -> bool:
        return bool(self.num_workers) or self.client is not None

    def checked(self) -> Self:
        num_workers, client = integer("num_workers", self.num_workers, 0), self.client
        if client is not None:
            Cluster(client)  # which refuses anything but a client
            refuse_workers_beside_client(num_workers)
        max_errors = integer("max_errors", self.max_errors, 0)
        return self._replace(num_workers=num_workers, max_errors=max_errors)


def open_or_build(
    path: Path,
    identity: Identity,
    work_for: Callable[[Build, Plan], Work],
    options: BuildOptions,
) -> CachedDataset:
    """The cache with this identity. If there is none, one process builds it and the others wait."""
    cached, _ = _open_if_valid(path, identity)
    if cached is None:
        # A run must draw the same numbers whether or not it had to build.
        with locked(path), random_state_kept(identity.generators):
            cached, reason = _open_if_valid(path, identity)  # another process may have built it
            if cached is None:
                build, plan = _resume_or_begin(path, identity, reason, options.max_errors)
                with closing(plan):
                    _complete(build, plan, work_for(build, plan), identity, options)
                cached = open_manifest(path, read_manifest(path) or {}, identity.probe.classes)
    delete_replaced(path)
    _report_errors(cached, path, identity, options.max_errors)
    if cached._is_random:
        warn(
            f"This dataset's samples are random, and the cache in {path} freezes them: every epoch "
            "gets the same ones. Shuffle and augment after the cache. Should nothing in it be "
            f"random? {_CURE_FOR_STATE[identity.maker]}."
        )
    return cached


def _refuse_state(identity: Identity) -> None:
    if identity.probe.is_random and identity.probe.is_changed_by_reading():
        raise ValueError(
            f"These samples depend on what was read before them. {identity.maker}() reads a few "
            "more than once, and may share out or resume the rest, so the cache would be wrong. "
            f"{_CURE_FOR_STATE[identity.maker]}."
        )


def _report_errors(cached: CachedDataset, path: Path, identity: Identity, max_errors: int) -> None:
    if not (errors := cached.errors):
        return
    what = f"holds other samples in place of {len(errors)} that failed to read"
    if identity.maker == "map_to_cache":
        what = f"leaves out {len(errors)} of its inputs as bad"
    summary = (
        f"The cache in {path} {what}, the first at index {errors[0].index} ({errors[0].error})."
    )
    if len(errors) > max_errors:
        raise ValueError(f"{summary} Repair them, or pass max_errors={len(errors)}.")
    _logger.warning("%s Its `errors` lists them.", summary)


def _open_if_valid(path: Path, identity: Identity) -> tuple[CachedDataset | None, str | None]:
    """The cache if there is a valid one, and otherwise the reason why the one there is not."""
    try:
        if (manifest := read_manifest(path)) is None:
            return None, None
        if reason := identity.mismatch_with(
            manifest.get("identity"), path / str(manifest.get("folder"))
        ):
            return None, reason
        cached = open_manifest(path, manifest, identity.probe.classes)
        is_suspect = manifest.get("is_unverified") and not cached._is_random
        if is_suspect and identity.probe.disagrees_with(cached):
            return None, "it holds other samples than it was given"
        if (index := identity.probe.repaired([bad.index for bad in cached.errors])) is not None:
            return None, f"sample {index}, which had been replaced, can now be read"
        return cached, None
    except DamagedCacheError as error:
        return None, error.reason


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the one process that builds in a directory."""
    from filelock import FileLock, Timeout  # slow to import

    make_private_folder(path)
    lock = FileLock(path / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _logger.warning("Waiting for another process to build the cache in %s.", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _resume_or_begin(
    path: Path, identity: Identity, reason: str | None, max_errors: int
) -> tuple[Build, Plan]:
    """This dataset's unfinished build or a new one, and what it can copy from the others."""
    old = finished_build(path)
    builds = {folder: Build.unfinished(folder) for folder in builds_in(path) if folder != old}
    resumed = None
    for build in [each for each in builds.values() if each is not None]:
        if (mismatch := identity.mismatch_with(build.identity, build.path)) is None:
            build.recover()
            bad = [each.position for each in build.replaced]
            if len(bad) <= max_errors and identity.probe.repaired(bad) is None:
                resumed = build
                break
        reason = reason or mismatch or "its unfinished build has replaced samples"
    donors = [_donor(old, None, identity)] if old else []
    for folder, other in builds.items():
        if other is None or other is not resumed:
            donors.append(None if other is None else _donor(folder, other, identity))
            if donors[-1] is None and not is_held(folder):
                clear(folder, keep=set())
    if resumed is not None:
        _logger.warning("Resuming the cache in %s at sample %d.", path, len(resumed))
        build = resumed
    else:
        _refuse_state(identity)
        if reason is not None or builds:
            cause = reason or f"it has no {MANIFEST}"
            _logger.warning("Rebuilding the cache in %s, because %s.", path, cause)
        build = Build.begin(path, identity.as_json(), identity.sources)
    plan = Plan(build, identity, [donor for donor in donors if donor])
    if plan.copied_inputs:
        _logger.warning("It keeps what %d inputs in unchanged files gave.", plan.copied_inputs)
    return build, plan


def _donor(folder: Path, unfinished: Build | None, identity: Identity) -> Donor | None:
    """The finished build or an unfinished one, if it has chunks that are worth copying."""
    manifest = (read_manifest(folder.parent) or {}) if unfinished is None else {}
    recorded = manifest.get("identity") if unfinished is None else unfinished.identity
    if files := identity.unchanged_files(recorded, folder):
        if unfinished is not None:
            unfinished.recover()
            manifest = unfinished.manifest([])
        # Read through, or else damage would be copied and get a checksum of its own.
        with suppress(DamagedCacheError):
            return Donor(
                open_manifest(folder.parent, manifest, identity.probe.classes, True), files
            )
    return None


def _complete(
    build: Build, plan: Plan, work: Work, identity: Identity, options: BuildOptions
) -> None:
    """Compute and write the remaining chunks, and then the manifest."""
    computed = (
        compute_locally(work, options.num_workers)
        if options.client is None
        else compute_on_cluster(work, options.client, build.path)
    )
    title, unit, is_shown = options.title, options.unit, options.progress
    bar = progress_bar(title, unit, work.total, done=build.inputs, is_shown=is_shown)
    began = time.monotonic()
    try:
        with closing(computed), bar:
            for chunk in plan.in_order(computed):
                bar.update(chunk.inputs - build.inputs)
                build.add(chunk, _admit(chunk, len(build.replaced), options.max_errors))
                identity.sources.add_digests(build.path, began)
        plan.close()
        if work.is_read_here or not options.has_workers:  # or it is copies that have been used
            identity.add_after_use(build.identity)
        build.finish(list(encode_attributes(work.described, build.replaced)))
    except OSError as error:
        if error.errno in _OUT_OF_SPACE:
            if options.client is not None:  # its workers' writes do not make room themselves
                delete_all_but(build.path)
            add_note(
                error,
                f"There is no room for the cache in {build.path.parent}. Free some space and call "
                f"{identity.maker}() again: it keeps the chunks that it has finished.",
            )
        raise


def _admit(chunk: Chunk, earlier: int, max_errors: int) -> list[Replaced]:
    """A chunk's replaced samples, once they are logged. The first beyond the limit is raised."""
    for count, (bad, failure) in enumerate(chunk.bad, earlier + 1):
        what = "input" if bad.substitute is None else "sample"
        if count > max_errors:
            error = failure.rebuild()
            add_note(error, f"This is one bad {what} more than max_errors={max_errors} allows.")
            raise error
        if bad.substitute is None:
            _logger.warning("Input %d is left out. %s", bad.position, bad.error)
        else:
            _logger.warning("Sample %d failed to read, and sample %d takes its place. %s", *bad)
    return [bad for bad, _ in chunk.bad]
