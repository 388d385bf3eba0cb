"""Run a sweep's jobs as a Slurm job array, through submitit."""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import submitit

from cleanrl_style.runs import RunError
from cleanrl_style.sweep.grid import Job

MAX_REQUEUES = 50  # of one job, at its time limit


@dataclass
class Cluster:
    """With --slurm: what each run asks of the cluster."""

    partition: str | None = None  # sbatch's --partition
    account: str | None = None  # sbatch's --account
    time: str = "12:00:00"  # sbatch's --time. A run that reaches it is requeued, and resumes
    mem: str | None = None  # sbatch's --mem, such as 8G; by default, what the largest run needs
    gpus: str = "0"  # GPUs, as 1 or a100:1
    cpus: int = 2  # sbatch's --cpus-per-task


class Task(submitit.helpers.Checkpointable):
    """What a node runs. To be requeued it needs no state of its own, since the same command resumes."""

    def __call__(self, job: Job) -> None:
        threads = os.environ.get("SLURM_CPUS_PER_TASK", "1")
        process = job.start({"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads})
        try:
            status = process.wait()
        finally:
            process.terminate()
        if status in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(300)  # pre-emption: wait for Slurm's kill, so that it requeues the job and records no failure
        if status:
            raise RuntimeError(f"the run failed with status {status}: see {job.log}")


def queued() -> set[str]:
    """The ids of the user's jobs that are waiting or running."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def submit(jobs: list[Job], workers: int, cluster: Cluster, folder: Path) -> list[str]:
    options = {"partition": cluster.partition, "account": cluster.account, "time": cluster.time, "requeue": True}
    options["mem"] = cluster.mem or f"{math.ceil(max(job.gigabytes.memory for job in jobs)) + 1}G"
    options["gres"] = None if cluster.gpus == "0" else f"gpu:{cluster.gpus}"
    executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_REQUEUES)
    executor.update_parameters(
        job_name="states-sql",
        cpus_per_task=cluster.cpus,
        array_parallelism=workers,
        additional_parameters={name: value for name, value in options.items() if value},
    )
    return [submitted.job_id for submitted in executor.map_array(Task(), jobs)]


def run_on_slurm(jobs: list[Job], workers: int, cluster: Cluster, folder: Path) -> Generator[Job, None, None]:
    """Submit the jobs that are not in the queue already, and yield each job as it leaves the queue."""
    if not shutil.which("sbatch"):
        raise RunError("--slurm needs Slurm's commands, and sbatch is not on the PATH")
    if cluster.cpus < 1:
        raise RunError("--cpus must be at least 1")
    if broken := [name for name, value in vars(cluster).items() if not str(value).isprintable()]:
        raise RunError(f"--{broken[0]} must be one line of text")
    id_files = {job: job.run_dir / "slurm_job.txt" for job in jobs}
    ids = {job: path.read_text() for job, path in id_files.items() if path.exists()}
    try:
        active = queued()
        new = [job for job in jobs if ids.get(job) not in active]
        ids |= dict(zip(new, submit(new, workers, cluster, folder))) if new else {}
    except (subprocess.CalledProcessError, submitit.core.utils.FailedJobError) as error:
        cause = " ".join(str(getattr(error, "stderr", error)).split())
        raise RunError(f"Slurm refused the jobs: {cause}") from error
    for job in new:
        job.run_dir.mkdir(parents=True, exist_ok=True)
        id_files[job].write_text(ids[job])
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
