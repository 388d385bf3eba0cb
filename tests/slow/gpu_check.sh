#!/usr/bin/env bash
# `make gpu-check`: test and time the CUDA path. Every step runs, even after one has failed.
# Usage: tests/slow/gpu_check.sh PYTHON RESULTS_FILE
set -uo pipefail
python=$1 results=$2 status=0
cores=$(nproc)
export PYTHONUNBUFFERED=1

machine=$("$python" -c 'import torch; print(torch.cuda.get_device_name(), "with torch", torch.__version__)' 2>/dev/null) || {
    echo "error: torch finds no GPU that it can use, so nothing was checked" >&2
    exit 1
}

step() {
    local start=$SECONDS verdict=passed
    echo "## python $*"
    "$python" "$@" 2>&1 || verdict=FAILED status=1
    echo "## $verdict in $((SECONDS - start)) s"
    echo
}

{
    echo "$(date -u +%F): $machine, and $cores cores of$(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2)"
    echo
    step -m pytest -q --tb=short --numprocesses $((cores < 8 ? cores : 8)) -k cuda tests/slow/test_cuda.py tests/slow/test_compiled_code.py
    step -m cleanrl_style.benchmark --cuda
    step -m cleanrl_style.benchmark --cuda --compile --steps 400
    step -m cleanrl_style.benchmark --cuda --compile --steps 200 --agents states_sql --copies $((cores < 8 ? cores : 8))
    exit $status
} | tee -a "$results"
