"""StaTeS-SQL in a table: the noisy chain walk of Dailin Hu's 2022 thesis (Section 4.2, Figure 4.2).

Q-learning's target takes the maximum of Q(s′, ·), and so trusts estimates that may be mostly noise. Soft Q-learning
(SQL) takes the mellowmax, which runs from the mean to the maximum as the inverse temperature β grows. StaTeS-SQL
gives each state a β of its own, which grows with n(s), the number of times that the state's values were updated:

    Q(s, a) ← r + γ·mellowmax(Q(s′, ·), β(s′))        β(s′) = 1e-7 + κ·n(s′)

So it averages where it knows little and maximises where it knows much. The methods below differ in β alone.

The chain has m states in a row. An episode starts at the left end and lasts m steps. Stepping right in the last
state pays +1, every other step pays −0.1, and N(0, 1) noise hides the difference.

    python tabular_chainwalk.py    # the thesis's study; figures and CSV files go to chainwalk/
    python tabular_chainwalk.py --chain-lengths 10 --betas 1 10 --kappas --out-dir chainwalk/beta-1
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "matplotlib>=3.9,<4",
#     "numpy>=2,<3",
#     "pydantic>=2.7,<3",
#     "tqdm>=4.66,<5",
#     "tyro>=1,<2",
#     "wandb>=0.32,<1",  # only for --track
# ]
# ///

import csv
import hashlib
import itertools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field, TypeAdapter, ValidationError
from tqdm import tqdm

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(ge=1e-100, le=1e100)]
NonNegative = Annotated[float, Field(ge=0, le=1e100)]
Count = Annotated[int, Field(ge=1, le=10**9)]


@dataclass
class Args:
    """Compare StaTeS-SQL with Q-learning and soft Q-learning (SQL) on a noisy chain walk."""

    chain_lengths: Annotated[tuple[Count, ...], Field(min_length=1)] = (3, 10, 25)  # each chain's number of states, m
    runs: Annotated[Count, Field(ge=2)] = 1000  # independent runs of each method on each chain
    episodes: Count = 1000  # episodes in a run
    betas: tuple[Positive, ...] = (10, 100, 1000)  # SQL with a fixed β: one method for each value, or none
    kappas: tuple[Positive, ...] = (1, 0.1, 0.01)  # SQL with β = κ·t at step t: one method for each κ, or none
    kappa: NonNegative = 0.01  # StaTeS-SQL's κ: what each update of a state adds to its β
    beta_min: Positive = 1e-7  # StaTeS-SQL's β in a state that was never updated
    gamma: Share = 0.99  # the discount factor γ
    learning_rate: Annotated[Share, Field(gt=0)] = 1.0  # the share of the way that an update moves Q to its target
    epsilon: Share = 0.001  # the probability of a random action
    reward_noise: NonNegative = 1.0  # the standard deviation of the noise on every reward
    ending: Literal["goal", "horizon"] = "goal"  # what is terminal: only the +1 step, or every episode's last step
    seed: Annotated[int, Field(ge=0)] = 1  # every method gets the same random numbers
    out_dir: Path = Path("chainwalk")  # the directory for the figures and CSV files
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = os.environ.get("WANDB_PROJECT", "states-sql")  # with --track: the W&B project
    wandb_entity: str | None = None  # with --track: the W&B team


LEFT, RIGHT = 0, 1
STEP_REWARD, GOAL_REWARD = -0.1, 1.0

# A method is its soft value of the next state: (Q(s′, ·) [runs, 2], n(s′) [runs], step t) -> [runs].
Method = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def mellowmax(q: np.ndarray, beta: np.ndarray | float) -> np.ndarray:
    """log(mean_a exp(β·q_a)) / β (2.4), in a form that is accurate at any β > 0. q [B, A], beta [B] -> [B]."""
    by_action = q.T.copy()  # [A, B]: numpy reduces a short first axis many times faster than a short last one
    best = by_action.max(axis=0)
    return best + np.log1p(np.expm1(beta * (by_action - best)).mean(axis=0)) / beta


def states_beta(n: np.ndarray, kappa: float, beta_min: float) -> np.ndarray:
    """StaTeS-SQL's inverse temperature in a state whose values were updated n times."""
    return beta_min + kappa * n


def make_methods(args: Args) -> dict[str, Method]:
    """The methods to compare, by name. Add a line here to try a schedule of your own."""

    def fixed(beta: float) -> Method:
        return lambda q, n, t: mellowmax(q, beta)

    def linear(kappa: float) -> Method:
        return lambda q, n, t: mellowmax(q, kappa * t)

    return {
        "q_learning": lambda q, n, t: np.maximum(q[:, LEFT], q[:, RIGHT]),  # β = ∞
        **{f"sql_beta_{beta:.15g}": fixed(beta) for beta in args.betas},
        **{f"sql_linear_{kappa:.15g}": linear(kappa) for kappa in args.kappas},
        "states_sql": lambda q, n, t: mellowmax(q, states_beta(n, args.kappa, args.beta_min)),
    }


def learn(next_value: Method, m: int, args: Args) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Run one method `args.runs` times side by side. Yields the live tables Q and n before each episode."""
    rng = np.random.default_rng([args.seed, m])
    run = np.arange(args.runs)
    q = np.zeros((args.runs, m, 2))
    n = np.zeros((args.runs, m), dtype=int)
    t = 0
    for _ in range(args.episodes):
        yield q, n
        s = np.zeros(args.runs, dtype=int)  # the thesis's state 1
        for step in range(1, m + 1):
            t += 1
            a = np.where(rng.random(args.runs) < prob_right(q[run, s], args.epsilon), RIGHT, LEFT)

            at_goal = (s == m - 1) & (a == RIGHT)
            r = np.where(at_goal, GOAL_REWARD, STEP_REWARD) + args.reward_noise * rng.standard_normal(args.runs)
            s_next = np.where(a == RIGHT, s + 1, s - 1).clip(0, m - 1)
            terminal = at_goal | (args.ending == "horizon" and step == m)

            target = r + args.gamma * ~terminal * next_value(q[run, s_next], n[run, s_next], t)
            q[run, s, a] += args.learning_rate * (target - q[run, s, a])
            n[run, s] += 1
            s = s_next


def prob_right(q: np.ndarray, epsilon: float) -> np.ndarray:
    """The probability that the ε-greedy policy steps right, with ties broken at random. q [..., 2] -> [...]."""
    return 0.5 + 0.5 * (1 - epsilon) * np.sign(q[..., RIGHT] - q[..., LEFT])


def expected_return(q: np.ndarray, epsilon: float) -> np.ndarray:
    """The exact undiscounted return of that policy: only m steps right in a row reach the goal. [B, m, 2] -> [B]."""
    m = q.shape[1]
    return STEP_REWARD * m + (GOAL_REWARD - STEP_REWARD) * prob_right(q, epsilon).prod(axis=1)


def optimal_values(m: int, gamma: float) -> np.ndarray:
    """V*(s) when only the goal is terminal: the discounted return of walking right from each state. -> [m]."""
    values = np.full(m, GOAL_REWARD)
    for s in reversed(range(m - 1)):
        values[s] = STEP_REWARD + gamma * values[s + 1]
    return values


Row = dict[str, Any]
Tables = dict[str, list[Row]]  # the rows of each CSV file, by the file's stem


def mean_and_error(per_run: np.ndarray, name: str, error_name: str = "standard_error") -> Row:
    return {name: float(per_run.mean()), error_name: float(per_run.std(ddof=1) / np.sqrt(len(per_run)))}


def run_study(args: Args) -> Tables:
    """Measure every method on every chain, at the start of each episode."""
    tables: Tables = defaultdict(list)
    cases = list(itertools.product(dict.fromkeys(args.chain_lengths), make_methods(args).items()))
    beta_episodes = {10**power for power in range(1, len(str(args.episodes)))} | {args.episodes}  # 10, 100, …, last
    with tqdm(total=len(cases) * args.episodes, unit=" episodes") as progress:
        for m, (method, next_value) in cases:
            progress.set_description(f"m = {m}, {method}")
            case = {"chain_length": m, "method": method}
            optimum = optimal_values(m, args.gamma)
            total_return = np.zeros(args.runs)
            for episode, (q, n) in enumerate(learn(next_value, m, args), start=1):
                row = case | {"episode": episode}
                returns = expected_return(q, args.epsilon)
                total_return += returns
                tables["learning_curves"].append(row | mean_and_error(returns, "mean_return"))
                if args.ending == "goal":
                    error = np.maximum(q[..., LEFT], q[..., RIGHT]) - optimum  # [runs, m]
                    bias = mean_and_error(error.mean(axis=1), "bias", "bias_standard_error")
                    size = mean_and_error(abs(error).mean(axis=1), "absolute_error", "absolute_standard_error")
                    tables["value_error"].append(row | bias | size)
                if method == "states_sql" and episode in beta_episodes:
                    for state, beta in enumerate(states_beta(n, args.kappa, args.beta_min).T, start=1):
                        tables["beta_by_state"].append(row | {"state": state} | mean_and_error(beta, "mean_beta"))
                progress.update()
            tables["summary"].append(case | mean_and_error(total_return / args.episodes, "mean_return"))
    return dict(tables)


def train(args: Args) -> Tables:
    """Run the study, write its figures and data to `args.out_dir`, and return the data."""
    args = checked(args)
    config = {name: value for name, value in asdict(args).items() if name not in NOT_SETTINGS}
    out_dir = args.out_dir.expanduser()
    claim(out_dir, config)
    with start_tracking(args, config) if args.track else nullcontext() as wandb_run:
        tables = run_study(args)
        save(tables, out_dir, title=f"Means of {args.runs} runs ± 2 standard errors (--ending {args.ending})")
        if wandb_run is not None:
            log_to_wandb(wandb_run, tables, out_dir)
    print("chain  mean return ± standard error  method")
    for row in tables["summary"]:
        print("{chain_length:5}  {mean_return:11.3f} ± {standard_error:<14.3f}  {method}".format(**row))
    print(f"Figures and data are in {out_dir}")
    return tables


# ==== Nothing below is the algorithm: checks, files, figures and W&B. Skip it freely. ====

NOT_SETTINGS = "out_dir", "track", "wandb_project_name", "wandb_entity"
TABLES = "summary", "learning_curves", "value_error", "beta_by_state"
FIGURES = "learning_curves", "diagnostics"
COLOURS = "#0072B2", "#56B4E9", "#CC79A7", "#009E73", "#E69F00", "#999999"  # Okabe-Ito
RESERVED_STYLES = {"q_learning": ("-", "#000000"), "states_sql": ("-", "#D55E00")}
TO_THE_RIGHT = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "frameon": False}  # of a legend


class StudyError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def checked(args: Args) -> Args:
    try:
        return TypeAdapter(Args).validate_python(asdict(args))
    except ValidationError as error:
        fault = error.errors()[0]
        raise StudyError(f"--{str(fault['loc'][0]).replace('_', '-')} {fault['input']}: {fault['msg']}") from None


def claim(out_dir: Path, config: dict[str, Any]) -> None:
    """Write config.json, with all that decides the results, unless the directory holds different ones."""
    source = Path(__file__).read_text("utf-8-sig").encode() if "__file__" in globals() else os.urandom(8)  # a notebook
    text = json.dumps(config | {"numpy": np.__version__, "script_sha256": hashlib.sha256(source).hexdigest()}, indent=2)
    path = out_dir / "config.json"
    earlier = path.read_text(errors="replace") if path.exists() else ""
    names = [f"{name}.csv" for name in TABLES] + [f"{name}.png" for name in FIGURES]
    in_use = any((out_dir / name).exists() for name in names) or (earlier and "script_sha256" not in earlier)
    if in_use and earlier != text:
        raise StudyError(f"--out-dir {out_dir} holds results of other flags or code; choose another or delete them")
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    except OSError as error:
        raise StudyError(f"--out-dir {out_dir} is not a writable directory: {error.strerror}") from error


def save(tables: Tables, out_dir: Path, title: str) -> None:
    for name, rows in tables.items():
        with open(out_dir / f"{name}.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, fieldnames=rows[0])
            writer.writeheader()
            writer.writerows(rows)
    for name, figure in zip(FIGURES, [draw_learning_curves(tables), draw_diagnostics(tables)]):
        figure.suptitle(title)
        figure.savefig(out_dir / f"{name}.png", dpi=100)


def draw_learning_curves(tables: Tables) -> Figure:
    """Each method's expected return."""
    figure, (axes,) = plot_grid(tables, n_rows=1)
    plot_methods(axes, tables["learning_curves"], "mean_return", "standard_error")
    axes[0].set_ylabel("expected return")
    return figure


def draw_diagnostics(tables: Tables) -> Figure:
    """Each method's signed and absolute error, where V* is known, and below them StaTeS-SQL's β by state."""
    if "value_error" in tables:
        figure, (bias_axes, size_axes, beta_axes) = plot_grid(tables, n_rows=3)
        plot_methods(bias_axes, tables["value_error"], "bias", "bias_standard_error")
        bias_axes[0].set_ylabel("max Q − V*, mean over states")
        plot_methods(size_axes, tables["value_error"], "absolute_error", "absolute_standard_error")
        size_axes[0].set_ylabel("mean |max Q − V*|")
    else:
        figure, (beta_axes,) = plot_grid(tables, n_rows=1)

    for ax, chain in zip(beta_axes, group_by(tables["beta_by_state"], "chain_length").values()):
        plot_lines(ax, group_by(chain, "episode"), "state", "mean_beta", "standard_error", marker=".")
        ax.set_yscale("log")
        ax.locator_params(axis="x", integer=True)
    beta_axes[0].set_ylabel("StaTeS-SQL's β")
    beta_axes[-1].legend(title="episode", **TO_THE_RIGHT)
    return figure


def plot_grid(tables: Tables, n_rows: int) -> tuple[Figure, np.ndarray]:
    """Empty plots [n_rows, chains], with room for legends to their right."""
    chains = group_by(tables["summary"], "chain_length")
    figure = Figure(figsize=(3.6 * len(chains) + 2.8, 2.9 * n_rows + 0.7), layout="constrained")
    grid = figure.subplots(n_rows, len(chains), squeeze=False)
    for axes in grid:
        for ax, m in zip(axes, chains):
            ax.set_title(f"chain of {m}")
    return figure, grid


def plot_methods(axes: np.ndarray, rows: list[Row], y: str, error: str) -> None:
    """Column `y` against the episode: a plot for each chain, and in it a line for each method."""
    for ax, chain in zip(axes, group_by(rows, "chain_length").values()):
        plot_lines(ax, group_by(chain, "method"), "episode", y, error)
        ax.set_xscale("log")
    axes[-1].legend(title="method", **TO_THE_RIGHT)


def plot_lines(ax: Axes, lines: dict[Any, list[Row]], x: str, y: str, error: str, marker: str = "") -> None:
    """Column `y` against column `x` for each labelled line, in a band of two standard errors."""
    styles = itertools.cycle(itertools.product(("--", ":", "-."), COLOURS))
    for label, rows in lines.items():
        dashes, colour = RESERVED_STYLES.get(label) or next(styles)
        xs, ys, errors = np.array([(row[x], row[y], row[error]) for row in rows]).T
        ax.plot(xs, ys, color=colour, linestyle=dashes, marker=marker, label=label)
        ax.fill_between(xs, ys - 2 * errors, ys + 2 * errors, color=colour, alpha=0.2, linewidth=0)
    ax.set_xlabel(x)


def group_by(rows: list[Row], column: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def start_tracking(args: Args, config: dict[str, Any]) -> Any:
    """A W&B run beside any that the caller has open. It gets nothing about the machine."""
    import wandb

    settings: dict[str, Any] = {"console": "off", "host": "", "disable_git": True, "save_code": False}
    settings |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
    try:
        if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False):
            raise StudyError("--track needs a W&B login: run `wandb login`, or set WANDB_MODE=offline")
        settings |= {"reinit": "create_new", "root_dir": os.path.abspath(os.environ.get("WANDB_DIR", "."))}
        return wandb.init(args.wandb_entity, args.wandb_project_name, config=config, settings=settings)
    except wandb.Error as error:
        raise StudyError(f"--track could not start W&B: {' '.join(str(error).split())}") from error


def log_to_wandb(run: Any, tables: Tables, out_dir: Path) -> None:
    import wandb

    run.define_metric("*", step_metric="episode")
    for episode, rows in group_by(tables["learning_curves"], "episode").items():
        returns = {"chain_{chain_length}/{method}/expected_return".format(**row): row["mean_return"] for row in rows}
        run.log({"episode": episode} | returns)
    for row in tables["summary"]:
        run.summary["chain_{chain_length}/{method}/mean_return".format(**row)] = row["mean_return"]
    run.log({name: wandb.Image(str(out_dir / f"{name}.png")) for name in FIGURES})


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a pipe on Windows has no β
    try:
        train(tyro.cli(Args))
    except StudyError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: the study does not fit in memory; lower --runs or --chain-lengths")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
