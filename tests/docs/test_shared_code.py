"""The three Atari scripts repeat their common code letter for letter."""

import ast
import difflib
import re
from pathlib import Path

import pytest

import rainbow_atari
import sql_atari
import states_sql_atari

MAY_DIFFER = {"Args", "ALGORITHM", "SOURCES", "FORMAT_1_CODE", "checked", "train", "Agent", "inverse_temperature"}


def definitions(script):
    """Each top-level name's source, with the comments above it."""
    lines, result, start = Path(script.__file__).read_text().splitlines(), {}, 0
    for node in ast.parse("\n".join(lines)).body:
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr):
            name = getattr(node, "name", None) or ast.unparse(node).split()[0]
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
            r"_CODE|rainbow|sql|beta|kappa|schedule|entropy|_target|n_step: |(loss|update)\((self, )?batch|^\s*\)?$",
        ),
        (
            sql_atari,
            states_sql_atari,
            set(),
            r"FORMAT_1_CODE|sql|beta|kappa|schedule|density|cts|count|train\(|SOURCES",
        ),
    ],
)
def test_the_scripts_differ_only_in_their_method(first, second, own, marker):
    ours, theirs = definitions(first), definitions(second)
    assert ours.keys() ^ theirs.keys() <= own | {"inverse_temperature"}
    for name in (ours.keys() & theirs.keys()) - {"inverse_temperature"}:
        changed = [line[2:] for line in difflib.ndiff(ours[name], theirs[name]) if line[0] in "+-"]
        assert [line for line in changed if name not in MAY_DIFFER or not re.search(marker, line, re.I)] == []
