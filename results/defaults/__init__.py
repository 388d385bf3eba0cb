"""The defaults that the thesis leaves open."""
