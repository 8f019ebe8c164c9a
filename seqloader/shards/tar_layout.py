"""Where the members of a tar's usual block lie, found for the whole block at once with numpy.

Parsing a small sample's headers in Python takes several times as long as copying its bytes. In the
usual block every member is a file whose header holds its name, and every sample has the same
suffixes. Its layout is then a table with a row for each sample, which is cached with the block.
"""

import struct
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

HEADER = 512
_MAGIC = int.from_bytes(b"\0ust", "little")  # the start of "ustar", after the end of a link's name
_OCTAL = 8 ** np.arange(10, -1, -1)
_COUNTS = struct.Struct("<3I")  # the bytes of the suffixes, the width of a key, and the members


def layout_of(data: bytes) -> tuple["array[int]", bytes] | None:
    """Where the samples start, and their table if they are alike. None for an unusual block."""
    if (members := _members(data)) is None:
        return None
    headers, spans = members
    names = headers[:, : 1 + int(headers[:, :100].any(0).argmin())]
    columns, stops = np.arange(names.shape[1], dtype=np.uint8), (names == 0).argmax(1)
    bases = ((names == ord("/")) * (columns + 1)).max(1)
    dots = ((names == ord(".")) & (columns >= bases[:, None])).argmax(1)
    if headers[:, 345].any() or not ((bases < dots) & (dots + 1 < stops)).all():
        return None
    keys = names * (columns < dots[:, None])
    firsts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(1)))
    ends = np.append(0, spans[:, 1] + -spans[:, 1] % HEADER)
    starts = array("q", ends[firsts].astype(np.int64).tobytes())
    count, rest = divmod(len(names), len(firsts))
    if rest or (firsts % count).any() or len(data) >> 32:
        return starts, b""
    within = np.minimum(dots[:, None] + np.arange(1, (stops - dots).max()), stops[:, None])
    suffixes = np.take_along_axis(names, within, 1).reshape(len(firsts), count, -1)
    if (suffixes != suffixes[0]).any():
        return starts, b""
    text = b"/".join(each.tobytes().rstrip(b"\0") for each in suffixes[0])
    rows = np.hstack([keys[firsts], spans.astype("<u4").view(np.uint8).reshape(len(firsts), -1)])
    return starts, _COUNTS.pack(len(text), keys.shape[1], count) + text + rows.tobytes()


def reader(
    data: memoryview, table: memoryview, field_of: Callable[[bytes], str]
) -> Callable[[int], dict[str, Any]]:
    """What gives a block's samples by its table. `field_of` a suffix is "" to leave it out."""
    size, width, count = _COUNTS.unpack_from(table)
    suffixes = bytes(table[_COUNTS.size :][:size]).split(b"/")
    fields = [(name, 2 * n + 1) for n, name in enumerate(map(field_of, suffixes)) if name]
    rows, form = table[_COUNTS.size + size :], struct.Struct(f"<{width}s{2 * count}I")
    unpack, step = form.unpack_from, form.size

    def read(row: int) -> dict[str, Any]:
        found = unpack(rows, row * step)
        sample = {"__key__": found[0].rstrip(b"\0").decode("utf-8", "surrogateescape")}
        for name, at in fields:
            sample[name] = data[found[at] : found[at + 1]].tobytes()
        return sample

    return read


def _members(data: bytes) -> tuple[NDArray[np.uint8], NDArray[np.int64]] | None:
    """Each file's header and the span of its bytes, unless there is anything else but padding."""
    if len(data) % HEADER:
        return None
    rows = np.frombuffer(data, np.uint8).reshape(-1, HEADER)
    places = np.flatnonzero(rows.view("<u4")[:, 64] == _MAGIC)
    if not len(places) or places[0]:
        return None
    headers = rows[places]
    digits = headers[:, 124:135] - ord("0")
    sizes = digits @ _OCTAL
    ends = places + 1 - (-sizes // HEADER)
    # Only if each leads to the next are they all headers, and none a part of a member.
    is_chain = (ends[:-1] == places[1:]).all() and not rows[ends[-1] :].any()
    if not is_chain or digits.max() > 7 or headers[:, 135].max() > ord(" "):
        return None
    if not (is_file := headers[:, 156] == ord("0")).all():
        # Python's `tarfile` gives each member a pax header, though only for its time.
        is_pax, said = headers[:, 156] == ord("x"), rows[ends[~is_file] - 1].tobytes()
        is_plain = (is_file | (is_pax & (sizes <= HEADER))).all() and is_file.any()
        if not is_plain or any(word in said for word in (b" path=", b" size=", b" GNU.")):
            return None
        headers, places, sizes = headers[is_file], places[is_file], sizes[is_file]
    starts = (places + 1) * HEADER
    return headers, np.stack([starts, starts + sizes], axis=1)
