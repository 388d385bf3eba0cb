"""A CSV file, as a script wrote it or a spreadsheet saved it."""

import io
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cleanrl_style.errors import CommandError, require
from cleanrl_style.files import damaged

AMBIGUOUS = r"(?<![\d.,])[1-9]\d{0,2}[.,]\d{3}(?![\d.,])"  # as 25.000, where a file's decimal mark is not known


def column_name(typed: str) -> str:
    return re.sub(r"\s+", "_", typed.strip().lower())


def parse_csv(path: Path, column: str, growing: bool = False, by_hand: bool = False) -> pd.DataFrame:
    """The table whose header has `column`, under the names as typed.

    A file that is `growing` may end within a line. One made `by_hand` has no totals that would show a misread number.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise damaged(path, error) from error
    text = data.decode(json.detect_encoding(data), "replace")
    text = text[: text.rfind("\n") + 1] if growing else text
    lines = re.finditer(r"[^\r\n]+", text)
    header = next((line for line in lines if column in map(column_name, re.split('[,;\t"]', line[0]))), None)
    if not header:
        raise CommandError(f"{path} lacks {column} in its header")
    separator = max(",;\t", key=header[0].count)
    body = text[header.start() :].replace("−", "-")
    if by_hand and separator != "," and (number := re.search(AMBIGUOUS, body)):
        raise CommandError(
            f"{path}: {number[0]} could be thousands or decimals. Drop its mark, or add a fourth decimal"
        )
    decimal = "," if separator != "," and "," in body else "."
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            options = {"index_col": False, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
            table = pd.read_csv(io.StringIO(body), sep=separator, decimal=decimal, low_memory=False, **options)
    except (ValueError, pd.errors.ParserWarning) as error:
        raise CommandError(f"{path} has a row with more fields than its header, or an unclosed quote") from error
    return table.dropna(how="all").reset_index(drop=True)


def read_csv(path: Path, needed: Sequence[str], growing: bool = False, by_hand: bool = False) -> pd.DataFrame:
    """The file's columns, named in lower case, with `needed` as finite numbers."""
    table = parse_csv(path, needed[0], growing, by_hand).rename(columns=column_name)
    missing = [name for name in needed if list(table.columns).count(name) != 1]
    require(not missing, f"{path} lacks {', '.join(missing)} in its header, or has it twice")
    table = table.loc[:, ~table.columns.duplicated()]
    return table.assign(**{name: numbers(path, table[name]) for name in needed})


def numbers(path: Path, cells: pd.Series) -> pd.Series:
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    if not np.isfinite(values).all():
        texts = cells[~np.isfinite(values)]
        row = next((row for row, text in texts.items() if not re.fullmatch(r"-?\d+,\d+", str(text))), texts.index[0])
        found = "nothing" if pd.isna(cells[row]) else repr(str(cells[row]))
        raise CommandError(f"{path}: {cells.name} in data row {row + 1} must be a plain number, and holds {found}")
    return values


def finite_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """With nan for all else, as a column of the user's own may hold anything."""
    return table.apply(pd.to_numeric, errors="coerce").astype(float).replace([-np.inf, np.inf], np.nan)
