"""That torch.compile can trace every agent. tests/slow checks the code that it generates."""

import pytest
import torch
from support import CPU, SCRIPTS, tiny, traced_run
from torch._dynamo.utils import counters

import sql_atari


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    assert not counters["graph_break"]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("parts", [True, False])
def test_every_agent_traces_whole_and_once(script, parts, tmp_path):
    """Without generating code, which is the slow part of compiling."""
    settings = dict.fromkeys(["double", "dueling", "noisy", "prioritized", "distributional"], parts)
    settings |= {"schedule": "linear"} if script is sql_atari else {}
    plain = traced_run(script, tmp_path / "plain", **settings)
    with pytest.MonkeyPatch.context() as patch:
        real = torch.compile
        patch.setattr(torch, "compile", lambda function, options, **more: real(function, backend="eager", **more))
        traced = traced_run(script, tmp_path / "traced", compile=True, **settings)
    assert counters["stats"]["unique_graphs"] == 2
    torch.testing.assert_close(traced, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("deterministic", [True, False])
def test_inductor_is_told_whether_to_be_deterministic(deterministic, monkeypatch):
    given, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **more: (given.append(more["options"]), real(*a, **more))[1])
    sql_atari.Agent(tiny(sql_atari, compile=True, torch_deterministic=deterministic), 4, CPU)  # torch checks the names
    assert given == [{"triton.cudagraphs": False, "deterministic": deterministic}] * 2
