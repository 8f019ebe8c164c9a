"""The launcher's command line. It starts Python again, with `startup/sitecustomize.py` on its path.

So the script runs exactly as under `python`, and the processes that it starts are patched too.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

_USAGE = """\
usage: python -m seqloader script.py [arguments]
       python -m seqloader -m module [arguments]

Runs an unchanged program with seqloader's DataLoader in place of torch's.
On several ranks: torchrun --nproc-per-node 4 -m seqloader script.py [arguments]"""


def is_launching() -> bool:
    """Whether Python is importing the package in order to run `python -m seqloader`."""
    is_module = sys.argv[:1] == ["-m"] and len(sys.orig_argv) > len(sys.argv)
    return is_module and re.fullmatch(r"(-\w*m)?seqloader", _own_arguments()[-1]) is not None


def main() -> NoReturn:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    flags = _interpreter_flags() if is_launching() else []
    if sys.flags.ignore_environment or sys.flags.no_site or arguments[0] in ("-E", "-I", "-S"):
        sys.exit("python -m seqloader works through PYTHONPATH and site. Leave out -E, -I and -S.")
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["SEQLOADER_PATCHED_PREFIX"] = sys.prefix
    command = [sys.executable, *flags, *arguments]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    # Windows has no real exec. Its console sends Ctrl-C to the script too.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def _own_arguments() -> list[str]:
    """The command line up to and including the module's name."""
    return sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]


def _interpreter_flags() -> list[str]:
    """What came before `-m seqloader`, which may also be written `-um seqloader` or as one word."""
    *flags, last = _own_arguments()[1:]
    switches = flags.pop() if last == "seqloader" else last
    others = switches.removesuffix("seqloader").removesuffix("m")
    return flags if others == "-" else [*flags, others]
