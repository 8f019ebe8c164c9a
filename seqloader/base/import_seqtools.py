"""Importing seqtools without its effect on the rest of the program.

Its import has tblib pickle every exception with its cause and traceback, so one whose cause holds
a lock or a file no longer pickles at all. We send exceptions in our own way, and so put back what
was registered before. A program that has asked for tblib's way, or for seqtools first, keeps it.
"""

import copyreg
import importlib

_before = dict(copyreg.dispatch_table)
importlib.import_module("seqtools")
for _cls in [cls for cls in copyreg.dispatch_table if issubclass(cls, BaseException)]:
    if _cls in _before:
        copyreg.pickle(_cls, _before[_cls])
    else:
        del copyreg.dispatch_table[_cls]
