"""The DataLoader facade: torch's arguments in, a chain of stages out."""
