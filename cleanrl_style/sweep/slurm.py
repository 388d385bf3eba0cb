"""Run a sweep's jobs as Slurm job arrays, through submitit."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import submitit

from cleanrl_style.errors import CommandError, require
from cleanrl_style.sweep.job import Job

MAX_REQUEUES = 50  # of one job, at its time limit
CUDA_GIGABYTES = 6  # room in main memory for CUDA's libraries and torch.compile's workers
USE_THE_GPU = "import torch; print((torch.ones(1, device='cuda') + 1).item())"


@dataclass
class Cluster:
    """With --slurm: what each run asks of the cluster."""

    partition: str | None = None  # sbatch's --partition
    account: str | None = None  # sbatch's --account
    time: str = "12:00:00"  # sbatch's --time. A run that reaches it is requeued, and resumes
    mem: str | None = None  # sbatch's --mem, such as 8G; by default, what the largest run needs
    gpus: str = "0"  # GPUs, as 1 or a100:1
    cpus: int = 2  # sbatch's --cpus-per-task
    sbatch: tuple[str, ...] = ()  # more options, as constraint=a100 or exclusive; mem= drops one of ours


class Task(submitit.helpers.Checkpointable):
    """What a node runs. To be requeued it needs no state of its own, since the same command resumes."""

    def __call__(self, job: Job, needs_gpu: bool) -> None:
        if needs_gpu:  # or the script would train on the CPU
            check = subprocess.run([sys.executable, "-c", USE_THE_GPU], capture_output=True, text=True)
            if check.returncode:
                cause = " ".join(re.findall(r"^(?:.* )?\w*(?:Error|Warning): (.*)", check.stderr, re.MULTILINE))
                with job.log.open("a") as log:
                    print(f"error: the job asked for a GPU, and torch cannot use it: {cause}", file=log)
                raise RuntimeError(check.stderr)
        threads = os.environ.get("SLURM_CPUS_PER_TASK", "1")
        process = job.start({"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads})
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # with cgroups, Slurm signals only this process
        try:
            status = process.wait()
        finally:
            process.terminate()
            process.wait()
        if status in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(300)  # pre-emption: wait for Slurm's kill, so that it requeues the job and records no failure
        if status:
            raise RuntimeError(f"the run failed with status {status}: see {job.log}")


def minutes(limit: str) -> int:
    """A time in one of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    require(re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit), f"--time {limit!r} must read as 90, 12:00:00 or 2-00:00")
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
    total = math.ceil(1440 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units)))
    require(total > 0, "--time must be more than 0")
    return total


def sbatch_options(cluster: Cluster, jobs: list[Job]) -> dict[str, str | bool]:
    memory = math.ceil(max(job.gigabytes.memory for job in jobs)) + 1 + CUDA_GIGABYTES * (cluster.gpus != "0")
    options: dict = {"partition": cluster.partition, "account": cluster.account, "requeue": True}
    options |= {"mem": cluster.mem or f"{memory}G", "gres": None if cluster.gpus == "0" else f"gpu:{cluster.gpus}"}
    options |= {"job-name": "states-sql", "cpus-per-task": str(cluster.cpus)}
    for entry in cluster.sbatch:
        name, equals, value = entry.lstrip("-").partition("=")
        require(
            re.fullmatch(r"[a-z][a-z_-]*", name), f"--sbatch {entry!r} must read as OPTION=VALUE, OPTION or OPTION="
        )
        own = ("array", "time", "signal", "output", "error", "open-mode", "dependency", "nodes")
        require(name not in own, f"--sbatch {name}: the sweep needs to set that option itself")
        options[name.replace("_", "-")] = value if equals else True
    return {name: value for name, value in options.items() if value}


def check(cluster: Cluster, jobs: list[Job], folder: Path) -> None:
    require(cluster.cpus >= 1, "--cpus must be at least 1")
    for name, value in vars(cluster).items():
        require("".join(value if name == "sbatch" else str(value)).isprintable(), f"--{name} must be one line of text")
    path = str(folder.resolve())
    plain = path.isprintable() and not set(path) & set("%\\")
    require(plain, f"--runs-dir {path!r}: Slurm would read a %, a backslash or a line break in it as more than a name")
    minutes(cluster.time)
    sbatch_options(cluster, jobs)


def ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queued() -> set[str]:
    """The ids of the user's jobs that are waiting or running."""
    return set(ask("squeue", "--me", "--all", "--array", "--noheader", "--format=%i").split())


def largest_array() -> int:
    limit = re.search(r"MaxArraySize\s*=\s*(\d+)", ask("scontrol", "show", "config"))
    return max(1, int(limit[1])) if limit else 1001


@contextmanager
def outside_any_job() -> Iterator[None]:
    """If the sweep itself runs in a job, that job's variables must not reach sbatch."""
    inherited = [name for name in os.environ if re.match(r"(SLURMD?|SRUN|SUBMITIT)_", name) and name != "SLURM_CONF"]
    hidden = {name: os.environ.pop(name) for name in inherited}
    try:
        yield
    finally:
        os.environ.update(hidden)


def submit(jobs: list[Job], workers: int, cluster: Cluster, folder: Path, after: set[str]) -> list[str]:
    """Submit one array, to start once the arrays of the ids in `after` have ended."""
    options, arrays = sbatch_options(cluster, jobs), sorted({job_id.split("_")[0] for job_id in after})
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_REQUEUES)
    executor.update_parameters(
        time=minutes(cluster.time),  # by this, submitit tells a time limit from pre-emption
        wckey=None,
        array_parallelism=workers,
        dependency=":".join(["afterany", *arrays]) if arrays else None,
        srun_args=[f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else [],
        additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
    )
    for job in jobs:
        job.run_dir.mkdir(parents=True, exist_ok=True)
    needs_gpu = "gpu" in str(options.get("gres")) or any(name.startswith("gpus") for name in options)
    with outside_any_job():
        return [submitted.job_id for submitted in executor.map_array(Task(), jobs, [needs_gpu] * len(jobs))]


def run_on_slurm(jobs: list[Job], workers: int, cluster: Cluster, folder: Path) -> Generator[Job, None, None]:
    """Submit the jobs that are not in the queue already, and yield each job as it leaves the queue.

    Each array waits for the earlier ones, so that `workers` holds over them all.
    """
    require(shutil.which("sbatch"), "--slurm needs Slurm's commands, and sbatch is not on the PATH")
    id_files = {job: job.slurm_id_file for job in jobs}
    try:
        active, size = queued(), largest_array()
        ids = {job: path.read_text() for job, path in id_files.items() if path.exists() and path.read_text() in active}
        new = [job for job in jobs if job not in ids]
        for part in (new[first : first + size] for first in range(0, len(new), size)):
            for job, job_id in zip(part, submit(part, workers, cluster, folder, after=set(ids.values()))):
                ids[job] = job_id
                id_files[job].write_text(job_id)
    except (subprocess.CalledProcessError, submitit.core.utils.FailedJobError) as error:
        cause = " ".join(str(getattr(error, "stderr", error)).split())
        raise CommandError(f"Slurm refused the jobs: {cause}. The same command submits those that are left") from error
    print(f"Submitted {len(new)} job(s); {len(jobs) - len(new)} were queued already. Slurm's logs are in {folder}.")

    pause = 1.0
    while jobs:
        time.sleep(pause := min(1.2 * pause, 60))
        try:
            active = queued()
        except subprocess.CalledProcessError:  # a busy controller; the jobs are unharmed
            continue
        yield from (job for job in jobs if ids[job] not in active)
        jobs = [job for job in jobs if ids[job] in active]
