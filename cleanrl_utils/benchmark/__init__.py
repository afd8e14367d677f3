"""Run a command over variants x environments x seeds, here or on Slurm. Run it again to finish what is left.

    python -m cleanrl_utils.benchmark --env-ids atari-5 --command "python dqn_atari.py" --workers 2 --out runs/dqn

`sweep` has the steps. This file turns the flags into jobs, `script.py` freezes and checks the script, and `jobs.py`
runs them. `storage/sweeps.py` describes the files that a sweep leaves.
"""

import argparse
import importlib.util
import itertools
import math
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from cleanrl_utils import cli
from cleanrl_utils.benchmark import script as scripts
from cleanrl_utils.benchmark.jobs import (
    Job,
    Worker,
    describe_failures,
    divide_machine,
    environment,
    ranks,
    run_here,
    run_on_slurm,
)
from cleanrl_utils.config import flag
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.scores import SUITES
from cleanrl_utils.storage import sweeps
from cleanrl_utils.system import console, files, machine

MAX_RUNS = 100_000
SET_BY_SWEEP = {"env_id", "gym_id", "seed", "run_dir", "resume"}
# CleanRL's sweep has these. For each: the values that ask for what happens here anyway, and the advice for any other.
CLEANRL_FLAGS = {
    "auto_tag": (cli.FALSE, "each run records its git commit in config.json; for wandb tags, export WANDB_TAGS"),
    "slurm_ntasks": (["1"], "a job is one task; for several GPUs, put torchrun in --command and set --slurm-gpus"),
    "slurm_nodes": (["1"], "a job has one node; --workers limits how many jobs run at once"),
    "slurm_total_cpus": ([], "give the cores of each job as --slurm-cpus"),
    "slurm_template_path": ([], "use --slurm or --slurm-partition, and the other --slurm flags in --help"),
}


def at_least(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"must be from {low} to 4294967295, not {text}")
        return int(text)

    return integer


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = console.Parser(prog="python -m cleanrl_utils.benchmark", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--env-ids", nargs="+", required=True, help=f"environments, or the suites {', '.join(SUITES)}")
    add("--command", required=True, help="the training command, in which {seed} and {env_id} are filled in")
    add("--grid", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help="run every combination of these")
    add("--num-seeds", type=at_least(1), default=3, help="seeds per environment (default: 3)")
    add("--start-seed", type=at_least(0), default=1, help="the first seed (default: 1)")
    add("--seeds", type=at_least(0), nargs="+", help="these seeds, in place of --num-seeds and --start-seed")
    add("--workers", type=at_least(0), help="runs at once; 0 prints the commands (default: one per GPU; all on Slurm)")
    add("--out", type=console.path, default="runs/sweep", help="the folder for runs and logs (default: runs/sweep)")
    add("--code", choices=["kept", "new"], help="which version goes on, if the code was edited since the sweep began")
    add("--no-check", action="store_true", help="do not have the script check each run's flags first")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit a job array; implied by --slurm-partition")
    add("--slurm-partition", help="the partition (default: the cluster's)")
    add("--slurm-account", help="the account to charge")
    add("--slurm-minutes", type=at_least(3), default=720, help="time limit, after which a job requeues (default: 720)")
    add("--slurm-cpus", type=at_least(1), default=8, help="cores per job (default: 8)")
    add("--slurm-gpus", "--slurm-gpus-per-task", type=at_least(0), default=1, help="GPUs per job (default: 1)")
    add("--slurm-mem-gb", type=at_least(1), default=16, help="memory per job (default: 16)")
    add("--slurm-wait", action="store_true", help="wait for the jobs, and report their failures")
    add("--no-auto-tag", action="store_true", help=argparse.SUPPRESS)
    for name in CLEANRL_FLAGS:
        add(flag(name), nargs="?", const="", type=str.lower, help=argparse.SUPPRESS)

    args = parser.parse(argv)
    for name, (harmless, advice) in CLEANRL_FLAGS.items():
        require(getattr(args, name) in (None, *harmless), f"CleanRL's {flag(name)} is not needed here: {advice}")
    require(
        not args.seeds or (args.num_seeds, args.start_seed) == (3, 1),
        "--seeds takes the place of --num-seeds and --start-seed; drop those",
    )
    args.slurm = args.slurm or args.slurm_partition is not None
    return args


def parse_grid(grid: list[str], command: list[str]) -> dict[str, list[str]]:
    """The values of each flag in `grid`. No flag may be set twice, by the command, the grid or the sweep itself."""
    given = set()
    for word, following in itertools.pairwise([*command, ""]):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            require(
                name not in SET_BY_SWEEP or (value or following) == f"{{{name}}}",
                f"--command must not set {flag(name)}; the sweep chooses each run's environment, seed and folder",
            )
            given |= {name, name.removeprefix("no_")}

    axes = {}
    for word in grid:
        name, _, listed = word.partition("=")
        name, values = name.replace("-", "_"), [value.strip() for value in listed.split(",")]
        require(
            name.isidentifier() and all(values),
            f"--grid takes FLAG=VALUE,VALUE with no spaces, such as learning-rate=1e-4,3e-4, not {word!r}",
        )
        require(name not in SET_BY_SWEEP, f"--grid cannot vary {flag(name)}; use --env-ids, --num-seeds and --out")
        require(name not in given, f"{flag(name)} is set twice; give it once, in --grid or in --command")
        given.add(name)
        axes[name] = values
    return axes


def plan(args: argparse.Namespace) -> list[Job]:
    """The jobs go seed by seed, so that an unfinished sweep covers every variant and environment."""
    try:
        command = shlex.split(args.command)
    except ValueError as error:
        raise UsageError(f"--command cannot be split into words ({error}); check its quotes") from None
    require(command, "--command is empty; give one such as 'python dqn_atari.py'")
    grid = parse_grid(args.grid, command)
    env_ids = dict.fromkeys(env_id for name in args.env_ids for env_id in SUITES.get(name.lower(), [name]))
    seeds = dict.fromkeys(args.seeds) if args.seeds else range(args.start_seed, args.start_seed + args.num_seeds)
    axes: list[Any] = [seeds, env_ids, *grid.values()]
    require(
        math.prod(map(len, axes)) <= MAX_RUNS,
        f"a sweep has at most {MAX_RUNS:,} runs; lower --num-seeds, or shorten --grid",
    )

    jobs: dict[str, Job] = {}
    for seed, env_id, *values in itertools.product(*axes):
        variant = dict(sorted(zip(grid, values, strict=True)))  # the same folder, in whatever order they are typed
        template = list(command)
        for name, value in variant.items():
            template += [f"{flag(name)}={value}"] if value.startswith("-") else [flag(name), value]
        job = Job(template, env_id, seed, variant, args.out)
        require(job.name not in jobs, f"two runs would share the folder {job.name}; check --env-ids and --grid")
        jobs[job.name] = job
    return list(jobs.values())


def check_launch(args: argparse.Namespace, program: str) -> None:
    files.require_writable(args.out, "--out")
    if args.slurm:
        require(shutil.which("sbatch"), "--slurm needs sbatch; run this on the cluster's login node")
        require(importlib.util.find_spec("submitit"), "--slurm needs submitit; run `pip install submitit`")
    else:
        require(shutil.which(program, path=environment()["PATH"]), f"--command: there is no program {program!r}")


def prepare_script(jobs: list[Job], remaining: list[Job], args: argparse.Namespace) -> float:
    """Check and freeze the jobs' script. Returns the bytes of memory that a run needs, or 0 if that is unknown."""
    script = scripts.find(jobs[0].template)
    if not script:
        print("--command runs no one Python file, so its flags go unchecked and its code is not frozen.")
        return 0
    sources = scripts.choose_version(script, dict.fromkeys(job.env_id for job in jobs), args.out, args.code)
    if args.code == "kept":  # it is the copy that must pass the check
        script.freeze(sources, args.out)
    run_bytes = 0.0
    if remaining and not args.no_check:
        variables = environment()
        if (count := ranks(jobs[0].template, 1, 1)) > 1:  # the script checks its flags as torchrun's first rank
            variables.update(RANK="0", WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        run_bytes = scripts.check(script, {job.name: job.command for job in remaining}, variables, args.slurm)
    script.freeze(sources, args.out)
    for job in jobs:
        job.script = script
    return run_bytes


def write_manifest(jobs: list[Job], out: Path) -> None:
    """Add `jobs` to those that were ever planned in `out`, so that a report can list the missing ones."""
    manifest = sweeps.read_manifest(out)
    manifest["command"] = shlex.join(jobs[0].template)
    if (script := jobs[0].script) and script.copy:
        manifest["code"][script.path.name] = os.path.relpath(script.copy, out.resolve())
    for job in jobs:
        manifest["runs"][job.name] = {"env_id": job.env_id, "seed": job.seed, "variant": job.variant}
        job.log.path.parent.mkdir(parents=True, exist_ok=True)
        job.log.path.with_suffix(".exit").unlink(missing_ok=True)  # it is finished, or about to start again
    files.write_json(out / sweeps.MANIFEST, manifest)


def local_workers(jobs: list[Job], wanted: int | None, run_bytes: float) -> list[Worker]:
    """As many workers as --workers asks for, or one per GPU, within this machine's cores and memory."""
    gpu_count = torch.cuda.device_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpu_count)))).split(",")[:gpu_count]
    count = min(wanted or gpu_count or 1, len(jobs))
    if count > machine.cores():
        count = machine.cores()
        print(f"Using {count} workers, one per core.")
    if count * run_bytes > machine.memory_limit():
        count = max(1, int(machine.memory_limit() / run_bytes))
        print(f"Memory allows {count} at once, since a run may need {run_bytes / 1e9:.1f} GB. --no-check lifts that.")
    return divide_machine(count, gpus, jobs[0].template)


def sweep(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    jobs = plan(args)
    if args.workers == 0:
        for job in jobs:
            print(shlex.join(job.command))
        return
    check_launch(args, jobs[0].command[0])
    remaining = [job for job in jobs if not job.is_done()]
    run_bytes = prepare_script(jobs, remaining, args)
    write_manifest(jobs, args.out)

    out = shlex.quote(str(args.out))
    print(f"Runs already finished: {len(jobs) - len(remaining)} of {len(jobs)}.")
    print(f"Status: python -m cleanrl_utils.status {out}", flush=True)
    if remaining:
        if args.slurm:
            failed = run_on_slurm(remaining, args)
        else:
            failed = run_here(remaining, local_workers(remaining, args.workers, run_bytes))
        if failed:
            raise RunError(describe_failures(failed))
    print(f"Report: python -m cleanrl_utils.report {out} --out reports")
