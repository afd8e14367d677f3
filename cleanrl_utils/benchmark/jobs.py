"""Running a sweep's jobs. `Job.run` runs each in a thread: a worker's on this machine, or a task's on a Slurm node."""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.benchmark.script import Script
from cleanrl_utils.errors import RunError, Stopped, UsageError
from cleanrl_utils.storage import layout, sweeps
from cleanrl_utils.system import files, machine, signals

POLL_SECONDS = 0.1
SLURM_POLL_SECONDS = 15
SLURM_WARNING_SECONDS = 90  # how long before its time limit a job is told to checkpoint
SLURM_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def say(line: str) -> None:
    """Print from a worker's thread. One write keeps the lines of several apart."""
    print(f"{line}\n", end="", flush=True)


class Worker(NamedTuple):
    """A share of the machine, which runs one job at a time."""

    variables: dict[str, str]
    cores: list[int]


def environment() -> dict[str, str]:
    """`python` in a command means the sweep's own, whether or not its virtual environment was activated."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    return os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}


@dataclasses.dataclass
class Job:
    """One run of a sweep."""

    template: list[str]  # --command and the variant's flags, with {seed} and {env_id} not yet filled in
    env_id: str
    seed: int
    variant: dict[str, str]  # each flag of the grid, spelled as in `Args`, and its value
    out: Path
    script: Script | None = None

    def __post_init__(self) -> None:
        self.name = f"{files.safe_name(self.env_id)}__seed{self.seed}"
        if self.variant:
            text = ",".join(f"{name.replace('_', '-')}={value}" for name, value in self.variant.items())
            folder = re.sub(r"[^\w.+=,-]", "-", text, flags=re.ASCII)[:100]
            if folder != text:  # a hash keeps apart the variants that now look the same
                folder += "-" + hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
            self.name = f"{folder}/{self.name}"
        self.run_dir = self.out / self.name
        self.log = sweeps.Log(self.out, self.name)

    @property
    def command(self) -> list[str]:
        values = {
            "{env_id}__seed": f"{files.safe_name(self.env_id)}__seed",  # as in another sweep's folders
            "{env_id}": self.env_id,
            "{seed}": str(self.seed),
        }
        words = [re.sub("|".join(map(re.escape, values)), lambda found: values[found[0]], w) for w in self.template]
        return [*words, "--env-id", self.env_id, "--seed", str(self.seed), "--run-dir", str(self.run_dir)]

    def is_done(self) -> bool:
        """Whether this very command has finished here. Any other is run, and the script extends the run or refuses."""
        summary = self.run_dir / layout.SUMMARY
        return self.log.note("done") == shlex.join(self.template) and summary.exists() and summary.stat().st_size > 0

    def is_running(self) -> bool:
        return files.is_locked(self.log.path) or files.is_locked(self.run_dir / layout.LOCK)

    def run(self, variables: dict[str, str], stop: threading.Event, in_child: Any = None) -> int | None:
        """Run the command to its end, or until `stop` is set and it has checkpointed.

        Returns its exit code, or None if it never started. It runs on this thread's cores, after `in_child()`.
        """
        if self.is_running():  # as when the sweep that started it was killed
            say(f"{self.name} is still running from an earlier start; waiting for it. Log: {self.log.path}")
        while self.is_running():
            if stop.wait(POLL_SECONDS):
                say(f"{self.name} is left running, since this sweep did not start it.")
                return None

        command, variables, script = self.command, environment() | variables, self.script
        if script and script.is_edited(self.env_id):
            say(f"The code has been edited, so {self.name} runs the sweep's copy: {script.copy}")
            command = [*(command[: script.start] or ["python"]), str(script.copy), *command[script.end :]]
            variables["PYTHONPATH"] = f"{script.path.parent}:{variables.get('PYTHONPATH', '')}".rstrip(":")
        say(f"started {self.name}; log: {self.log.path}")
        self.log.write_note("exit", "")
        with self.log.path.open("a") as log:
            # The process inherits this lock with its output, so it shows as running even if the sweep is killed.
            with contextlib.suppress(OSError):  # some file systems have no locks
                files.lock(log)
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,  # so that a terminal's Ctrl-C reaches it only once, through the sweep
                preexec_fn=in_child,
            )
        while process.poll() is None:
            if stop.wait(POLL_SECONDS):
                say(f"Waiting for {self.name} to checkpoint.")
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()
        self.log.write_note("exit", str(process.returncode))
        if process.returncode == 0:
            self.log.write_note("done", shlex.join(self.template))
        return process.returncode


def describe_failures(failed: list[Job]) -> str:
    lines = [f"  {job.name} ({job.log.path}): {job.log.failure() or 'a signal stopped it'}" for job in failed]
    return "\n".join([f"{len(failed)} failed:", *lines])


# On this machine


def ranks(command: Sequence[str], gpus: int, cores: int) -> int:
    """How many processes `command` makes, if it is torchrun's."""
    match = re.search(r"--nproc[-_]per[-_]node[ =](\w+)", " ".join(command))
    if not match:
        return 1
    if match[1].isdecimal():
        return max(1, int(match[1]))
    return gpus if gpus and match[1] != "cpu" else cores


def divide_machine(count: int, gpus: list[str], command: Sequence[str]) -> list[Worker]:
    """Give each of `count` workers cores of its own, and its share of the GPUs."""
    workers, cores = [], machine.core_ids()
    for i in range(count):
        own_cores = cores[i * len(cores) // count : (i + 1) * len(cores) // count]
        variables, own_gpus = {}, []
        if gpus:
            own_gpus = gpus[i % len(gpus) :: count]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)
            variables[machine.GPU_WORKERS] = str(len(range(i % len(gpus), count, len(gpus))))
        if not any(map(os.environ.get, THREAD_VARIABLES)):
            # A container's quota may allow fewer cores than it lists.
            threads = machine.cores() // count // ranks(command, len(own_gpus), len(cores))
            variables |= dict.fromkeys(THREAD_VARIABLES, str(max(1, threads)))
        workers.append(Worker(variables, own_cores))
    return workers


@contextlib.contextmanager
def queued(jobs: list[Job]) -> Iterator[None]:
    """Show `status` that these jobs wait in a live sweep. A kill releases the lock, which voids the list."""
    path = jobs[0].out / sweeps.LOGS / f"{uuid.uuid4()}.queue"
    try:
        with path.open("w") as file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                files.lock(file)
            print(*(job.name for job in jobs), sep="\n", file=file, flush=True)
            yield
    finally:
        path.unlink(missing_ok=True)


def run_here(jobs: list[Job], workers: list[Worker]) -> list[Job]:
    """Run `jobs`, and return those that failed. A signal checkpoints the runs and raises `Stopped`."""
    waiting = iter(sorted(jobs, key=Job.is_running, reverse=True))  # a run that is already alive takes up a worker
    failed, stop = [], threading.Event()

    def work(worker: Worker) -> None:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, worker.cores)  # of this thread alone
        while not stop.is_set() and (job := next(waiting, None)):
            code = job.run(worker.variables, stop)
            if not stop.is_set():
                say(f"{'FAILED' if code else 'finished'} {job.name}")
                if code:
                    failed.append(job)

    with queued(jobs), signals.deferred(), futures.ThreadPoolExecutor(len(workers)) as pool:
        threads = [pool.submit(work, worker) for worker in workers]
        try:
            while futures.wait(threads, POLL_SECONDS).not_done and not signals.received():
                pass
        finally:
            stop.set()
        for thread in threads:
            thread.result()
        if number := signals.received():
            if failed:
                print(describe_failures(failed))
            print("Stopped. The same command continues the sweep.")
            raise Stopped(number)
    return failed


# On Slurm


class SlurmTask:
    """What submitit calls on a node."""

    def __call__(self, job: Job, directory: str) -> None:
        os.chdir(directory)
        self.stop = threading.Event()
        # Slurm sends its warning, SIGUSR2, to every process of a job. It is meant for submitit, and would kill the run.
        self.thread = futures.ThreadPoolExecutor().submit(
            job.run, {}, self.stop, lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        )
        code = self.thread.result()
        if code in sweeps.STOPPED_CODES:
            # Slurm signalled the whole job, and the run has checkpointed. Exiting now would count as a failure, so
            # wait for Slurm to requeue a pre-empted job or kill a cancelled one.
            time.sleep(SLURM_WARNING_SECONDS)
        if code:
            raise RunError(describe_failures([job]))

    def checkpoint(self, job: Job, directory: str) -> Any:
        """submitit calls this from its signal handler before the time limit, and requeues what it returns."""
        import submitit

        self.stop.set()
        futures.wait([self.thread], SLURM_WARNING_SECONDS - 10)
        return submitit.helpers.DelayedSubmission(SlurmTask(), job, directory)


def run_on_slurm(jobs: list[Job], args: argparse.Namespace) -> list[Job]:
    """Submit those of `jobs` that are not in the queue. With --slurm-wait, wait and return those that failed."""
    import submitit

    queue = sweeps.slurm_queue()
    new = [job for job in jobs if job.log.note("job") not in queue]
    print(f"Submitting {len(new)}; {len(jobs) - len(new)} are still in the queue.")
    arrays = [new[i : i + SLURM_ARRAY_SIZE] for i in range(0, len(new), SLURM_ARRAY_SIZE)]
    folder = args.out.absolute() / sweeps.LOGS / "slurm"
    if "%" in str(folder):  # submitit and sbatch would fill in %j and the like
        folder = machine.state_folder() / "slurm"
        print(f"Slurm cannot take a path with %, so its own logs go to {folder}.")
    for array in arrays:
        executor = submitit.AutoExecutor(folder, "slurm", slurm_max_num_timeout=1000)
        options = {
            "name": sweeps.SLURM_NAME,
            "timeout_min": args.slurm_minutes,
            "cpus_per_task": args.slurm_cpus,
            "gpus_per_node": args.slurm_gpus,
            "mem_gb": args.slurm_mem_gb,
            "slurm_partition": args.slurm_partition,
            "slurm_account": args.slurm_account,
            "slurm_signal_delay_s": SLURM_WARNING_SECONDS,
            "slurm_array_parallelism": max(1, args.workers // len(arrays)) if args.workers else len(array),
            "slurm_additional_parameters": {"requeue": True},
        }
        executor.update_parameters(**{name: value for name, value in options.items() if value})
        try:
            submitted = executor.map_array(SlurmTask(), array, [os.getcwd()] * len(array))
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the jobs; check the --slurm flags.\n{error}") from None
        for job, handle in zip(array, submitted, strict=True):
            job.log.write_note("job", handle.job_id)
            print(f"submitted {job.name} as job {handle.job_id}; log: {job.log.path}", flush=True)
    if not args.slurm_wait:
        return []
    ids = {job.log.note("job") for job in jobs}
    while ids & sweeps.slurm_queue().keys():  # submitit's own wait needs job accounting, which some clusters lack
        time.sleep(SLURM_POLL_SECONDS)
    return [job for job in jobs if not job.is_done()]
