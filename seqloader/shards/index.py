"""Finding each file's index: in the cache, published beside the file, or else by a scan.

A scan reads a whole tar, so it is done once and kept. The indexes of one folder are stored
together, as an `.npz` file with a JSON header and one array of all their blocks. That form is the
same in the cache as in a published `seqloader-index.npz`, and later releases must go on reading it.
"""

import io
import json
import logging
import os
import threading
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from seqloader.base.file_stamps import inodes_count
from seqloader.base.progress import progress_bar
from seqloader.shards.blocks import FileIndex, Format, Progress
from seqloader.shards.cache import Cache, CacheFullError, Create
from seqloader.shards.file_systems import File, bare_tag
from seqloader.shards.storage import Storage
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import is_remote, join_name, key_of, server_of, shown, split_name

Indexes = dict[File, FileIndex]
PassOver = Callable[[File, ValueError], None]  # raises, or lets a scan go on without that file
Folders = dict[str, dict[str, File]]  # by the folder's URL, and then by name

_SAVE_EVERY_SECONDS = 30
_logger = logging.getLogger("seqloader")

PUBLISHED_NAME = "seqloader-index.npz"
_FORMAT, _VERSION = "seqloader-shards", 1


def indexes_of(
    files: Sequence[File], form: Format, storage: Storage, cache: Cache, pass_over: PassOver
) -> Indexes:
    """Each file's index. Of the processes that share a cache, one scans while the others wait."""
    folders, by_inode = _by_folder(files), inodes_count([file.size for file in files])

    def accepted(indexes: Indexes) -> Indexes:
        return {file: index for file, index in indexes.items() if form.accepts(index)}

    found = accepted(_cached(folders, cache, by_inode))

    def published_in(folder: str) -> Indexes:
        named = {name: file for name, file in folders[folder].items() if file not in found}
        return _published(folder, named, storage, cache) if named else {}

    for published in map_in_threads(published_in, folders, is_remote(folders)):
        found |= accepted(published)
    if missing := [file for file in dict.fromkeys(files) if file not in found]:
        # By the files, since a job that opens others in the same folder has no cause to wait.
        lease = f"{key_of('', [file.name for file in files])}.scan"
        with cache.lease(lease, f"index {missing[0].name}"):
            found |= accepted(_cached(_by_folder(missing), cache, by_inode))
            found |= _scan(
                [file for file in missing if file not in found], form, storage, cache, pass_over
            )
    return found


def forget(file: File, index: FileIndex, cache: Cache) -> None:
    """Drop a file's index from the cache, unless another scan has already replaced it."""
    folder, name = split_name(file.url)

    def without(old: bytes | None) -> bytes:
        indexes = _decoded(old)
        if name in indexes and np.array_equal(indexes[name].boundaries, index.boundaries):
            del indexes[name]
        return encode_index(_place_of(folder), indexes)

    try:
        cache.update(entry := f"{key_of(folder)}.index", without)
    except CacheFullError:
        cache.drop(entry)


def publish(indexes: Indexes, storage: Storage) -> list[str]:
    """Write each folder's index beside its shards, keeping what is there of other files."""
    written = []
    for folder, files in _by_folder(list(indexes)).items():
        url, key, kept = join_name(folder, PUBLISHED_NAME), _place_of(folder), {}
        with suppress(FileNotFoundError, ValueError):
            if (old := storage.stat(url)) is not None:
                made_in, others = decode_index(storage.read(old, 0, old.size))
                kept = others if made_in == key else {}
        ours = {
            name: indexes[file]._replace(version=_published_version(file))
            for name, file in files.items()
        }
        storage.write(url, encode_index(key, kept | ours))
        written.append(shown(url))
    return written


def _by_folder(files: Sequence[File]) -> Folders:
    folders: Folders = defaultdict(dict)
    signed: dict[str, str] = {}  # files that are each signed by themselves share one index
    for file in files:
        folder, name = split_name(file.url)
        if "?" in folder:
            folder = signed.setdefault(key_of(folder), folder)
        folders[folder][name] = file
    return folders


def _place_of(folder: str) -> str:
    return key_of(shown(folder))


def _cached(folders: Folders, cache: Cache, by_inode: bool) -> Indexes:
    found: Indexes = {}
    for folder, named in folders.items():
        indexes = _decoded(cache.read(f"{key_of(folder)}.index"))
        found |= _matching(
            named, indexes, lambda file, index: file.has_version(index.version, by_inode)
        )
    return found


def _decoded(data: bytes | None) -> dict[str, FileIndex]:
    with suppress(ValueError):
        return decode_index(data)[1] if data else {}
    return {}


def _published(folder: str, named: Mapping[str, File], storage: Storage, cache: Cache) -> Indexes:
    try:
        found = storage.retrying_for(10).stat(join_name(folder, PUBLISHED_NAME))
    except OSError:  # where listing is forbidden, or URLs are signed, a missing file is forbidden
        return {}
    if found is None:
        return {}
    source = storage.with_version(found)

    def fetch(create: Create) -> None:
        create(source.size).write(storage.read(source, 0, source.size))

    def is_current(file: File, index: FileIndex) -> bool:
        if not len(index.boundaries):  # no read would ever check it
            return False
        if is_copy:  # a copy has other versions. Reads check the checksums.
            return True
        is_newer = not server_of(folder) and file.on_disk().ctime > source.on_disk().ctime
        return bare_tag(index.version) == bare_tag(_published_version(file)) and not is_newer

    entry = f"{key_of(*source)}.index"
    try:
        try:
            made_in, indexes = decode_index(bytes(cache.get(entry, fetch)))
        except ValueError:  # it may have been damaged on its way
            cache.drop(entry)
            made_in, indexes = decode_index(bytes(cache.get(entry, fetch)))
    except (ValueError, CacheFullError) as error:
        _logger.warning("The index in %s cannot be used (%s).", shown(folder), error)
        return {}
    is_copy = made_in != _place_of(folder)
    return _matching(named, indexes, is_current)


def _published_version(file: File) -> str:
    return file.stamp or file.version


def _matching(
    named: Mapping[str, File],
    indexes: Mapping[str, FileIndex],
    is_current: Callable[[File, FileIndex], bool],
) -> Indexes:
    pairs = ((file, indexes[name]) for name, file in named.items() if name in indexes)
    return {
        file: index for file, index in pairs if index.size == file.size and is_current(file, index)
    }


def _scan(
    files: Sequence[File], form: Format, storage: Storage, cache: Cache, pass_over: PassOver
) -> Indexes:
    """Scan the files. What has been found is saved as it goes, in case it is cut short."""
    if not files:
        return {}
    found: Indexes = {}
    unsaved: list[File] = []
    lock, saved_at = threading.Lock(), time.monotonic()

    def save() -> None:
        nonlocal saved_at
        with lock, suppress(CacheFullError):  # the check of the limit says how much is needed
            done, saved_at = [unsaved.pop() for _ in range(len(unsaved))], time.monotonic()
            for folder, named in _by_folder(done).items():
                new = {name: found[file] for name, file in named.items()}
                cache.update(f"{key_of(folder)}.index", partial(_updated, _place_of(folder), new))

    def scan_once(progress: Progress, file: File) -> FileIndex:
        try:
            index = form.scan(file, storage, cache, progress)
        except ValueError:
            storage.check_unchanged(file)
            raise
        storage.check_unchanged(file)
        return index

    def scan(progress: Progress, file: File) -> None:
        index = None
        if server_of(file.url):
            with suppress(ValueError):
                index = scan_once(progress, file)
        # No read will check a refusal or an index with no blocks, so one reply must not decide.
        if index is None or not len(index.boundaries):
            try:
                index = scan_once(progress, file)
            except ValueError as error:
                pass_over(file, error)
                return
        found[file] = index
        unsaved.append(file)
        if time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
            save()

    at_once = form.scans_at_once(is_remote(file.url for file in files))
    start = os.path.commonprefix([file.name for file in files])  # noqa: RUF071  # or URLs
    what = start if len(files) == 1 else f"{len(files):,} shards of {start}*"
    with progress_bar(f"Indexing {what}", "B", sum(file.size for file in files)) as bar:
        try:
            map_in_threads(partial(scan, bar.update), files, at_once=at_once)
        finally:
            save()
    return found


def _updated(place: str, new: Mapping[str, FileIndex], old: bytes | None) -> bytes:
    return encode_index(place, {**_decoded(old), **new})


def encode_index(folder_key: str, indexes: Mapping[str, FileIndex]) -> bytes:
    files = [
        (name, size, version, len(boundaries), columns)
        for name, (size, version, boundaries, columns, _) in indexes.items()
    ]
    header = {"format": _FORMAT, "version": _VERSION, "folder": folder_key, "files": files}
    summaries: dict[str, list[str]] = {}  # each stands once, as most files have the same
    for name, index in indexes.items():
        if index.summary:
            summaries.setdefault(index.summary, []).append(name)
    header |= {"summaries": summaries} if summaries else {}
    blocks = np.concatenate([np.empty((0, 4), "<i8"), *(i.boundaries for i in indexes.values())])
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez_compressed(buffer := io.BytesIO(), header=text, blocks=blocks)
    return buffer.getvalue()


def decode_index(data: bytes) -> tuple[str, dict[str, FileIndex]]:
    """The key of the folder in which an index was made, and each file's. It raises `ValueError`."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if (header["format"], header["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"its version is {header['version']}, so upgrade seqloader")
            blocks, files = arrays["blocks"].astype(np.int64, copy=False), header["files"]
        ends = list(accumulate((file[3] for file in files), initial=0))
        if blocks.shape != (ends[-1], 4):
            raise ValueError("it has the wrong number of blocks")
        summaries = {n: text for text, names in header.get("summaries", {}).items() for n in names}
        return header["folder"], {
            name: FileIndex(size, version, blocks[start:stop], columns, summaries.get(name, ""))
            for (name, size, version, _, columns), (start, stop) in zip(
                files, pairwise(ends), strict=True
            )
        }
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, OSError) as error:
        raise ValueError(f"it is damaged: {error}") from None
