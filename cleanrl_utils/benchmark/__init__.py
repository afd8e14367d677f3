"""Run a command over variants x games x seeds, here or on Slurm. Run it again to finish what is left.

python -m cleanrl_utils.benchmark --env-ids atari-5 --command "python dqn_atari.py" --workers 2 --out runs/dqn
"""

import argparse
import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from cleanrl_utils import cli
from cleanrl_utils.benchmark import _check, _command
from cleanrl_utils.benchmark.jobs import Job, search_path
from cleanrl_utils.errors import RunError, Stopped, UsageError, require
from cleanrl_utils.scores import SUITES
from cleanrl_utils.storage import sweeps
from cleanrl_utils.system import console, files, machine, signals

STATUS_SECONDS = 60
_MOST_RUNS = 100_000
# CleanRL's sweep has these. For each: the values that ask for what happens here anyway, and the advice for any other.
_CLEANRL_FLAGS = {
    "--auto-tag": (cli.FALSE, "each run records its git commit in config.json; for wandb tags, export WANDB_TAGS"),
    "--slurm-ntasks": (("1",), "a job is one task; for several GPUs, put torchrun in --command and set --slurm-gpus"),
    "--slurm-nodes": (("1",), "a job has one node; --workers limits how many jobs run at once"),
    "--slurm-total-cpus": ((), "give the cores of each job as --slurm-cpus"),
    "--slurm-template-path": ((), "use --slurm or --slurm-partition, and the other --slurm flags in --help"),
}
Worker = tuple[dict[str, str], list[int]]  # environment variables and cores


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(prog="python -m cleanrl_utils.benchmark", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--env-ids", nargs="+", required=True, help=f"games, or the suites {', '.join(SUITES)}")
    add("--command", required=True, help="the training command, in which {seed} and {env_id} are filled in")
    add("--grid", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="run every combination of these")
    add("--num-seeds", type=int, default=3, help="seeds per game (default: 3)")
    add("--start-seed", type=int, default=1, help="the first seed (default: 1)")
    add("--seeds", type=int, nargs="+", help="these seeds, in place of --num-seeds and --start-seed")
    add("--workers", type=int, help="runs at once; 0 only prints the commands (default: one per GPU; all on Slurm)")
    add(
        "--out",
        type=console.path,
        default=Path("runs/sweep"),
        help="the folder for runs and logs (default: runs/sweep)",
    )
    add("--code", choices=["kept", "new"], help="which version goes on, if the code was edited since the sweep began")
    add("--no-check", action="store_true", help="do not have the script check each run's flags first")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit a job array; implied by --slurm-partition")
    add("--slurm-partition", help="the partition (default: the cluster's)")
    add("--slurm-account", help="the account to charge")
    add("--slurm-minutes", type=int, default=720, help="time limit, after which a job requeues (default: 720)")
    add("--slurm-cpus", type=int, default=8, help="cores per job (default: 8)")
    add("--slurm-gpus", "--slurm-gpus-per-task", type=int, default=1, help="GPUs per job (default: 1)")
    add("--slurm-mem-gb", type=int, default=16, help="memory per job (default: 16)")
    add("--slurm-wait", action="store_true", help="wait for the jobs, and report their failures")
    for name in _CLEANRL_FLAGS:
        add(name, nargs="?", const="", help=argparse.SUPPRESS)
    add("--no-auto-tag", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse(argv)
    for name, (harmless, advice) in _CLEANRL_FLAGS.items():
        value = getattr(args, name[2:].replace("-", "_"))
        require(value is None or value.lower() in harmless, f"CleanRL's {name} is not needed here: {advice}")
    require(all(0 <= seed < 2**32 for seed in args.seeds or ()), f"--seeds are from 0 to {2**32 - 1}")
    require(
        not args.seeds or (args.num_seeds, args.start_seed) == (3, 1),
        "--seeds takes the place of --num-seeds and --start-seed; drop those",
    )
    args.slurm = args.slurm or args.slurm_partition is not None
    least = {"num_seeds": 1, "start_seed": 0, "workers": 0}
    least |= {"slurm_minutes": 3, "slurm_cpus": 1, "slurm_gpus": 0, "slurm_mem_gb": 1}
    for name, low in least.items():
        value = getattr(args, name)
        require(value is None or value >= low, f"{cli.flag(name)} must be {low} or more, not {value}")
    return args


def plan(args: argparse.Namespace) -> list[Job]:
    """Seed by seed, so that an unfinished sweep covers every variant and game."""
    try:
        command = tuple(shlex.split(args.command))
    except ValueError as error:
        raise UsageError(f"--command cannot be split into words ({error}); check its quotes") from None
    require(command, "--command is empty; give one such as 'python dqn_atari.py'")
    axes = _command.axes(args.grid, command)
    env_ids = dict.fromkeys(env_id for name in args.env_ids for env_id in SUITES.get(name.lower(), [name]))
    seeds: Sequence[int] = range(args.start_seed, args.start_seed + args.num_seeds)
    require(seeds[-1] < 2**32, f"seeds end at {2**32 - 1}; lower --start-seed or --num-seeds")
    seeds = list(dict.fromkeys(args.seeds)) if getattr(args, "seeds", None) else seeds
    require(
        len(seeds) * len(env_ids) * _command.size(axes) <= _MOST_RUNS,
        f"a sweep has at most {_MOST_RUNS:,} runs; lower --num-seeds, or shorten --grid",
    )
    commands = {variant: command + _command.words(variant) for variant in _command.variants(axes)}
    jobs = [
        Job(words, env_id, seed, args.out, variant)
        for seed in seeds
        for env_id in env_ids
        for variant, words in commands.items()
    ]
    require(len({job.name for job in jobs}) == len(jobs), "--env-ids has two ids that would share a folder; drop one")
    return jobs


def write_manifest(jobs: list[Job], out: Path) -> None:
    """List every run that was ever planned in `out`, so that a report can name the missing ones."""
    files.require_writable(out, "--out")
    manifest = sweeps.read_manifest(out)
    manifest.update(format_version=1, command=shlex.join(jobs[0].base_command))
    for job in jobs:
        manifest["runs"][job.name] = {"env_id": job.env_id, "seed": job.seed, "variant": dict(job.variant)}
        job.log.parent.mkdir(parents=True, exist_ok=True)
    if code := jobs[0].code:
        manifest["code"][code.script.name] = os.path.relpath(code.copy, out.resolve())
    files.write_json(out / sweeps.MANIFEST, manifest)


def visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    return (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")[:count]


def _ranks(command: Sequence[str], gpus: int, cores: int) -> int:
    """How many processes torchrun makes of a worker's `command`."""
    match = re.search(r"--nproc[-_]per[-_]node[ =](\w+)", " ".join(command))
    if match and match[1].isdecimal():
        return max(1, int(match[1]))
    return 1 if not match else gpus if gpus and match[1] != "cpu" else cores


def divide(workers: int, cores: list[int], usable: int, gpus: list[str], command: Sequence[str] = ()) -> list[Worker]:
    """Give each worker cores of its own, and its share of the GPUs. `usable` is the cores' quota.

    The ranks of a `command` share its worker's cores. A number of threads that the user has exported stays.
    """
    shares = []
    for i in range(workers):
        own_cores = cores[i * len(cores) // workers : (i + 1) * len(cores) // workers]
        own_gpus = gpus[i % len(gpus) :: workers] if gpus else []
        threads = min(len(own_cores), usable // workers) // _ranks(command, len(own_gpus), len(cores))
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
        variables = {} if any(map(os.environ.get, names)) else dict.fromkeys(names, str(max(1, threads)))
        if own_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)
        if gpus and (neighbours := len(range(i % len(gpus), workers, len(gpus)))) > 1:
            variables[machine.GPU_WORKERS] = str(neighbours)
        shares.append((variables, own_cores))
    return shares


def run_locally(jobs: list[Job], workers: list[Worker]) -> list[Job]:
    """Run `jobs`, and return those that failed."""
    alive = [job for job in jobs if job._is_running()]  # as when the sweep that started them was killed
    waiting, idle, failed = deque(job for job in jobs if job not in alive), list(workers), []
    for job in alive:
        print(f"{job.name} is still running from an earlier start; waiting for it. Log: {job.log}", flush=True)
    running: dict[subprocess.Popen[bytes], tuple[Job, Worker]] = {}
    last_status = time.monotonic()
    with signals.deferred():
        try:
            while (waiting or running or alive) and not signals.received():
                for job in [job for job in alive if not job._is_running()]:
                    alive.remove(job)
                    waiting.appendleft(job)  # its command finds it finished, or continues it
                while waiting and len(idle) > len(alive):
                    job, worker = waiting.popleft(), idle.pop(0)
                    running[job.start(*worker)] = job, worker
                    print(f"started {job.name}; log: {job.log}", flush=True)
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    job, worker = running.pop(process)
                    idle.append(worker)
                    job._note_exit(process.returncode)
                    if process.returncode:
                        failed.append(job)
                    outcome = f"FAILED with exit code {process.returncode}:" if process.returncode else "finished"
                    ended = len(jobs) - len(waiting) - len(running) - len(alive)
                    print(f"[{ended}/{len(jobs)}] {outcome} {job.name}", flush=True)
                if time.monotonic() - last_status > STATUS_SECONDS:
                    last_status = time.monotonic()
                    for job, _ in running.values():
                        print(f"  {job.name}: {job.last_line()}", flush=True)
        finally:
            for process in running:
                os.killpg(process.pid, signal.SIGTERM)
            if running:
                print(f"Waiting for {len(running)} runs to checkpoint.", flush=True)
            for process, (job, _) in running.items():
                sweeps.note_exit(job.log, process.wait())
        if number := signals.received():
            for job in alive:
                print(f"{job.name} is left running, since this sweep did not start it.")
            if failed:
                print(describe_failures(failed))
            print("Stopped. The same command continues the sweep.")
            raise Stopped(number)
    return failed


def describe_failures(failed: list[Job]) -> str:
    lines = (f"  {job.name} ({job.log}): {sweeps.failure(job.log) or job.last_line()}" for job in failed)
    return "\n".join([f"{len(failed)} failed:", *lines])


def _checked(jobs: list[Job], code: _command.Code, on_slurm: bool) -> float:
    """Returns the bytes that the largest run needs."""
    if not _check.can_check(code):
        print(f"{code.script.name} does not call cli.main, so its flags go unchecked.")
        return 0
    print(f"Checking the flags of {len(jobs)} runs.", flush=True)
    return _check.require_runnable(jobs, code, _ranks(jobs[0].command, 1, 1), is_here=not on_slurm)


def _prepared(jobs: list[Job], args: argparse.Namespace) -> tuple[list[Job], float]:
    """Refuse what cannot run, then record the sweep and its code. Return the jobs that are left, and one's bytes."""
    command, needed = jobs[0].command, 0.0
    require(
        args.slurm or shutil.which(command[0], path=search_path()), f"--command: there is no program {command[0]!r}"
    )
    require(not args.slurm or shutil.which("sbatch"), "--slurm needs sbatch; run this on the cluster's login node")
    files.require_writable(args.out, "--out")
    left, code = [job for job in jobs if not job.is_done()], _command.find(command)
    if code and len({tuple(job.command[code.start : code.end]) for job in jobs}) > 1:
        code = None  # as with a script for each {env_id}
    if code:
        sources = _command.choose(code, dict.fromkeys(job.env_id for job in jobs), args.out, args.code)
    if not left:
        code = None
    elif code is None:
        print("--command runs no one Python file, so its flags go unchecked and its code is not frozen.")
    else:
        if not args.no_check:
            with tempfile.TemporaryDirectory() as folder:  # nothing is written to --out before the check has passed
                is_edited = args.code == "kept"
                needed = _checked(left, _command.keep(code, sources, Path(folder)) if is_edited else code, args.slurm)
        code = _command.keep(code, sources, args.out / sweeps.LOGS / "code")
    for job in set(jobs) - set(left):  # another command may have failed in its folder since
        sweeps.note_exit(job.log, None)
    write_manifest([dataclasses.replace(job, code=code) for job in jobs], args.out)
    return [dataclasses.replace(job, code=code) for job in left], needed


def sweep(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    jobs = plan(args)
    if args.workers == 0:
        print("\n".join(shlex.join(job.command) for job in jobs))
        return
    left, needed = _prepared(jobs, args)
    out = shlex.quote(str(args.out))
    print(f"{len(jobs)} runs, {len(jobs) - len(left)} already finished.")
    print(f"Status: python -m cleanrl_utils.status {out}", flush=True)
    if left and args.slurm:
        from cleanrl_utils.benchmark import slurm

        failed = slurm.submit(left, args)
    elif left:
        gpus = visible_gpus()
        wanted = min(args.workers or max(1, len(gpus)), len(left))
        if wanted > machine.cores():
            print(f"Using {machine.cores()} workers, one per core.")
            wanted = machine.cores()
        if wanted * needed > machine.memory_limit():
            wanted = int(machine.memory_limit() // needed)
            print(f"Memory allows {wanted} at once, since a run may need {needed / 1e9:.1f} GB. --no-check lifts that.")
        workers = divide(wanted, machine.core_ids(), machine.cores(), gpus, left[0].base_command)
        for job in left:
            sweeps.note_exit(job.log, None)
        with sweeps.queued(args.out / sweeps.LOGS, (job.name for job in left)):
            failed = run_locally(left, workers)
    if left and failed:
        raise RunError(describe_failures(failed))
    print(f"Report: python -m cleanrl_utils.report {out} --out reports")
