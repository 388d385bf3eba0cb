"""Run games × methods × seeds, here or on Slurm. Run it again to skip what has finished and resume the rest.

python -m cleanrl_style.sweep --workers 4    # the thesis's Table B.1: 600 runs
python -m cleanrl_style.sweep --games breakout --methods states_sql --vary kappa=0.01,1 -- --total-timesteps 100000
python -m cleanrl_style.sweep --slurm --partition gpu --gpus 1
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import tyro
from tqdm import tqdm

from cleanrl_style.cli import run_command, split_flags
from cleanrl_style.errors import CommandError, require
from cleanrl_style.runs import load_script
from cleanrl_style.sweep import slurm
from cleanrl_style.sweep.games import DEFAULT_GAMES
from cleanrl_style.sweep.grid import plan
from cleanrl_style.sweep.job import Job
from cleanrl_style.sweep.local import run_here
from cleanrl_style.sweep.methods import choose_methods
from cleanrl_style.sweep.needs import at_once
from cleanrl_style.sweep.slurm import Cluster

SLURM_WORKERS = 20


@dataclass
class Args:
    """Run games × methods × seeds. A flag after -- reaches each method that has a use for it."""

    games: tuple[str, ...] | None = None
    """by default the thesis's 20, or CartPole-v1 for the methods of states_sql.py"""
    methods: tuple[str, ...] | None = None
    """by default rainbow, sql_beta_10, sql_beta_100, sql_beta_1000, sql_linear and states_sql. There are also
    states_sql_quick, rainbow_quick and rainbow_data_efficient, and for other tasks than Atari dqn, dqn_fixed_beta,
    dqn_linear_beta, dqn_states and dqn_shuffled"""
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    """the seeds"""
    vary: tyro.conf.UseAppendAction[list[tuple[str, ...]]] = field(default_factory=list)
    """script flags and the values to try, in every combination: kappa=0.01,0.1 shuffle-beta=false,true"""
    tuned: bool = False
    """for the methods of states_sql.py: the DQN settings that we tuned for each task, in cleanrl_style/tuned.py"""
    script: tyro.conf.UseAppendAction[list[tuple[Path, ...]]] = field(default_factory=list)
    """edited copies of the scripts, to run in their place"""
    original: bool = False
    """with --script: run the original beside its copies"""
    mix_code: bool = False
    """keep and continue the runs that are there, though other code or other defaults made them"""
    evaluate: int = 0
    """once all have trained, play each model on this many episodes, as `evaluate` does, unless it has played them"""
    runs_dir: Path = Path("runs")
    """the runs go in GAME/METHOD/seed_N below this"""
    workers: int | None = None
    """runs at a time: by default 1 here, and 20 on Slurm"""
    dry_run: bool = False
    """print the commands, and the memory and disk that they need, and run nothing"""
    slurm: bool = False
    """submit a Slurm job array, and wait for it"""
    cluster: tyro.conf.OmitArgPrefixes[Cluster] = field(default_factory=Cluster)


def split_commas(names: Sequence[str]) -> list[str]:
    return [name for typed in names for name in typed.split(",") if name.strip()]


def make_plan(args: Args, flags: Sequence[str], runs_dir: Path) -> list[Job]:
    games, names = (None if typed is None else split_commas(typed) for typed in (args.games, args.methods))
    for name, values in ("games", games), ("methods", names), ("seeds", list(args.seeds)):
        require(values != [], f"--{name} needs at least one value")
    require(args.workers is None or args.workers >= 1, "--workers must be at least 1")
    require(args.evaluate >= 0, "--evaluate must not be negative")
    require(args.slurm or args.cluster == Cluster(), "--partition, --time, --gpus and the like need --slurm")
    require(args.script or not args.original, "--original needs --script")
    paths = dict.fromkeys(path.expanduser().absolute() for paths in args.script for path in paths)
    methods = choose_methods(names, [load_script(path) for path in paths], args.original)
    games = games or list(DEFAULT_GAMES[methods[0].kind])
    if args.mix_code and any(method.takes("mix_code") for method in methods):
        flags = [*flags, "--mix-code"]
    vary = [entry for entries in args.vary for entry in entries]
    jobs = plan(games, methods, args.seeds, vary, flags, runs_dir, args.tuned)
    if args.slurm:
        slurm.check(args.cluster, jobs, runs_dir)
    if not args.mix_code:
        refuse_strangers(jobs)
    return jobs


def refuse_strangers(jobs: list[Job]) -> None:
    """Name the runs that other code or settings made, the first three for each cause."""
    strangers = defaultdict(list)
    for job in jobs:
        if job.mismatch:
            strangers[job.mismatch].append(str(job.run_dir))
    named = [
        ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if paths[3:] else "") + f" ({cause})"
        for cause, paths in strangers.items()
    ]
    way_on = "To run them anew, choose another --runs-dir. To keep them as they are, add --mix-code"
    require(not named, f"some runs are not what this command would make: {'; '.join(named)}. {way_on}")


def sweep(args: Args, flags: Sequence[str] = ()) -> list[Job]:
    """Run the sweep, with `flags` for the scripts, and return the jobs that failed or have lost files."""
    runs_dir = args.runs_dir.expanduser()
    planned = make_plan(args, flags, runs_dir)
    jobs = [job for job in planned if not job.finished()]
    damaged = {job: damage for job in planned if job not in jobs and (damage := job.damage())}
    if args.dry_run:
        print(*jobs, sep="\n")
    counts = f"{len(planned) - len(jobs) - len(damaged)} finished, " + (f"{len(damaged)} damaged, " if damaged else "")
    print(f"{len(planned)} run(s) in {runs_dir}: {counts}{len(jobs)} to go.", flush=True)
    if kept := [job for job in planned if job.mismatch.startswith("made with")]:
        print(f"{len(kept)} keep settings that a new run would not get, such as {kept[0].run_dir}: {kept[0].mismatch}.")
    failed = run_jobs(jobs, args, runs_dir) if jobs else []
    if jobs and not args.dry_run:
        print(f"{len(planned) - len(failed) - len(damaged)} of {len(planned)} run(s) have finished.")
    if args.evaluate:
        failed += evaluate_runs([job for job in planned if job not in failed and job not in damaged], args, runs_dir)
    for job in failed:
        lines = job.log.read_text(errors="replace").strip().splitlines() if job.log.is_file() else []
        print(f"FAILED, see {job.log}: {lines[-1] if lines else 'the run never started'}")
    for damage in damaged.values():
        print(f"DAMAGED: {damage}. Restore it, or move the run's folder away to run it again")
    return [*failed, *damaged]


def evaluate_runs(runs: list[Job], args: Args, runs_dir: Path) -> list[Job]:
    """Evaluate those that need it, and return the evaluations that failed."""
    jobs: list[Job] = [job for run in runs if not (job := run.evaluation(args.evaluate)).finished()]
    if args.dry_run:
        print(*jobs, sep="\n")
    print(f"{len(jobs)} run(s) to evaluate on {args.evaluate} episode(s).", flush=True)
    return wait_for(jobs, args, runs_dir) if jobs and not args.dry_run else []


def count_workers(args: Args, jobs: list[Job]) -> int:
    return min(args.workers or (SLURM_WORKERS if args.slurm else 1), len(jobs))


def run_jobs(jobs: list[Job], args: Args, runs_dir: Path) -> list[Job]:
    """Say what the jobs need, run them unless this is a dry run, and return those that failed."""
    workers = count_workers(args, jobs)
    sizes = [job.gigabytes for job in jobs]
    memory, disk = at_once(sizes, workers)
    print(f"A run needs up to {max(sizes).memory:.1f} GB of memory.", end=" ")
    print(f"With {workers} at a time they need up to {memory:.1f} GB of memory and {disk:.1f} GB of disk.", flush=True)
    if args.dry_run:
        return []
    total = psutil.virtual_memory().total / 1e9
    if not args.slurm and memory > total:
        cause = f"--workers {workers}" if workers > 1 else "one run, with its --buffer-size, network and density model,"
        raise CommandError(f"{cause} needs {memory:.1f} GB of memory, and this machine has {total:.1f}")
    runs_dir.mkdir(parents=True, exist_ok=True)
    return wait_for(jobs, args, runs_dir)


def wait_for(jobs: list[Job], args: Args, runs_dir: Path) -> list[Job]:
    """Run the jobs here or on Slurm, and return those that failed."""
    workers, failed = count_workers(args, jobs), []
    ending = (
        slurm.run_on_slurm(jobs, workers, args.cluster, runs_dir / "slurm") if args.slurm else run_here(jobs, workers)
    )
    with closing(ending):
        for job in tqdm(ending, total=len(jobs), unit="run", disable=None):
            if not job.finished():
                failed.append(job)
            tqdm.write(f"{'FAILED' if job in failed else 'finished'}: {job.run_dir}")
            sys.stdout.flush()
    return failed


def main() -> None:
    own, flags = split_flags(sys.argv[1:])
    args = tyro.cli(Args, args=own)
    try:
        sys.exit(1 if sweep(args, flags) else 0)
    except KeyboardInterrupt:
        print("The jobs go on. The same command waits for them again." if args.slurm else "The same command resumes.")
        raise


if __name__ == "__main__":
    run_command(main)
