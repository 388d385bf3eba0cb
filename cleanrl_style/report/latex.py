"""The table of scores as a LaTeX document. Its `table` environment can be pasted into a paper."""

from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from cleanrl_style.report.comparisons import level_with_the_best
from cleanrl_style.report.study import Study

MEASURES = {"score": "Mean return in the last tenth of training", "area": "Mean height of the learning curve"}
DOCUMENT = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amssymb,booktabs,graphicx}
\begin{document}
\begin{table}
\centering
\caption{CAPTION}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
\begin{tabular}{COLUMNS}
\toprule
HEADER
\midrule
ROWS
\bottomrule
\end{tabular}}
\end{table}
\end{document}
"""


def escaped(text: str) -> str:
    """The braces keep a leading [ or * from being read as part of the line break before it."""
    return (
        "{" + unicode_to_latex(" ".join(text.split()), unknown_char_policy="unihex", unknown_char_warning=False) + "}"
    )


def cell(row: Any, bold: bool, with_seeds: bool) -> str:
    score = rf"\mathbf{{{row.score:z.2f}}}" if bold else f"{row.score:z.2f}"
    spread = rf" \pm {row.high - row.score:.2f}" if pd.notna(row.high) else ""
    return f"${score}{spread}$" + (f" ({row.seeds})" if with_seeds else "")


def document(study: Study, scores: pd.DataFrame) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    rows, seeds = [], scores["seeds"].unique()
    for game, of_game in scores.groupby("game"):
        bold = [method.label() for method in level_with_the_best(study, game)]
        cells = {row.method: cell(row, row.method in bold, len(seeds) > 1) for row in of_game.itertuples()}
        rows.append(line([escaped(game), *(cells.get(label, "--") for label in study.names)]))
    interval = rf"{100 * study.confidence:.0f}\% interval"
    spread = f"its {interval}" if study.cell_confidence else "one standard error"
    count = "the bracketed number of" if len(seeds) > 1 else seeds[0]
    caption = (
        rf"{MEASURES[study.view.measure]}, $\pm$ {spread}, over {count} seed(s). "
        f"Bold marks the best, and all that the {interval} of the difference cannot tell from it."
    )
    start, rest = DOCUMENT.replace("CAPTION", caption).replace("COLUMNS", "l" + "r" * len(study.names)).split("HEADER")
    return start + line(["Task", *map(escaped, study.names.values())]) + rest.replace("ROWS", "\n".join(rows))
