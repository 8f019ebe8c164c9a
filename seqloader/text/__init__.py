"""Data for language models: documents packed into rows, and windows of tokens.

Both are stages that plan their items from the documents' lengths alone (`lengths.py`), and read
tokens only for the rows that are asked for (`documents.py`). What a batch of packed rows carries
for the model is in `batches/packed.py`, where the default collate can reach it.
"""
