"""Orders of indices, as pure arithmetic on lengths and seeds. Nothing here looks at a dataset.

The arithmetic is frozen: each seed must keep its order from release to release, or users' runs
could not be repeated, nor their states resumed. `order` holds an order. `seeded` has the plain
shuffle, `lanes` that of shards, `pools` their orders by length, `mixture` and `edits` those
of mixes, and `splits` the parts of a split.
"""
