"""`python -m seqloader`, which runs an unchanged script on our loader.

`command` starts Python again with `startup/` on its path. The `sitecustomize` there waits for torch
to be imported, and `patching` then puts our loader under the name of torch's. That patch is what
the user asks for with this command. Importing seqloader in the ordinary way makes none.
"""
