"""Grids, the check before the first run, and edits of the script while a sweep runs."""

import contextlib
import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import SCRIPTS, environment
from studies import write_run

from cleanrl_utils import benchmark
from cleanrl_utils.benchmark import jobs as launching
from cleanrl_utils.benchmark import script
from cleanrl_utils.errors import RunError, UsageError
from cleanrl_utils.storage import models, sweeps

# Leaves what a run does, with the version of the module beside it as its result.
TOY = """
import contextlib
import json, os, pathlib, shutil, sys
import beside
folder = pathlib.Path(sys.argv[-1])
folder.mkdir(parents=True, exist_ok=True)
shutil.copy(__file__, folder), shutil.copy(beside.__file__, folder)
(folder / "config.json").write_text("{}")
exec(os.environ.get("ALSO", ""))
(folder / "summary.json").write_text(json.dumps([beside.VERSION, *sys.argv[1:-2]]))
"""


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # an edit within a second would go unseen
    Path("toy.py").write_text(TOY)
    Path("beside.py").write_text("VERSION = 1")


def sweep(*flags, command="python toy.py"):
    benchmark.sweep(["--env-ids", "Pong", "--num-seeds", "1", "--command", command, "--out", "o", *flags])
    return {str(p.parent.relative_to("o")): json.loads(p.read_text()) for p in sorted(Path("o").rglob("summary.json"))}


def plan(*flags, command="python x.py"):
    return benchmark.plan(benchmark.parse(["--num-seeds", "1", "--command", command, "--out", "runs", *flags]))


def test_a_grid_runs_every_combination_and_continues(toy, monkeypatch, capsys):
    monkeypatch.setenv("ALSO", "assert sys.argv[1:5] != ['--a-b', '2', '--c', 'y'], 'no luck'")
    with pytest.raises(RunError, match=r"1 failed:\n  a-b=2,c=y/Pong__seed1 .*: AssertionError: no luck"):
        sweep("--grid", "c=x,y", "a-b=1,2")
    monkeypatch.delenv("ALSO")
    results = sweep("--grid", "a_b=2,1", "--grid", "c=x,y")
    assert "already finished: 3 of 4." in capsys.readouterr().out
    assert results == {
        f"a-b={a},c={c}/Pong__seed1": [1, "--a-b", a, "--c", c, "--env-id", "Pong", "--seed", "1"]
        for a in "12"
        for c in "xy"
    }


def test_values_stay_text_and_only_two_names_are_filled_in():
    command = "python x.py --seed {seed} --note '{env_id} {seed}{other} {{}}'"
    jobs = plan("--env-ids", "a{seed}", "--grid", "m=../{seed},..;{seed},-1", command=command)
    assert jobs[0].command[2:8] == ["--seed", "1", "--note", "a{seed} 1{other} {{}}", "--m", "../1"]
    assert jobs[2].command[6] == "--m=-1" and len({job.run_dir for job in jobs}) == 3
    assert {job.run_dir.resolve().parents[1] for job in jobs} == {Path("runs").resolve()}


def test_another_sweep_s_folders_can_be_named():
    (job,) = plan("--env-ids", "ALE/Pong-v5", command="python x.py --load-model runs/{env_id}__seed{seed} --n {env_id}")
    assert job.command[3] == str(job.run_dir) and job.command[5] == "ALE/Pong-v5"


def test_an_edit_while_a_sweep_runs_changes_none_of_its_runs(toy, monkeypatch, capsys):
    def versions(*flags):
        return [result[0] for result in sweep(*flags).values()]

    monkeypatch.setenv("ALSO", "pathlib.Path('beside.py').write_text('VERSION = 2')")
    assert versions("--num-seeds", "2") == [1, 1] and "has been edited" in capsys.readouterr().out
    for seeds in "23":  # finished or not
        with pytest.raises(UsageError, match="--code kept"):
            versions("--num-seeds", seeds)
    assert versions("--num-seeds", "3", "--code", "kept") == [1, 1, 1]
    assert versions("--num-seeds", "4", "--code", "new") == [1, 1, 1, 2]
    Path("beside.py").write_text("VERSION = 2  # a comment is no change")
    assert versions("--num-seeds", "5") == [1, 1, 1, 2, 2]


def test_a_released_sweep_continues_with_its_runs_own_code(toy):
    sweep()
    runs = {"Pong__seed1": {"env_id": "Pong", "seed": 1}}
    Path("o/sweep.json").write_text(json.dumps({"format_version": 1, "command": "python toy.py", "runs": runs}))
    Path("o/logs/Pong__seed1.exit").unlink()
    Path("beside.py").write_text("VERSION = 2")
    assert [result[0] for result in sweep("--num-seeds", "2", "--code", "kept").values()] == [1, 1]
    assert Path("o/logs/Pong__seed1.log").read_text().count("$ python") == 1


@pytest.mark.parametrize(
    ("command", "with_copy"),
    [
        ("python -u toy.py --a b.py", "python -u COPY --a b.py"),
        ("python -m toy --a", "python COPY --a"),
        ("uv run toy.py", "uv run COPY"),
        ("python -m torch.distributed.run --standalone toy.py", "python -m torch.distributed.run --standalone COPY"),
        ("dqn-atari --a", "python COPY --a"),
        ("bash run.sh --config toy.py", None),
        ("python -m json.tool toy.py", None),
    ],
)
def test_the_script_is_found_in_a_command(command, with_copy, toy, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # as `python -m` does
    found = script.find(words := command.split())
    assert (found and shlex.join([*(words[: found.start] or ["python"]), "COPY", *words[found.end :]])) == with_copy


@pytest.mark.usefixtures("relayed")
def test_a_bad_game_is_refused_before_anything_is_made(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    command = shlex.join([sys.executable, SCRIPTS["ppo"].__file__])
    with pytest.raises(UsageError, match="no run was started"):
        sweep("--env-ids", "starpilot", "mase", "--grid", "gae=true,false", command=command + " --num-envs 2")
    assert re.search(r"gae=true/mase__seed1: .* did you mean maze\?", capfd.readouterr().err) and not Path("o").exists()


def test_a_sweep_passes_on_its_script_s_warning_and_starts_no_more_runs_than_memory_holds(monkeypatch, capfd):
    Path("toy.py").write_text("""
import dataclasses, types
from cleanrl_utils import checks, cli
Args = dataclasses.make_dataclass("Args", [("env_id", str, ""), ("seed", int, 1), ("run_dir", str, "")])
Args.__module__ = __name__
check = lambda args: checks.fits_in_memory({"--buffer-size": 1e8})
Accelerator = lambda args: types.SimpleNamespace(notes=["A remark.", "warning: the GPU is unusable."])
if __name__ == "__main__":
    cli.main(Args, lambda args: None)""")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setattr(benchmark.machine, "cores", lambda: 4)
    monkeypatch.setattr(benchmark.machine, "memory_limit", lambda: 2e9)
    monkeypatch.setattr(benchmark, "run_here", lambda jobs, workers: print(len(workers), "workers"))
    sweep("--num-seeds", "4", "--workers", "4")
    said = capfd.readouterr()
    assert "a run may need 0.6 GB" in said.out and "3 workers" in said.out
    assert said.err == "warning: the GPU is unusable.\n"


@pytest.mark.parametrize("names", ["", "from ppo import Args, train"])
@pytest.mark.usefixtures("relayed")
def test_a_script_that_wraps_another_is_checked_if_it_shows_its_args(names, monkeypatch, capfd):
    main = "if __name__ == '__main__':\n    cli.main(ppo.Args, ppo.train)"
    Path("toy.py").write_text(f"import ppo\nfrom cleanrl_utils import cli\n{names}\n{main}")
    monkeypatch.setattr(benchmark, "run_here", lambda jobs, workers: [])
    with pytest.raises(UsageError) if names else contextlib.nullcontext():
        sweep(command=f"env PYTHONPATH={shlex.quote(environment()['PYTHONPATH'])} python toy.py --gamma 2")
    assert ("--gamma must be" if names else "go unchecked") in capfd.readouterr().err


def test_a_script_that_cannot_start_is_refused(capfd):
    Path("toy.py").write_text("import nonesuch\ncli.main(Args, train)")
    with pytest.raises(UsageError, match="failed its check; --no-check"):
        sweep()
    assert "No module named 'nonesuch'" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--grid", "lerning-rate=1"], "did you mean --learning-rate"),
        (["--grid", "gamma=0.9,1.1"], "gamma=1.1/maze__seed1: --gamma must be from 0 to 1"),
        (["--grid", "distribution-mode=easy,memory"], "distribution-mode=memory/bigfish__seed1"),
        (["--grid", "load-model={env_id}.model"], "there is no model file at .*bigfish.model"),
        (["--grid", "load-model=maze.model"], "trained on another environment, maze"),
        (["--grid", "load-model=."], "not a finished run"),
        ([], r"bigfish__seed1 holds a run with other flags: --gamma 0.999 \(saved: 0.5\)"),
    ],
)
def test_every_run_s_flags_are_checked(flags, cause):
    models.save(Path("maze.model"), torch.nn.Linear(1, 1), "ppo", {"env_id": "maze"})
    write_run("bigfish__seed1", env_id="bigfish", gamma=0.5, num_envs=2)
    jobs = plan("--env-ids", "maze", "bigfish", *flags, command="python x.py --num-envs 2")
    runs = {job.name: job.command[2:] for job in jobs}
    with pytest.raises(UsageError, match=cause):
        script.check_runs(SCRIPTS["ppo"], runs, on_slurm=False)


def test_another_script_s_folder_is_refused():
    write_run("maze__seed1", env_id="maze", code=("x.py", "a = 1"))
    runs = {job.name: job.command[2:] for job in plan("--env-ids", "maze")}
    with pytest.raises(UsageError, match=r"trained by x\.py"):
        script.check_runs(SCRIPTS["ppo"], runs, on_slurm=False)


def test_a_large_grid_goes_to_slurm_in_arrays_that_it_accepts(monkeypatch):
    import submitit

    arrays, settings = [], {}

    def map_array(task, jobs, folders):
        arrays.append(jobs)
        return [SimpleNamespace(job_id=f"{len(arrays)}_{number}") for number in range(len(jobs))]

    executor = SimpleNamespace(update_parameters=settings.update, map_array=map_array)
    monkeypatch.setattr(submitit, "AutoExecutor", lambda *args, **options: executor)
    monkeypatch.setattr(sweeps, "slurm_queue", lambda: {"1_0": "RUNNING", "2_25": "PENDING"})
    flags = ["--env-ids", "atari-57-sticky", "--grid", "a=1,2,3,4,5,6", "--command", "x", "--workers", "10"]
    args = benchmark.parse(flags)
    benchmark.write_manifest(jobs := benchmark.plan(args), args.out)
    launching.run_on_slurm(jobs, args)
    assert arrays == [jobs[:1000], jobs[1000:]] and len(jobs) == 1026 and settings["slurm_array_parallelism"] == 5
    launching.run_on_slurm(jobs, args)
    assert arrays[2] + arrays[3] == jobs[1:-1] and jobs[0].env_id == "ALE/Alien-v5"
