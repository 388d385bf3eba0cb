"""The tuning and test of the quick settings."""
