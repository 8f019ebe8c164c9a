"""`DataLoader`: its settings, the chain that they describe, its iterator and its position."""
