"""Compiling the kernels once for each machine, and loading them.

They are C, which the `ziglang` package compiles in about a second, for the vector instructions that
this processor has. The library then loads in a millisecond, where numba takes most of a second in
each process even from its cache. So a short job, or a new worker, pays nothing for them.

Until the library is there, a loader goes on without it. It is kept in the user's cache folder, or
in the temporary one if that cannot be written, and never beside the package.
"""

import ctypes
import getpass
import hashlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from seqloader.base.systems import make_private_folder

_HERE = Path(__file__).parent
_PROCESSORS = {"AVX512": "x86_64_v4", "AVX2": "x86_64_v3"}  # by what torch has found
_FLAGS = ("-O3", "-g0", "-ffp-contract=off", "-shared", "-Wno-psabi")
_RETRY_SECONDS = 600  # after an attempt that has failed or was killed


class Unavailable(Exception):
    """There are no kernels, or none yet. The message says why, for `explain()`."""


class Compiling(Unavailable):
    """The kernels will be there shortly."""


_loaded: list[ctypes.CDLL] = []


def load(wait: bool = False) -> ctypes.CDLL:
    """The library. If it is missing, this starts the compiler, and waits only with `wait`."""
    if not _loaded:
        if (found := importlib.util.find_spec("ziglang")) is None or found.origin is None:
            raise Unavailable('they need the extra: pip install "seqloader[vision]"')
        try:
            if not (target := _target()).exists():
                _compile(Path(found.origin).with_name("zig"), target, wait)
            _loaded.append(ctypes.CDLL(str(target)))
        except OSError as error:
            raise Unavailable(f"they cannot be kept or loaded: {error}") from error
    return _loaded[0]


def is_loaded() -> bool:
    return bool(_loaded)


def is_compiled() -> bool:
    return _target().exists()


def _compile(zig: Path, target: Path, wait: bool) -> None:
    log = Path(f"{target}.log")  # which is empty while the compiler runs
    with suppress(FileNotFoundError):
        if time.time() - log.stat().st_mtime > _RETRY_SECONDS:
            log.unlink()
    try:
        log.touch(exist_ok=False)
        is_first = True
    except FileExistsError:
        is_first = False
    if is_first or (wait and not log.read_bytes()):
        command = str(zig), "cc", *_flags(), str(_HERE / "kernels.c")
        way = "attached" if wait else "detached"
        script = sys.executable, "-I", "-S", str(_HERE / "compiler.py")
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.run([*script, way, str(target), *command], check=False, **quiet)  # type: ignore[call-overload]
    if not target.exists():
        if log.read_bytes():
            raise Unavailable(f"compiling them failed; see {log}")
        raise Compiling("they are being compiled, once for this machine")


def _flags() -> list[str]:
    processor = _PROCESSORS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    # Linux finds malloc and memcpy in the process, which spares zig a build of its C library.
    return [*_FLAGS, f"-mcpu={processor}", *(["-nostdlib"] if sys.platform == "linux" else [])]


@cache
def _target() -> Path:
    """A file for this source and this kind of processor, as machines may share a home folder."""
    recipe = repr((sys.platform, platform.machine(), _flags())).encode()
    digest = hashlib.sha256(recipe + (_HERE / "kernels.c").read_bytes()).hexdigest()
    name = f"{digest[:16]}{'.dll' if sys.platform == 'win32' else '.so'}"
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    with suppress(OSError):
        make_private_folder(folder := Path(home, "seqloader", "kernels"))
        if (folder / name).exists() or os.access(folder, os.W_OK):
            return folder / name
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    make_private_folder(folder := Path(tempfile.gettempdir(), f"seqloader-kernels-{user}"))
    status = folder.lstat()
    if hasattr(os, "getuid") and (status.st_uid != user or status.st_mode & 0o022):
        raise OSError(f"others could put code into {folder}")
    return folder / name
