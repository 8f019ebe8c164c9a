"""A dataset's fingerprint: digests of all that its samples could depend on.

It must change when the data or the code does, and be the same in every process otherwise.
`digests.py` walks the dataset, and `parts.py` says what each object on the way is made of.
`bytecode.py` finds what a function reads from modules, `files.py` the files that strings name, and
`handles.py` the files and servers behind other libraries' objects. Whatever cannot be covered is
refused, and then the user passes a `key`.
"""
