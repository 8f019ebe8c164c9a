"""Making a batch from samples, and converting one.

`collate` stacks samples by torch's rules, and `pad_collate` pads them first. Both write into a
`memory.Memory`, which in a worker is shared with the training process. `convert` turns a batch's
leaves into tensors, pins them or moves them. All of them walk a sample by way of `containers`.
"""
