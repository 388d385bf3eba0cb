"""What a reader must know before trusting a study's tables."""

from collections import defaultdict

from cleanrl_style.presets import PER_STATE
from cleanrl_style.report.methods import Method
from cleanrl_style.report.study import Study

EVEN_BETA = 2  # below this ratio of a batch's 90th percentile to its 10th, β hardly depends on the state


def study_notes(study: Study) -> list[str]:
    notes = [note for method in study.methods for note in method_notes(study, method)] + code_notes(study)
    finished = [result for result in study.results if result.finished]
    lists = {
        "Unfinished, so in the curves and in no score": [
            f"{run.directory} (step {run.games['global_step'].max():.0f})" for run in study.results if not run.finished
        ],
        "No game ended in the last tenth, so the score is the last game's": [
            str(run.directory) for run in finished if run.last_tenth.empty
        ],
        "Not normalised or in the aggregates, for lack of a human and a random score": [
            game for game in study.games if game not in study.baselines
        ],
    }
    notes += [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
    if study.view.baselines == "thesis" and "pitfall" in study.games:
        notes.append("The thesis's human and random scores for pitfall are River Raid's. They are used as printed.")
    return notes


def method_notes(study: Study, method: Method) -> list[str]:
    name, games, notes = study.names[method.label()], study.common_games(method), []
    if missing := [game for game in study.games if game not in games]:
        notes.append(f"Missing cells: {name} has no finished run of {', '.join(missing)}.")
    seeds = {game: len(study.cells[game, method]) for game in games}
    most = max(map(len, study.cells.values()), default=0)
    if few := [f"{game} ({count})" for game, count in seeds.items() if count < most]:
        notes.append(f"Fewer than {most} seeds: {name} on {', '.join(few)}.")
    ratios = defaultdict(list)
    for run in study.results:
        if run.method == method and method.base in PER_STATE and "temperature/beta_p90" in run.metrics:
            ratios[run.game].append(
                (run.metrics["temperature/beta_p90"] / run.metrics["temperature/beta_p10"]).median()
            )
    if even := [game for game, values in ratios.items() if max(values) < EVEN_BETA]:
        cause = f"a batch's 90th percentile is typically under {EVEN_BETA} times its 10th"
        notes.append(f"β hardly differs between states for {name} on {', '.join(even)}: {cause}.")
    return notes


def code_notes(study: Study) -> list[str]:
    """Each script of which several versions made the runs."""
    examples: dict[str, dict[str, str]] = defaultdict(dict)
    for result in study.results:
        for digest in result.code:
            examples[result.script].setdefault(digest[:8], str(result.directory))
    notes = [
        f"The runs come from {len(versions)} versions of {script}: "
        + ", ".join(f"{digest} (as in {directory})" for digest, directory in versions.items())
        + "."
        for script, versions in examples.items()
        if len(versions) > 1
    ]
    if any(change.startswith("code=") for method in study.methods for change in method.changes):
        notes.append("Runs of different code are different methods here. --mix-code pools them.")
    return notes
