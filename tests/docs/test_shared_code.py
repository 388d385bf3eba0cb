"""The three Atari scripts repeat their common code letter for letter, and every script says what it needs."""

import ast
import difflib
import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT

import rainbow_atari
import sql_atari
import states_sql_atari

MAY_DIFFER = {"Args", "ALGORITHM", "SOURCES", "checked", "train", "Agent", "Run", "main"}


def definitions(script):
    """Each top-level name's source, with the comments above it."""
    lines, result, start = Path(script.__file__).read_text().splitlines(), {}, 0
    for node in ast.parse("\n".join(lines)).body:
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr):
            name = getattr(node, "name", None) or re.search(r"\w+", ast.unparse(node))[0]
            result.setdefault(name, []).extend(lines[start : node.end_lineno])
        start = node.end_lineno
    return result


@pytest.mark.parametrize(
    "first, second, own, marker",
    [
        (
            rainbow_atari,
            sql_atari,
            {"greedy_target", "soft_target", "mellowmax", "soft_policy", "temperature_metrics"},
            r"rainbow|sql|beta|kappa|schedule|entropy|_target|live|n_step: |(loss|update)\((self, )?batch|^\s*\)?$",
        ),
        (
            sql_atari,
            states_sql_atari,
            set(),
            r"sql|beta|kappa|schedule|density|cts|count|train\(|SOURCES|parts =|held|plain|run.finish|out of memory",
        ),
    ],
)
def test_the_scripts_differ_only_in_their_method(first, second, own, marker):
    ours, theirs = definitions(first), definitions(second)
    assert ours.keys() ^ theirs.keys() <= own | {"inverse_temperature"}
    for name in (ours.keys() & theirs.keys()) - {"inverse_temperature"}:
        changed = [line[2:] for line in difflib.ndiff(ours[name], theirs[name]) if line[0] in "+-"]
        assert [line for line in changed if name not in MAY_DIFFER or not re.search(marker, line, re.I)] == []


@pytest.mark.parametrize("name", ["states_sql", "tabular_chainwalk", "rainbow_atari", "sql_atari", "states_sql_atari"])
def test_the_header_asks_for_what_a_script_imports_in_the_projects_ranges(name):
    source = (ROOT / f"{name}.py").read_text("utf-8")
    (block,) = re.findall(r"(?m)^# /// script$\s((?:^#(?:| .*)$\s)+)^# ///$", source)  # as PEP 723 finds it
    header = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert header["requires-python"] == project["requires-python"]
    assert set(header["dependencies"]) <= set(project["dependencies"])

    imported = set(re.findall(r'(?m)(?:^ *import |^ *from (?=[\w.]+ import )|import_module\(")(\w+)', source))
    imported -= {*sys.stdlib_module_names, "cts", "minatar"}  # MinAtar is an extra, which only its own tasks need
    packages = {{"cv2": "opencv-python-headless", "ale_py": "ale-py"}.get(module, module) for module in imported}
    assert {Requirement(line).name for line in header["dependencies"]} == packages
