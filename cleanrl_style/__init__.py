"""The workflow around the scripts: one module or folder for each command, and the helpers that they share."""
