"""`Pipeline`, and the ways of looking at a chain of stages."""
