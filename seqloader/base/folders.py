"""The local folders in which caches keep copies of a user's data."""

import os
import re
from pathlib import Path

# One slash is enough, as `Path` drops the second. One letter would be a drive of Windows.
_SCHEME = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+):[/\\]")


def local_folder(name: str, path: str | os.PathLike[str]) -> Path:
    """The absolute path of the argument called `name`, which may not be a URL.

    As a path, `s3://bucket` would be a folder called `s3:` on this machine's disk.
    """
    if url := _SCHEME.match(os.fspath(path)):  # the rest of it may hold a password
        raise ValueError(
            f"{name} must be a folder on a local or mounted disk, not a {url[1]}:// URL. Pass "
            "such a path, and copy the folder to or from the store yourself."
        )
    return Path(path).expanduser().absolute()


def make_private_folder(path: Path) -> None:
    """Create a folder and its missing parents, for their owner alone.

    What is cached there may come from files that others cannot read. A folder that exists keeps
    its mode, which is how a user shares one.
    """
    for folder in [*reversed(path.parents), path]:
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
