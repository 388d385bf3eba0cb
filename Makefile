PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

unexport ARGS

.PHONY: train play results test test-slow test-install test-slurm gpu-check

# About ten minutes on two cores. Flags in ARGS come last, so they win.
train: .venv/installed
	$(BIN)/python -m cleanrl_style.quickstart $(value ARGS)

# One game of the agent that comes with the repository.
play: breakout.webm
	@echo "Open $< in a browser or a video player."

breakout.webm: | .venv/installed
	$(BIN)/python -m cleanrl_style.evaluate trained/breakout --episodes 1 --video $@
	@echo "Wrote $@. OpenCV's line about the tag VP80 is harmless."

# The tables and figures of the README and docs/results.md, from results/.
results: .venv/installed
	$(BIN)/python -m results.rebuild

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

# Longer trainings, generated code, and the GPU's checks on the CPU. It needs a C++ compiler.
test-slow: .venv/installed
	$(BIN)/pytest --quiet --numprocesses 2 tests/slow

# Installs a wheel and the git repository, each in a new environment, and runs their commands.
test-install: .venv/installed
	$(BIN)/pytest -m install tests/slow

# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: .venv/installed
	tests/slow/one_node_slurm.sh $(BIN)/pytest -m slurm tests/slow

# Tests the CUDA path against the CPU and times it. The results are added to gpu-check.txt.
gpu-check: .venv/installed
	tests/slow/gpu_check.sh $(BIN)/python gpu-check.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[dev]"
	touch $@
