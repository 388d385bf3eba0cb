"""Version 0.3's quick settings on three games."""
