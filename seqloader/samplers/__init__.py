"""The order in which an epoch reads its samples."""
