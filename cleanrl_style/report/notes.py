"""What a reader must know before trusting a study's tables."""

from collections import defaultdict

import pandas as pd

from cleanrl_style.presets import PER_STATE
from cleanrl_style.report.logs import BETAS, ENTROPY
from cleanrl_style.report.methods import Method
from cleanrl_style.report.result import Result
from cleanrl_style.report.study import Study

EVEN_BETA = 2  # below this ratio of a batch's 90th percentile to its 10th, β hardly depends on the state
AS_MAXIMUM, AS_MEAN = (0, 0.15), (0.95, 1)  # entropies. Nearly tied actions keep even a hard target's above 0
WARM_UP, THROUGHOUT = 10, 0.9  # every schedule starts at the mean: after this percent of a run, this share must agree
MARKS = {
    "code": "Runs of different code are different methods here. --mix-code pools them.",
    "task_code": "The source of a task or its wrappers differs between its runs, so those are different methods here, "
    "and their returns may not be comparable. --mix-code pools them.",
    "defaults": "The runs come from releases with different defaults, so defaults=N says whose a label starts from.",
}


def study_notes(study: Study) -> list[str]:
    notes = [note for method in study.methods for note in cell_notes(study, method) + target_notes(study, method)]
    notes += code_notes(study)
    notes += [note for name, note in MARKS.items() if any(method.has(name) for method in study.own_methods.values())]
    finished = [result for result in study.results if result.finished]
    unranged = [(game, method) for game, method in study.cells if not study.range_of(game, method)]
    lists = {
        "Unfinished, so in the curves and in no score": [
            f"{run.directory} (step {run.games['global_step'].max():.0f})" for run in study.results if not run.finished
        ],
        "No episode ended in the last tenth, so the score is the last episode's": [
            str(run.directory) for run in finished if run.last_tenth.empty
        ],
        "Not normalised or in the aggregates, until --ranges gives them a 0 and a 1": sorted(
            {game for game, _ in unranged if game not in study.baselines}
        ),
        "Not normalised or in the aggregates, as the human and random scores are for whole Atari games": [
            f"{study.names[method.label()]} on {game}" for game, method in unranged if game in study.baselines
        ],
        "In --ranges, but no task of these runs": study.unknown_ranges,
    }
    notes += [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
    if study.view.baselines == "thesis" and "pitfall" in study.games and "pitfall" not in study.ranges:
        notes.append("The thesis's human and random scores for pitfall are River Raid's. They are used as printed.")
    return notes


def cell_notes(study: Study, method: Method) -> list[str]:
    name, games, notes = study.names[method.label()], study.common_games(method), []
    if missing := [game for game in study.games if game not in games]:
        notes.append(f"Missing cells: {name} has no finished run of {', '.join(missing)}.")
    seeds = {game: len(study.cells[game, method]) for game in games}
    most = max(map(len, study.cells.values()), default=0)
    if few := [f"{game} ({count})" for game, count in seeds.items() if count < most]:
        notes.append(f"Fewer than {most} seeds: {name} on {', '.join(few)}.")
    return notes


def has_even_beta(runs: list[Result]) -> bool:
    low, _, high = BETAS
    ratios = [(run.metrics[high] / run.metrics[low]).median() for run in runs if {low, high} <= set(run.metrics)]
    return max(ratios, default=EVEN_BETA) < EVEN_BETA


def entropy_stays(within: tuple[float, float], runs: list[Result]) -> bool:
    """As its figure shows it: the median over the seeds."""
    logs = [run.metrics[ENTROPY].iloc[WARM_UP:] for run in runs if ENTROPY in run.metrics]
    return bool(logs) and pd.concat(logs, axis=1).median(axis=1).dropna().round(3).between(*within).mean() >= THROUGHOUT


def target_notes(study: Study, method: Method) -> list[str]:
    """Where the temperature did less than the method's name suggests."""
    name, notes = study.names[method.label()], []
    cells = {game: runs for (game, of), runs in study.curve_cells.items() if of == method}
    bases = {game: study.own_methods[game, method].base for game in cells}
    if even := [game for game, runs in cells.items() if bases[game] in PER_STATE and has_even_beta(runs)]:
        cause = f"a batch's 90th percentile is typically under {EVEN_BETA} times its 10th"
        notes.append(f"β hardly differs between states for {name} on {', '.join(even)}: {cause}.")
    for within, target, way_on in (
        (AS_MAXIMUM, "the maximum of Q throughout, as in DQN", "A smaller κ or β softens it"),
        (AS_MEAN, "the mean of Q throughout, the value of a random policy", "A larger κ or β hardens it"),
    ):
        if games := [game for game, runs in cells.items() if bases[game] != "dqn" and entropy_stays(within, runs)]:
            evidence = (
                f"after the first {WARM_UP}% of the run, its entropy was nearly always {within[0]} to {within[1]}"
            )
            notes.append(f"The target of {name} on {', '.join(games)} was in effect {target}: {evidence}. {way_on}.")
    return notes


def code_notes(study: Study) -> list[str]:
    """Each script, or task, of which several versions made the runs."""
    examples: dict[str, dict[str, str]] = defaultdict(dict)
    for result in study.results:
        for digest in result.code:
            examples[result.script].setdefault(digest[:8], str(result.directory))
        examples[result.wrapped_task].setdefault(result.task_code, str(result.directory))
    return [
        f"The runs come from {len(versions)} versions of {source}: "
        + ", ".join(f"{digest} (as in {directory})" for digest, directory in versions.items())
        + "."
        for source, versions in examples.items()
        if len(versions) > 1
    ]
