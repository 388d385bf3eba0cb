"""The commands that the scripts and the docs show."""

import re
import shlex
import sys

import numpy as np
import pytest
import tyro
from support import ROOT, SCRIPTS, rows, tiny_flags


def documented_commands():
    texts = [script.__doc__ for script in SCRIPTS] + [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    text = "\n".join([*texts, (ROOT / "README.md").read_text()]).replace("\\\n", " ")
    found = re.findall(r"^ *(?:python |\.venv/bin/)?(states.sql|sql|rainbow).atari(?:\.py)? (--.*)$", text, re.M)
    return sorted({(name.replace("-", "_"), *shlex.split(flags, comments=True)) for name, flags in found})


def test_the_docs_give_algorithm_1_and_the_printed_shift():
    flags = {word for command in documented_commands() if command[0] == "states_sql" for word in command}
    assert {"--no-distributional", "--no-relative-entropy"} <= flags


@pytest.mark.parametrize("command", documented_commands(), ids=" ".join)
def test_documented_commands_run(command, tmp_path):
    script = sys.modules[f"{command[0]}_atari"]
    script.checked(tyro.cli(script.Args, args=command[1:]))
    words = [*command[1:], *tiny_flags(script, run_dir=tmp_path), "--no-compile", "--no-track"]
    script.train(tyro.cli(script.Args, args=words))
    assert np.isfinite(list(rows(tmp_path / "metrics.csv")[-1].values())).all()
