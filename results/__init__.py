"""Our Atari runs, and the commands that measure and tabulate them. This is not part of the installed package."""
