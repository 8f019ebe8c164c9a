"""Real signals, sent to a real trainer."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import finish, is_running, start_script, wait_until

pytestmark = pytest.mark.programs

if os.name != "posix":
    pytest.skip("test_transports.py has what needs no POSIX signals", allow_module_level=True)

STUCK_TRAINER = """
    import ctypes, os, sys, time, numpy, seqloader
    from seqloader.workers import shared_memory

    if sys.argv[2] == "other":
        import fcntl
        vars(fcntl).pop("F_SETSIG", None), vars(os).pop("memfd_create", None)
        shared_memory._libc_memfd_create = lambda: None

    class Dataset:
        def __len__(self):
            return 99
        def __getitem__(self, index):
            while index >= 2:
                time.sleep(600) if sys.argv[2] == "other" else ctypes.PyDLL(None).pause()
            return numpy.zeros(100_000), os.getpid()

    if __name__ == "__main__":
        loader = seqloader.DataLoader(Dataset(), num_workers=2, multiprocessing_context=sys.argv[1])
        iterator = iter(loader)
        workers = [next(iterator)[1].item() for _ in range(2)]
        if os.fork() == 0:  # a bystander, which must not keep the workers alive
            sys.stdin.read()
            os._exit(0)
        print(*workers, flush=True)
        next(iterator)
"""


@pytest.mark.parametrize(
    ("method", "platform", "number"),
    [
        ("fork", "linux", signal.SIGTERM),
        ("fork", "linux", signal.SIGKILL),
        ("fork", "other", signal.SIGKILL),
        ("spawn", "linux", signal.SIGKILL),
        ("forkserver", "linux", signal.SIGKILL),
    ],
)
@pytest.mark.linux
def test_workers_die_with_the_trainer_even_in_the_middle_of_a_read(
    tmp_path, method, platform, number
):
    names = set(os.listdir("/dev/shm"))
    with start_script(tmp_path, STUCK_TRAINER, method, platform, stdin=-1) as trainer:
        try:
            workers = [int(word) for word in trainer.stdout.readline().split()]
            assert [is_running(worker) for worker in workers] == [True, True]
            trainer.send_signal(number)
            wait_until(lambda: not any(map(is_running, workers)), 10)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)
    # Other programs make files there too. Ours would be shared memory, or OpenMP's for a worker.
    ours = ("psm_", *(f"__KMP_REGISTERED_LIB_{worker}_" for worker in workers))
    assert {name for name in os.listdir("/dev/shm") if name.startswith(ours)} <= names


WARNED_JOB = """
    import os, signal, sys, time, seqloader, tests.setting

    class Dataset:
        def __len__(self):
            return 60
        def __getitem__(self, index):
            time.sleep(600 * (index >= 50) or 0.01)
            return index, os.getpid()

    if __name__ == "__main__":
        warnings, seen = [], []
        first = int(sys.argv[2])
        loader = seqloader.DataLoader(Dataset(), num_workers=1, multiprocessing_context=sys.argv[1])
        iterator = iter(loader)
        signal.signal(signal.SIGTERM, lambda *_: warnings.append(len(seen)))
        for step in range(50):
            if step in (first, 10):
                os.killpg(0, signal.SIGTERM)
            index, worker = next(iterator)
            seen.append(index.item())
        loader.close()
        print(warnings, seen == list(range(50)), worker.item())
"""


# At step 0 the worker is still starting. A fork server's child is unprotected for a moment then.
@pytest.mark.parametrize(("method", "first"), [("fork", 0), ("spawn", 0), ("forkserver", 1)])
def test_workers_outlast_a_sigterm_to_the_job_that_the_trainer_handles(tmp_path, method, first):
    report, worker = finish(start_script(tmp_path, WARNED_JOB, method, first)).rsplit(maxsplit=1)
    assert report == f"[{first}, 10] True"
    assert not is_running(int(worker))


def test_a_trainer_that_is_itself_a_child_process_exits_with_busy_workers(tmp_path):
    script = """
        import multiprocessing, time, seqloader, seqtools, tests.setting

        def train():
            global iterator
            dataset = seqtools.smap(lambda n: time.sleep(600 * n) or n, range(9))
            iterator = iter(seqloader.DataLoader(dataset, num_workers=1))
            print(next(iterator).item())

        rank = multiprocessing.get_context("fork").Process(target=train)
        rank.start()
        rank.join()
    """
    assert finish(start_script(tmp_path, script)) == "0\n"


STORM = """
    import multiprocessing, os, random, signal, subprocess, sys, time, traceback, numpy, seqloader
    import tests.setting

    class Dataset:
        def __len__(self):
            return 200
        def __getitem__(self, index):
            return numpy.full(5000, index)

    def check_epoch():
        assert sorted(n for batch in loader for n in batch[:, -1].tolist()) == list(range(200))

    # Another process presses Ctrl-C, for the whole group as a terminal does, after a given delay.
    KEYBOARD = '''
    import os, signal, sys, time
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin:
        time.sleep(float(line))
        os.killpg(0, signal.SIGINT)
    '''
    keyboard = subprocess.Popen([sys.executable, "-c", KEYBOARD], stdin=subprocess.PIPE, bufsize=0)

    # Python drops one that lands in a finaliser before any code of ours can catch it.
    def press_again(lost):
        last = traceback.extract_tb(lost.exc_traceback)[-1]
        is_pythons = "weakref" in last.filename or last.line.startswith(("def ", "try:"))
        if lost.exc_type is KeyboardInterrupt and is_pythons:
            keyboard.stdin.write(b"0.05\\n")
        else:
            sys.__unraisablehook__(lost)

    sys.unraisablehook = press_again
    loader = seqloader.DataLoader(Dataset(), 4, shuffle=True, num_workers=2, **eval(sys.argv[1]))
    delays = random.Random(0)
    for _ in range(40):
        try:
            keyboard.stdin.write(f"{delays.uniform(0, 0.15)}\\n".encode())
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                check_epoch()
                next(iter(loader))
            sys.exit("an interrupt was swallowed")
        except KeyboardInterrupt:
            check_epoch()
    loader.close()
    keyboard.communicate()
    print(multiprocessing.active_children())
"""


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"worker_method": "thread"}], ids=str
)
def test_ctrl_c_at_any_moment(tmp_path, options):
    assert finish(start_script(tmp_path, STORM, options)) == "[]\n"


WAITING = """
    import os, sys, time, seqloader, tests.setting

    class Dataset:
        def __len__(self):
            return 4
        def __getitem__(self, index):
            while not os.path.exists(sys.argv[2]):
                time.sleep(0.01)
            return index

    if __name__ == "__main__":
        options = dict(num_workers=1, persistent_workers=True, multiprocessing_context=sys.argv[1])
        loader = seqloader.DataLoader(Dataset(), 4, **options)
        try:
            iterator = iter(loader)
            print("waiting", flush=True)
            next(iterator)
        except KeyboardInterrupt:
            open(sys.argv[2], "w").close()
        try:
            next(iterator)
        except RuntimeError as error:
            print("interrupt" in str(error), list(loader))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_ctrl_c_while_a_worker_is_stuck_or_still_importing(tmp_path, method):
    trainer = start_script(tmp_path, WAITING, method, tmp_path / "unstuck")
    assert trainer.stdout.readline() == "waiting\n"
    time.sleep(0.5)
    assert psutil.Process(trainer.pid).children()
    os.killpg(trainer.pid, signal.SIGINT)
    assert finish(trainer) == "True [tensor([0, 1, 2, 3])]\n"


def test_a_program_that_ends_with_busy_workers_exits_quietly(tmp_path):
    script = """
        import time, seqloader, seqtools, tests.setting
        dataset = seqtools.smap(lambda n: time.sleep(600 * n) or n, range(9))
        iterators = [
            iter(seqloader.DataLoader(dataset, num_workers=2, worker_method=method))
            for method in ("multiprocessing", "thread")
        ]
        print([next(iterator).item() for iterator in iterators])
    """
    assert finish(start_script(tmp_path, script)) == "[0, 0]\n"


@pytest.mark.linux
def test_a_worker_that_is_still_importing_dies_with_the_trainer(tmp_path):
    script = """
        import multiprocessing, time, seqloader
        if __name__ == "__main__":
            loader = seqloader.DataLoader([0], num_workers=1, multiprocessing_context="spawn")
            iterator = iter(loader)
            print(multiprocessing.active_children()[0].pid, flush=True)
        time.sleep(60)
    """
    with start_script(tmp_path, script) as trainer:
        worker = int(trainer.stdout.readline())
        trainer.kill()
        wait_until(lambda: not is_running(worker), 10)


def test_a_forked_child_that_exits_normally_spares_the_workers(tmp_path):
    script = """
        import os, sys, seqloader, tests.setting
        iterator = iter(seqloader.DataLoader(range(20), num_workers=2))
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(len(list(iterator)))
    """
    assert finish(start_script(tmp_path, script)) == "20\n"
