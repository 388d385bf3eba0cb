"""The thesis's 20 games at the quick settings."""
