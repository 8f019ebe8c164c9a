"""Samples of any structure as a few flat arrays, in memory or on disk, and back again."""
