"""The folder that the launcher puts on `PYTHONPATH`. Every module in it could hide another."""
