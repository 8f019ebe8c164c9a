"""Datasets in tar, Parquet and JSON Lines files, on disk or on object storage."""
