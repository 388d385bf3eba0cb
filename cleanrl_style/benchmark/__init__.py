"""`python -m cleanrl_style.benchmark`: the speed, memory and disk of the Atari scripts."""
