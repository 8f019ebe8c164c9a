"""Orders of indices. Their arithmetic is frozen, since each seed must keep its order."""
