"""What HTTP clients cost for range requests of 4 MB on six threads, beside a busy main thread.

The server is another process.
"""

import multiprocessing
import os
import ssl
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import fsspec
import obstore

from seqloader.shards.storage import Storage
from tests.shards.stores import ScriptedServer, certificate, range_of

BLOCK, BLOCKS, THREADS, SECONDS, REPEATS = 4_000_000, 8, 6, 1, 3


def serve(folder, pipe):
    answer = partial(range_of, memoryview(os.urandom(BLOCK * BLOCKS)))
    context, trusted = certificate(Path(folder))
    with ScriptedServer(answer) as plain, ScriptedServer(answer, context) as secure:
        pipe.send((plain.url, secure.url, trusted))
        pipe.recv()


def clients(server, trusted):
    url, tls = f"{server}/a.tar", ssl.create_default_context(cafile=trusted)
    storage, system = Storage({"ssl": tls}), fsspec.filesystem("http", ssl=tls)
    options = {"allow_http": True, "allow_invalid_certificates": True}
    store = obstore.store.HTTPStore.from_url(server, client_options=options)
    return {
        "seqloader (urllib3)": partial(storage.read, storage.stat(url)),
        "fsspec (aiohttp)": partial(system.cat_file, url),
        "obstore": lambda start, stop: obstore.get_range(store, "a.tar", start=start, end=stop),
    }


def measure(read, is_busy):
    """CPU seconds for each GB, without the main thread's, and MB/s."""
    sizes, began = [], time.perf_counter()

    def work():
        while time.perf_counter() < began + SECONDS:
            start = len(sizes) % BLOCKS * BLOCK
            sizes.append(len(read(start, start + BLOCK)))

    threads = [threading.Thread(target=work) for _ in range(THREADS)]
    before = time.process_time() - time.thread_time()
    for thread in threads:
        thread.start()
    while is_busy and any(thread.is_alive() for thread in threads):
        sum(number * number for number in range(20_000))
    for thread in threads:
        thread.join()
    cpu, seconds = time.process_time() - time.thread_time() - before, time.perf_counter() - began
    return cpu / sum(sizes) * 1e9, sum(sizes) / seconds / 1e6


def main():
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        (
            server := multiprocessing.Process(target=serve, args=(folder, theirs), daemon=True)
        ).start()
        *urls, trusted = ours.recv()
        for url in urls:
            for name, read in clients(url, trusted).items():
                for is_busy in (False, True):
                    runs = [measure(read, is_busy) for _ in range(REPEATS)]
                    cpu, speed = map(statistics.median, zip(*runs, strict=True))
                    case = f"{url.partition(':')[0]}, {name}, {'busy' if is_busy else 'idle'}"
                    print(f"{case:34} {cpu:5.2f} CPU s/GB {speed:6.0f} MB/s", flush=True)
        ours.send(None)
        server.join()


if __name__ == "__main__":
    main()
