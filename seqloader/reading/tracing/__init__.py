"""The tracer: it turns a `__getitem__` that is provably pure into a table.

It runs the function once, on stand-ins for the index and for everything else that the function can
reach. Each operation on a stand-in is looked up in a list. One that is known adds its batched form
to a graph, a Python function is followed, and anything else ends the trace before it has run. So
the user's objects are only ever read, and a dataset that cannot be traced is left as it was.

Data is read afresh for each batch. Whatever else was read, such as an attribute or a global, is
checked before each batch, and a change leads to a new trace. A batch that does not fit the graph is
read by sample.

    table        the way in: from a dataset to a table, or to the line that stopped it
    reuse        which traces are kept for the next epoch
    values       what the tracer knows of each object, and the list of operations
    stand_ins    what the traced code holds in place of those
    graph        the batched operations, and the program that runs them
    functions    calls; `bytecode` has what stand-ins cannot see
    objects      attributes, and Python's built-in functions
    containers   lists, tuples, dicts and strings; `stacking` turns their items into arrays
    arrays       what `indexing`, `conversions`, `arithmetic`, `shapes` and `edits` have in common
    datasets     one dataset inside another
    transforms   transforms that have a batched form; `pictures` has PIL's images

The operations of other libraries are in `integrations/tracing/` and `vision/`.
"""
