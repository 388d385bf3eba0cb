"""The effects of the other choices that the thesis leaves open: part 3 of README.md."""

import numpy as np

from cleanrl_style.report.page import table
from cleanrl_style.report.result import Result, with_floors
from results.factorial import effects

CHOICES = (  # as the report names each change
    "target_network_frequency=125",
    "noisy_epsilon=True",
    "prioritized_replay_alpha=0.25",
    "prioritized_replay_beta=1",
)


def choices_table(runs: list[Result]) -> str:
    runs = sorted(with_floors(runs), key=lambda run: run.seed)
    changed = np.array([[choice in run.method.changes for choice in CHOICES] for run in runs])
    added, errors = effects(changed, np.array([run.area for run in runs]))
    rows = [
        [choice, *np.where(column, "×", ""), f"{effect:+.2f} ± {error:.2f}"]
        for choice, column, effect, error in zip(CHOICES, changed.T, added, errors)
    ]
    rows.append(["Mean of the curve", *(f"{run.area:.2f}" for run in runs), ""])
    rows.append(["Score", *(f"{run.score:.1f}" for run in runs), ""])
    return table(["Seed", *(str(run.seed) for run in runs), "Effect on the mean"], rows)
