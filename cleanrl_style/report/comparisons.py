"""Two methods side by side: their difference on each task and over all, and how often one beats the other."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from cleanrl_style.presets import PER_STATE
from cleanrl_style.report import aggregates
from cleanrl_style.report.aggregates import Estimate
from cleanrl_style.report.methods import Method
from cleanrl_style.report.study import Study


def pairs(study: Study) -> list[tuple[Method, Method]]:
    """Each method against the reference. Or else each variant of StaTeS-SQL against each other method, once."""
    if study.reference:
        found = [(method, study.reference) for method in study.methods if method != study.reference]
    else:
        variants = [method for method in study.methods if method.base in PER_STATE]
        found = [(variant, other) for variant in variants for other in study.methods if other not in variants]
        found += combinations(variants, 2)
    return [pair for pair in found if study.common_games(*pair)]


def paired(study: Study, game: str, first: Method, second: Method) -> bool:
    return study.seeds(game, first) == study.seeds(game, second)


def difference(study: Study, game: str, first: Method, second: Method) -> Estimate:
    """The first method's measure less the second's, in the task's own points."""
    ours, theirs = [study.run_scores(game, first)], [study.run_scores(game, second)]
    return aggregates.difference(ours, theirs, [paired(study, game, first, second)], study.confidence)


def normalised_scores(study: Study, games: Sequence[str], method: Method) -> list[np.ndarray]:
    return [study.normalised(game, method, study.run_scores(game, method)) for game in games]


def normalised_difference(study: Study, games: Sequence[str], first: Method, second: Method) -> Estimate:
    """The same as a share of a task's range, and averaged over the tasks."""
    if not games:
        return np.nan, np.nan, np.nan
    ours, theirs = (normalised_scores(study, games, method) for method in (first, second))
    return aggregates.difference(ours, theirs, [paired(study, game, first, second) for game in games], study.confidence)


def iqm_of_differences(study: Study, games: Sequence[str], first: Method, second: Method) -> Estimate:
    """The interquartile mean of each seed's normalised difference, which no one task can rule. It needs equal seeds."""
    if not (games and all(paired(study, game, first, second) for game in games)):
        return np.nan, np.nan, np.nan
    ours, theirs = (normalised_scores(study, games, method) for method in (first, second))
    return aggregates.estimate(aggregates.interquartile_mean, [x - y for x, y in zip(ours, theirs)], study.confidence)


def columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate))


def fewest_seeds(study: Study, games: Sequence[str], pair: tuple[Method, Method]) -> int:
    return min((len(study.cells[game, method]) for game in games for method in pair), default=0)


def differences(study: Study) -> pd.DataFrame:
    """A row for each pair and task."""
    return pd.DataFrame(
        {"method": pair[0].label(), "against": pair[1].label(), "game": game}
        | columns("difference", difference(study, game, *pair))
        | columns("normalised_difference", normalised_difference(study, [game], *pair))
        | {"paired": paired(study, game, *pair), "fewest_seeds": fewest_seeds(study, [game], pair)}
        | {"confidence": study.confidence, "measure": study.view.measure}
        for pair in pairs(study)
        for game in study.common_games(*pair)
    )


def comparisons(study: Study) -> pd.DataFrame:
    """A row for each pair, over the tasks that both have."""
    rows = []
    for pair in pairs(study):
        games, ranged = study.common_games(*pair), study.ranged_games(*pair)
        ours, theirs = ([study.run_scores(game, method) for game in games] for method in pair)
        thesis = [[study.thesis_score(game, method) for game in games] for method in pair]
        in_thesis = np.isfinite(thesis).all() and pair[0].base != pair[1].base
        value, low, high = aggregates.probability_of_improvement(ours, theirs, study.confidence)
        rows.append(
            {"method": pair[0].label(), "against": pair[1].label(), "games": len(games)}
            | dict(zip(("won", "tied", "lost"), aggregates.games_won(ours, theirs)))
            | {"probability_of_improvement": value, "low": low, "high": high, "confidence": study.confidence}
            | {"thesis_won": aggregates.games_won(*thesis)[0] if in_thesis else np.nan, "game_names": ", ".join(games)}
            | columns("normalised_difference", normalised_difference(study, ranged, *pair))
            | {"normalised_games": len(ranged), "fewest_seeds": fewest_seeds(study, ranged, pair)}
            | {"measure": study.view.measure}
            | columns("iqm_of_differences", iqm_of_differences(study, ranged, *pair))
        )
    return pd.DataFrame(rows)


def level_with_the_best(study: Study, game: str) -> list[Method]:
    """The method with the highest mean, and those that cannot be told from it. With one seed, none can."""
    methods = [method for method in study.methods if (game, method) in study.cells]
    best = max(methods, key=lambda method: study.run_scores(game, method).mean())

    def is_behind(method: Method) -> bool:
        lead, low, _ = difference(study, game, best, method)
        same_lead_in_every_seed = np.isnan(low) and fewest_seeds(study, [game], (best, method)) > 1
        return not np.isclose(lead, 0) if same_lead_in_every_seed else low > 0

    return [method for method in methods if not is_behind(method)]
