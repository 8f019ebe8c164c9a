"""The oldest versions of the frameworks that we work with, and the refusal of any others."""

import re
import sys
from collections.abc import Iterable

# By the name of its module. `nox -s oldest_frameworks` tests with these.
OLDEST = {
    "accelerate": "1.0",
    "datasets": "3.6",
    "lightning": "2.4",
    "pytorch_lightning": "2.4",
    "transformers": "4.57",
}


def named(library: str) -> str:
    """An imported library's name and version, for a message."""
    return f"{library} {_version_of(library)}".strip()


def is_older(library: str, version: str | None = None) -> bool:
    """Whether a library has been imported, and is older than that version or than we support."""
    found, wanted = _numbers(_version_of(library)), _numbers(version or OLDEST.get(library, ""))
    return bool(found) and found < wanted


def why_too_old(library: str, feature: str) -> str | None:
    if not is_older(library):
        return None
    return f"{feature} needs {library} {OLDEST[library]} or later, and this is {named(library)}"


def require(library: str, feature: str, owner: object = None, names: Iterable[str] = ()) -> None:
    """Refuse a feature if a library is too old, or if that object of its lacks any of the names."""
    if reason := why_too_old(library, feature):
        raise RuntimeError(f"{reason}. Upgrade it.")
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise RuntimeError(
            f"{feature} needs {', '.join(missing)}, which {named(library)} does not have. Upgrade "
            f"seqloader, or install a version of {library} that its manual lists."
        )


def _version_of(library: str) -> str:
    return str(getattr(sys.modules.get(library), "__version__", ""))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
