import os
import sys

import pytest
import torch

os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _same_start():
    """Each test starts from one seed, and with the denormals that `train` turns off."""
    torch.manual_seed(0)
    torch.set_flush_denormal(False)


@pytest.fixture(autouse=True)
def _same_path(monkeypatch):
    """Loading an edited script puts its folder on the path."""
    monkeypatch.setattr(sys, "path", sys.path[:])
