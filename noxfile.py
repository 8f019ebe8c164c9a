"""Project tasks. torch takes several GB, so every session runs in the one environment `.venv`."""

import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

PYPROJECT = Path("pyproject.toml")
ENVIRONMENT = Path(".venv").resolve()
PYTHON = str(ENVIRONMENT / "bin" / "python")


def install(session: nox.Session, group: str) -> None:
    """Install the project and a dependency group, unless this pyproject.toml already has been."""
    stamp = ENVIRONMENT / f"installed-{group}.toml"
    if stamp.exists() and stamp.read_text() == PYPROJECT.read_text():
        return
    if not Path(PYTHON).exists():
        session.run(sys.executable, "-m", "venv", str(ENVIRONMENT))
    requirements = nox.project.dependency_groups(nox.project.load_toml(PYPROJECT), group)
    session.run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", ".", *requirements)
    stamp.write_text(PYPROJECT.read_text())


def python(session: nox.Session, *arguments: str, group: str = "dev") -> None:
    install(session, group)
    session.run(PYTHON, *arguments)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests."""
    python(session, "-m", "pytest", *session.posargs)


@nox.session
def downstream(session: nox.Session) -> None:
    """Test with Lightning, Accelerate and the Hugging Face libraries."""
    python(session, "-m", "pytest", "tests/downstream", *session.posargs, group="downstream")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting everywhere, and types in the source."""
    python(session, "-m", "ruff", "check", ".")
    python(session, "-m", "ruff", "format", "--check", ".")
    python(session, "-m", "mypy")


@nox.session
def mnist(session: nox.Session) -> None:
    """Train a small CNN on MNIST."""
    python(session, "examples/mnist.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Race seqloader against torch's loader."""
    python(session, "-m", "benchmarks.race", *session.posargs)


@nox.session
def bench_workers(session: nox.Session) -> None:
    """Measure thread workers, and the memory that a mapped file costs a spawned worker."""
    python(session, "-m", "benchmarks.workers")


@nox.session
def bench_pipelines(session: nox.Session) -> None:
    """Race pipelines against hand-written loops, and time the building of stages."""
    python(session, "-m", "benchmarks.pipelines")


@nox.session
def bench_storage(session: nox.Session) -> None:
    """Measure mapped files, packed lists and the cache. It writes 5 GB of temporary files."""
    python(session, "-m", "benchmarks.storage")


@nox.session
def bench_lengths(session: nox.Session) -> None:
    """Measure the padding and the speed of length-aware batching."""
    python(session, "-m", "benchmarks.lengths")


@nox.session
def bench_seeding(session: nox.Session) -> None:
    """Measure what a seed costs, and the first batch of ten billion samples."""
    python(session, "-m", "benchmarks.seeding")


@nox.session
def bench_faults(session: nox.Session) -> None:
    """Time how soon faults are reported and workers stop."""
    python(session, "-m", "benchmarks.faults")


@nox.session
def soak(session: nox.Session) -> None:
    """Run 2,000 epochs with breaks, kills and interrupts, and check that nothing leaks."""
    python(session, "-m", "benchmarks.soak", *session.posargs)
