"""The worker pool: scheduling, transports and shared-memory slots."""
