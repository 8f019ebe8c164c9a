"""How workers start in the tests and in the programs that they run. Importing it applies it.

`SEQLOADER_TEST_PORTABLE=1 pytest` runs everything on Windows's transport, on Linux.
"""

import multiprocessing
import os

from seqloader.workers import executor
from seqloader.workers.portable import PortablePool

# Tests that name no start method count on fork, which macOS and Python 3.14 do not default to.
if os.name == "posix":
    multiprocessing.set_start_method("fork", force=True)
if os.environ.get("SEQLOADER_TEST_PORTABLE"):
    executor.PROCESS_POOL = PortablePool
IS_PORTABLE = executor.PROCESS_POOL is PortablePool
