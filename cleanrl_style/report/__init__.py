"""`python -m cleanrl_style.report`: tables and figures from a folder of runs."""
