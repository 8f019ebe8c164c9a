"""The stored form."""
