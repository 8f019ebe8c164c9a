"""Migrations of what earlier releases stored, so that the rest knows only today's forms.

The releases are named by their commits: bd31887, and 3346460 after it. Nothing here imports
another package of ours. `tests/releases` holds what each of them wrote.
"""
