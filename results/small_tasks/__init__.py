"""Whether the tie to the state helps, on four small tasks."""
