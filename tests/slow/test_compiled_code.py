"""The code that torch.compile generates, against the plain code."""

import pytest
import torch
from support import traced_run
from torch._dynamo.utils import counters

import sql_atari
import states_sql_atari

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    assert not counters["graph_break"]


def test_a_compiled_run_equals_a_plain_one(tmp_path):
    plain = traced_run(states_sql_atari, tmp_path / "plain", kappa=1.0)
    compiled = traced_run(states_sql_atari, tmp_path / "compiled", compile=True, kappa=1.0)
    assert counters["stats"]["unique_graphs"] == 2
    assert plain[0][-1][0].max() > 10 * plain[0][1][0].max() > 1e-3  # β has changed
    torch.testing.assert_close(compiled, plain, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_mellowmax_is_accurate_at_every_allowed_beta(device):
    q, beta = torch.randn(31, 18, device=device), torch.logspace(-10, 20, 31, device=device)
    compiled = torch.compile(sql_atari.mellowmax, fullgraph=True)(q, beta)
    torch.testing.assert_close(compiled, sql_atari.mellowmax(q, beta), rtol=0, atol=2e-6)
