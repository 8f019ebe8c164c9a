"""Benchmarks. Run them with `nox -s bench`, on a machine that is doing nothing else."""
