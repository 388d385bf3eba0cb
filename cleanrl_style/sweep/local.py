"""Run a sweep's jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import time
from collections.abc import Generator

import torch
from tqdm import tqdm

from cleanrl_style.sweep.job import Job


def share_machine(workers: int) -> list[dict[str, str]]:
    """Each worker's environment: an equal share of torch's threads, and the visible GPUs in turn."""
    threads = str(max(1, torch.get_num_threads() // workers))
    count = torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    shares = [{"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads} for _ in range(workers)]
    for worker, share in enumerate(shares if gpus else []):
        share["CUDA_VISIBLE_DEVICES"] = gpus[worker % len(gpus)]
    return shares


def run_here(jobs: list[Job], workers: int) -> Generator[Job, None, None]:
    """Run the jobs, and yield each as it ends. Closing this stops those that are running."""
    waiting, idle = jobs[::-1], share_machine(workers)
    running: dict[subprocess.Popen, tuple[Job, dict[str, str]]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job, share = waiting.pop(), idle.pop(0)
                try:
                    running[job.start(share)] = job, share
                except OSError as error:
                    tqdm.write(f"cannot start {job.run_dir}: {error}")
                    idle.append(share)
                    yield job
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, share = running.pop(process)
                if process.returncode < 0:
                    with job.log.open("a") as log:
                        cause = ", as happens when memory runs out" * (process.returncode == -signal.SIGKILL)
                        print(f"\nerror: signal {-process.returncode} ended the run{cause}", file=log)
                idle.append(share)
                yield job
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
