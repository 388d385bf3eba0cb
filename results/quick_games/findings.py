"""The tables of README.md. A game has a verdict once all its runs are there."""

from cleanrl_style.errors import require
from cleanrl_style.report.page import table
from cleanrl_style.report.result import Result, with_floors
from cleanrl_style.runs import baselines
from results.small_tasks.findings import Tests, lead, require_one_version, softness, verdict, with_interval
from results.small_tasks.study import mean_area

GAMES = {"breakout": "Breakout", "boxing": "Boxing", "crazy_climber": "Crazy Climber"}
NAMES = {
    "rainbow_quick": "Rainbow",
    "states_sql_quick (shuffle_beta=True)": "Shuffled",
    "states_sql_quick": "StaTeS-SQL",
}
SEEDS = 4, 5, 6


def arranged(runs: list[Result]) -> Tests:
    tests: Tests = {game: {name: [] for name in NAMES.values()} for game in GAMES}
    for run in sorted(with_floors(runs), key=lambda run: run.seed):
        label = run.method.label()
        require(run.game in GAMES and label in NAMES and run.seed in SEEDS, f"{run.directory} is not in the plan")
        require(run.finished, f"{run.directory} is unfinished")
        tests[run.game][NAMES[label]].append(run)
    require_one_version(tests)
    return tests


def verdict_table(runs: list[Result]) -> str:
    whole = {
        game: methods
        for game, methods in arranged(runs).items()
        if all(len(seeds) == len(SEEDS) for seeds in methods.values())
    }
    groups, rows = {"All three": whole} if len(whole) == len(GAMES) else {}, []
    for title, group in (groups | {GAMES[game]: {game: methods} for game, methods in whole.items()}).items():
        leads = [lead(group, "StaTeS-SQL", other, ranges=None) for other in ("Shuffled", "Rainbow")]
        rows.append([title, verdict(leads[0]), *map(with_interval, leads)])
    return table(["Game", "Verdict", "Lead over shuffled", "Over Rainbow"], rows)


def method_table(runs: list[Result]) -> str:
    rows = []
    for game, methods in arranged(runs).items():
        title = f"{GAMES[game]} ({baselines()[game][0]:,})"
        for name, seeds in methods.items():
            if seeds:
                scores = dict.fromkeys(SEEDS, "not run") | {run.seed: f"{run.score:,.1f}" for run in seeds}
                soft = ["", ""] if name == "Rainbow" else softness(seeds)
                rows.append([title, name, f"{mean_area(seeds):,.1f}", *scores.values(), *soft])
    finals = [f"Seed {seed}" for seed in SEEDS]
    return table(["Game (random play)", "Method", "Area in points", *finals, "Entropy", "β in a batch"], rows)
