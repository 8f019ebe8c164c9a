"""The program that compiles the kernels: `compiler.py WAY TARGET COMMAND...`.

It runs on its own and imports nothing of ours, so it is quick to start and can outlive a short job.
With the way `detached` it returns at once. The library appears whole or not at all, and if the
compiler fails, its message is left beside the target.
"""

import os
import subprocess
import sys
import tempfile


def main(way: str, target: str, *command: str) -> None:
    if way == "detached":
        again = [sys.executable, "-I", "-S", __file__, "attached", target, *command]
        subprocess.Popen(again, start_new_session=True)
        os._exit(0)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(target)) as work:
        made = os.path.join(work, os.path.basename(target))
        caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], work)
        try:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "check": True}
            subprocess.run([*command, "-o", made], env=os.environ | caches, **options)  # type: ignore[call-overload]
            os.replace(made, target)
        except (OSError, subprocess.CalledProcessError) as error:
            with open(f"{target}.log", "wb") as log:
                log.write(getattr(error, "output", b"") or str(error).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
