"""Our own datasets: arrays side by side, in memory, in mapped files or in other libraries."""
