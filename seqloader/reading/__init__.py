"""How any dataset is read: its structure, by sample or as a table, and transforms by the batch."""
