"""`status` tells what became of each run, and changes nothing."""

import os
import re
import signal
import tarfile
import threading
import time
from pathlib import Path

import pytest
from helpers import DATA, contents, python, stop_at, summary, train
from studies import EVENTS, drawn, table, write_run

from cleanrl_utils import benchmark, status
from cleanrl_utils.errors import RunError, Stopped, UsageError
from cleanrl_utils.system import files

pytestmark = pytest.mark.quick


def states(capsys, folder="runs"):
    """Each run's cells, by the last part of its path."""
    capsys.readouterr()
    status.main([folder])
    rows = [re.split("  +", line) for line in capsys.readouterr().out.splitlines() if line.startswith("runs/")]
    return {Path(row[0]).name: row[1:] for row in rows}


def planned(*games):
    flags = ["--env-ids", *games, "--command", "x", "--num-seeds", "1", "--out", "runs", "--grid", "a=1"]
    benchmark.write_manifest(jobs := benchmark.plan(benchmark.parse(flags)), Path("runs"))
    return jobs


def unfinished(name, **options):
    (folder := write_run(name, **options)).joinpath("summary.json").unlink()
    return folder


def test_steps_return_speed_and_time_left(capsys):
    write_run("done", episodes=[(10, 1), (1000, 4)])
    episodes = [(step, step) for step in range(1, 302)]
    events = [(100, {"charts/SPS": 1}), *((400, {"charts/SPS": speed}) for speed in (10, 10, 40, 40, 16))]
    live = unfinished("live", episodes=episodes, events=events, total_timesteps=64_400)
    with (live / ".lock").open("w") as lock:
        files.lock(lock)
        before = contents("runs"), [path.stat().st_mtime_ns for path in Path("runs").rglob("*")]
        found = states(capsys)
    assert found["done"] == ["finished", "1,000", "1,000", "2.50", "100", "-"]
    assert found["live"] == ["running", "400", "64,400", "251.50", "16", "1:06:40"]
    assert before == (contents("runs"), [path.stat().st_mtime_ns for path in Path("runs").rglob("*")])


def test_a_live_sweep_s_runs_are_running_queued_and_failed(capsys):
    Path("toy.py").write_text(
        "import os, sys, time\n"
        "if 'bad' in sys.argv: print('step 1'), 1 / 0\n"
        "if 'killed' in sys.argv: os.kill(os.getpid(), 9)\n"
        "open('started', 'w')\n"
        "while not os.path.exists('go'): time.sleep(0.02)"
    )
    flags = ["--env-ids", "bad", "killed", "slow", "next", "--command", "python toy.py", "--num-seeds", "1"]

    def sweep():
        with pytest.raises(RunError, match="2 failed"):
            benchmark.sweep([*flags, "--workers", "1", "--out", "runs"])

    (thread := threading.Thread(target=sweep)).start()
    try:
        while thread.is_alive() and not Path("started").exists():
            time.sleep(0.02)
        found = {name: (row[0], row[-1]) for name, row in states(capsys).items()}
    finally:
        Path("go").touch()
        thread.join()
    assert found.pop("killed__seed1")[1].startswith(f"killed by signal {signal.SIGKILL:d}")
    assert found == {
        "bad__seed1": ("failed", "ZeroDivisionError: division by zero; log: runs/logs/bad__seed1.log"),
        "slow__seed1": ("running", "-"),
        "next__seed1": ("queued", "-"),
    }


@pytest.mark.parametrize(
    ("log", "code", "state", "note"),
    [
        ("Stopped. The checkpoint is at step 5", None, "stopped", ""),
        ("Stopped. The checkpoint is at step 5\nSignalException: got signal 15", 1, "stopped", ""),
        ("KeyboardInterrupt", 130, "stopped", ""),
        ("error: old\n$ python x.py --run-dir y\nstep 5", None, "failed", "it ended without a message"),
        ("error: loss is nan\nLower the learning rate.", 1, "failed", "error: loss is nan; log: runs/logs/a=1/"),
        ("[rank1]: KeyError: 'a'\ntorch.errors.ChildFailedError:\n=====", 1, "failed", "KeyError: 'a'; log"),
        ("Bus error", 135, "failed", "exit code 135 after: Bus error"),
    ],
)
def test_a_run_that_is_over_is_judged_by_its_log(log, code, state, note, capsys):
    (job,) = planned("a")
    unfinished(job.name)
    job.log.path.write_text(f"$ python x.py --run-dir y\n{log}\n")
    job.log.write_note("exit", "" if code is None else str(code))
    for folder in ("runs", str(job.run_dir)):
        (row,) = states(capsys, folder).values()
        assert row[0] == state and "".join(row[6:]).startswith(note) and bool(note) == (len(row) > 6)


def test_a_dead_sweep_has_no_queue_and_a_run_resumed_by_hand_no_log(capsys):
    waiting, resumed = planned("waiting", "resumed")
    Path("runs/logs/host-1.queue").write_text(f"{waiting.name}\n{resumed.name}\n")
    resumed.log.path.write_text("error: old")
    unfinished(resumed.name).joinpath(EVENTS.replace("1000000000", "9000000000")).touch()
    resumed.log.write_note("exit", "1")
    found = states(capsys)
    resumed.run_dir.joinpath("summary.json").write_text('{"global_step": 1, "wall_time": 1}')
    assert states(capsys)["resumed__seed1"][0] == "finished"
    assert found["waiting__seed1"][-1].startswith("no sweep is running") and found["resumed__seed1"][0] == "stopped"


@pytest.mark.parametrize(
    ("noted", "state", "note"),
    [("stopped", "stopped", ""), ("running", "failed", "without a message"), ("failed: a: b", "failed", "a: b")],
)
def test_a_run_outside_a_sweep_is_judged_by_its_own_note(noted, state, note, capsys):
    unfinished("a").joinpath(".lock").write_text(noted)
    assert (row := states(capsys)["a"])[0] == state and note in row[-1]


def test_a_real_run_notes_how_it_ended(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(36, patch)
        train("ppo", "runs/stopped")
    with pytest.raises(RunError):
        train("ppo", "runs/diverged", learning_rate=1e30)
    found = states(capsys)
    assert found["stopped"][0] == "stopped" and len(found["stopped"]) == 6
    assert found["diverged"][0] == "failed" and "nan" in found["diverged"][-1]


def test_slurm_is_asked_about_its_jobs(monkeypatch, capsys):
    for number, job in enumerate(planned("pending", "running", "gone")):
        job.log.write_note("job", f"7_{number}")
    Path("squeue").write_text("#!/bin/sh\necho '7_0 PENDING'; echo '7_1 RUNNING'")
    Path("squeue").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    assert [row[0] for row in states(capsys).values()] == ["queued", "running", "failed"]
    Path("squeue").unlink()
    assert [row[-1] for row in states(capsys).values()] == [f"Slurm job 7_{number}" for number in range(3)]


def test_a_damaged_run_is_named_and_the_rest_are_shown(capsys):
    with pytest.raises(UsageError, match="no runs under"):
        status.main(["."])
    write_run("good"), write_run("bad").joinpath("config.json").write_text("{")
    found = states(capsys)
    assert "runs/bad/config.json is damaged" in found["bad"][-1] and found["good"][:2] == ["finished", "1,000"]


@pytest.mark.parametrize("version", [1, 2])
def test_released_runs_have_a_status_and_a_score(version, capsys, monkeypatch):
    with tarfile.open(DATA / f"runs_v{version}.tar.xz") as archive:
        archive.extractall("runs", filter="data")
    assert states(capsys)["dqn"][:3] == ["finished", "160", "160"]
    drawn(monkeypatch)
    assert "noop_max 30" in Path("reports/report.md").read_text()
    assert float(table("scores.csv")[1]["evaluation"]) == summary("runs/ppo")["evaluation"]["mean_return"]


def test_it_imports_no_large_library():
    output = python("-X", "importtime", "-m", "cleanrl_utils.status", write_run("a"), fresh=True)
    assert "1 finished" in output and not re.search(r"\| +(torch|pyarrow|matplotlib|gymnasium|pandas)$", output, re.M)
