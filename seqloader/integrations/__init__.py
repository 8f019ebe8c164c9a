"""What particular training frameworks need of a loader."""
