"""What every benchmark prints in the same way."""

import os
import platform

import torch


def describe_machine():
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, {versions}"


def judge(label, value, *, at_least=None, at_most=None, unit="×"):
    """Print a figure beside its target, and return whether it meets it."""
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    verdict = "met" if met else "MISSED"
    print(f"  {label}: {value:.2f}{unit} ({target}{unit}: {verdict})", flush=True)
    return met
