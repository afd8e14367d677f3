"""A sweep as a Slurm job array, through submitit."""

import argparse
import hashlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from cleanrl_utils.benchmark.jobs import STOPPED_CODES, Job
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.storage import sweeps
from cleanrl_utils.system import machine

WARNING_SECONDS = 90  # how long before the time limit Slurm signals a job
MAX_REQUEUES = 1000
_MOST_IN_ARRAY = 1000  # Slurm's default MaxArraySize is 1001


class Task:
    """What runs on the node: one training command, as a child process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self, job: Job) -> None:
        os.chdir(self.directory)
        self.process = job.start({})
        while self.process.poll() is None:  # `wait` would hold a lock that `checkpoint` needs, on this very thread
            time.sleep(0.2)
        job._note_exit(self.process.returncode)
        if self.process.returncode in STOPPED_CODES:
            # Slurm signalled the whole job, and the run has checkpointed. Ending now would count as a failure;
            # Slurm will requeue a pre-empted job, or kill a cancelled one.
            time.sleep(WARNING_SECONDS)
        if self.process.returncode:
            raise RunError(f"{job.name} ended with exit code {self.process.returncode}; see {job.log}")

    def checkpoint(self, job: Job) -> Any:
        """submitit calls this from its signal handler before a time limit or a pre-emption, then requeues."""
        import submitit

        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGTERM)
            deadline = time.monotonic() + WARNING_SECONDS - 10
            while self.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
        return submitit.helpers.DelayedSubmission(Task(self.directory), job)


def submit(jobs: list[Job], args: argparse.Namespace, cluster: str = "slurm") -> list[Job]:
    """Submit `jobs`, except those still in the queue. With `--slurm-wait`, return those that failed."""
    try:
        import submitit
    except ImportError:
        raise UsageError("--slurm needs submitit; run `pip install submitit`") from None

    queue = _queued_ids() if cluster == "slurm" else set()
    queued = [job for job in jobs if sweeps.slurm_id(job.log) in queue]
    jobs = [job for job in jobs if sweeps.slurm_id(job.log) not in queue]
    if queued:
        print(f"{len(queued)} are still in the queue, and are left there.")
    require(jobs or not args.slurm_wait, "--slurm-wait: every run is already in the queue; watch them with squeue")
    if not jobs:
        return []

    requeues: dict[str, Any] = {f"{cluster}_max_num_timeout": MAX_REQUEUES}
    executor = submitit.AutoExecutor(_submitit_folder(args.out), cluster=cluster, **requeues)
    options = {
        "cpus_per_task": args.slurm_cpus,
        "gpus_per_node": args.slurm_gpus,
        "mem_gb": args.slurm_mem_gb,
        "slurm_partition": args.slurm_partition,
        "slurm_account": args.slurm_account,
    }
    arrays = [jobs[first : first + _MOST_IN_ARRAY] for first in range(0, len(jobs), _MOST_IN_ARRAY)]
    executor.update_parameters(
        name="onefile-rl",
        timeout_min=args.slurm_minutes,
        slurm_signal_delay_s=WARNING_SECONDS,
        slurm_array_parallelism=max(1, args.workers // len(arrays)) if args.workers else len(arrays[0]),
        slurm_additional_parameters={"requeue": True},
        **{name: value for name, value in options.items() if value},
    )
    handles = [handle for array in arrays for handle in _submit_array(executor, array)]
    if not args.slurm_wait:
        return []
    if cluster == "slurm":  # squeue works on every cluster; submitit's own wait needs job accounting
        while _queued_ids() & {handle.job_id for handle in handles}:
            time.sleep(15)
    else:
        for handle in handles:
            handle.wait()
    return [job for job in jobs if not job.is_done()]


def _submit_array(executor: Any, jobs: list[Job]) -> list[Any]:
    import submitit

    try:
        handles = executor.map_array(Task(Path.cwd()), jobs)
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs ({' '.join(str(error).split())}); check the --slurm flags") from None
    for job, handle in zip(jobs, handles, strict=True):
        sweeps.note_slurm_id(job.log, handle.job_id)
        print(f"submitted {job.name} as job {handle.job_id}; log: {job.log}", flush=True)
    return handles


def _submitit_folder(out: Path) -> Path:
    """submitit and sbatch both fill in `%j` and its kin, so a path with a percent sign cannot be given to them."""
    folder = out.absolute() / sweeps.LOGS / "slurm"
    if "%" not in str(folder):
        return folder
    folder = machine.state_folder() / "slurm" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    print(f"Slurm cannot take a path with %, so its own logs go to {folder}.")
    return folder


def _queued_ids() -> set[str]:
    return set(sweeps.slurm_queue("--me"))
