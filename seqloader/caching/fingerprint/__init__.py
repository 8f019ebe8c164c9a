"""The fingerprint."""
