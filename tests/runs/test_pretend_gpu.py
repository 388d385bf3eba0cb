"""The CUDA path, without a card. The pretend GPU cannot be unregistered, so its checks get a process of their own."""

import os

from support import ROOT, python


def test_the_cuda_path_on_a_pretend_gpu(tmp_path):
    options = "--quiet", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    no_real_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = python("-m", "pytest", *options, "tests/pretend_gpu/checks.py", cwd=ROOT, env=no_real_gpu)
    assert result.returncode == 0, result.stdout + result.stderr
