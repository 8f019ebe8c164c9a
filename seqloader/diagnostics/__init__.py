"""Reports on a pipeline or a loader: what it holds, and why it is slow.

`describe` and `show` look at items. `explain` says which fast paths apply, `profile` times each
stage, and `diagnose` tries other worker settings and looks for `traps`.
"""
