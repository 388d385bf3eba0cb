"""`python -m cleanrl_style.sweep`: games × methods × seeds, on this machine or on Slurm."""
