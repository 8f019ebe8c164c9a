"""Lazy sequences that are seqtools views."""
