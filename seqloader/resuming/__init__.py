"""Where an epoch has got to, and how to get there again in another process."""
