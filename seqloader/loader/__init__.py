"""What a `DataLoader` does between `iter()` and its last batch.

`epoch` puts it together: a `survey` of the loader's `config`, the `clock` that decides the epoch,
the `keys` that choose its samples, and the `chain` of stages that makes the batches. `state` saves
and loads a `position` in it.
"""
