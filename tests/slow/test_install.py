"""What is committed, installed in new environments outside the checkout. `make test-install` runs this."""

import subprocess
import sys

import pytest
from support import ROOT, SCRIPTS, config, python, tiny_flags

pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_has_working_commands(source, tmp_path):
    def run(command, *words):
        subprocess.run([tmp_path / "env/bin" / command, *words], cwd=tmp_path, check=True)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement, check=True)
        requirement = f"{next(tmp_path.glob('*.whl'))}[experiments]"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    run("pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)

    for script in SCRIPTS:
        run(script.__name__.replace("_", "-"), *tiny_flags(script, run_dir=f"runs/{script.ALGORITHM}"))
        assert config(tmp_path / "runs" / script.ALGORITHM)["finished"]
    run("states-sql", "--total-timesteps", "300", "--learning-starts", "100", "--run-dir", "runs/small")
    run("tabular-chainwalk", "--runs", "5", "--episodes", "20")
    assert (tmp_path / "chainwalk/summary.csv").exists()
    if source == "wheel":
        run("python", "-m", "cleanrl_style.evaluate", "runs/sql", "--episodes", "2")
        run("python", "-m", "cleanrl_style.temperature", "runs/states_sql", "--steps", "20")
        run("python", "-m", "cleanrl_style.sweep", "--dry-run", "--games", "pong")
        run("python", "-m", "cleanrl_style.upgrade", "runs")
        run("python", "-m", "cleanrl_style.benchmark", "--compression", "--played-steps", "10")
        run("python", "-m", "cleanrl_style.report", "runs")
        assert (tmp_path / "report/scores.csv").exists()
