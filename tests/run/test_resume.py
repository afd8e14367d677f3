"""Stopping, killing and continuing real runs of every script."""

import errno
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    DATA,
    EVERY_SCRIPT,
    SCRIPTS,
    assert_steps_never_go_back,
    contents,
    cue_games,
    episodes,
    finish,
    python,
    same,
    scalars,
    start,
    state,
    stop_at,
    summary,
    train,
    updates,
    wait_until,
    weights,
    words,
)

from benchmarks.scripts import flags_of
from cleanrl_utils import cli, enjoy, seeding
from cleanrl_utils.errors import RunError, Stopped, UsageError
from cleanrl_utils.ring import Ring
from cleanrl_utils.run import Run
from cleanrl_utils.storage import checkpoint, serialization

BOTH = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
LONGER = {algorithm: flags_of(script, total_timesteps=320, train_frequency=16) for algorithm, script in SCRIPTS.items()}
UPDATES = {"dqn": (320 - 80) // 16, "ppo": 320 // 32 * 2}

# Runs a script, and kills it when its third save has written the chunks but not yet renamed state.pt.
KILL_IN_A_SAVE = """
import os, pathlib, runpy, sys
saves, replace = [], pathlib.Path.replace
def dying(self, target):
    saves.extend([1] * (target.name == "state.pt"))
    if len(saves) == 3:
        os.truncate(self, 1000)
        os.kill(os.getpid(), 9)
    return replace(self, target)
pathlib.Path.replace = dying
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@BOTH
def test_killed_in_a_save_then_terminated_then_finished(algorithm):
    command = words(algorithm, **LONGER[algorithm], run_dir="run", checkpoint_minutes=1e-9)
    python("-c", KILL_IN_A_SAVE, *command, code=-signal.SIGKILL)
    assert Path("run/checkpoint/state.pt.partial").exists()
    assert state("run")["counters"]["global_step"] == {"dqn": 2, "ppo": 32}[algorithm]

    process = start(*command)
    wait_until(lambda: state("run")["counters"]["global_step"] > 40, process)
    process.send_signal(signal.SIGSTOP)  # so that it cannot finish in the meantime
    with pytest.raises(UsageError, match="another process"):
        train(algorithm, **LONGER[algorithm])
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert "continue with --resume run" in finish(process, 128 + signal.SIGTERM)

    train(algorithm, **LONGER[algorithm])
    assert (summary("run")["global_step"], summary("run")["gradient_steps"]) == (
        LONGER[algorithm]["total_timesteps"],
        UPDATES[algorithm],
    )
    assert {int(entry["step"]) for entry in state("run")["parts"]["optimizer"]["state"].values()} == {
        UPDATES[algorithm]
    }
    assert not list(Path("run").rglob("*.partial"))
    assert_steps_never_go_back("run")


@pytest.mark.parametrize("algorithm", ["rainbow", "ppo_gym"])
def test_what_was_logged_after_the_checkpoint_is_not_logged_twice(algorithm, monkeypatch):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(64, patch)
        train(algorithm, **LONGER[algorithm])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "finish", lambda *args: 1 / 0)  # a crash, long after the checkpoint
        train(algorithm, **LONGER[algorithm])
    run = train(algorithm, **LONGER[algorithm])
    assert_steps_never_go_back(run)
    assert sum(length for _, _, length in episodes(run)) == LONGER[algorithm]["total_timesteps"]


@EVERY_SCRIPT
def test_three_stops_leave_flags_and_schedules_as_they_were(algorithm, monkeypatch):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    schedule = flags_of(SCRIPTS[algorithm], exploration_fraction=0.9, anneal_lr=True, anneal_clip=True)
    flags = LONGER[algorithm] | schedule
    whole = train(algorithm, "whole", **flags)
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    for i, number in enumerate(numbers):
        with monkeypatch.context() as patch, pytest.raises(Stopped) as stop:
            stop_at(88 * (i + 1), patch, number)
            SCRIPTS[algorithm].train(SCRIPTS[algorithm].Args(resume="run")) if i else train(algorithm, **flags)
        assert stop.value.exit_code == 128 + number
    SCRIPTS[algorithm].train(cli.parse(SCRIPTS[algorithm].Args, ["--resume", "run"]))

    configs = [json.loads(Path(run, "config.json").read_text())["args"] for run in (whole, "run")]
    assert configs[0] | {"run_dir": "run"} == configs[1]
    assert state(whole)["counters"] == state("run")["counters"]
    tags = {"charts/epsilon", "charts/beta", "charts/learning_rate", "charts/clip_coef", "charts/gamma"}
    tags &= scalars(whole).keys()
    assert (tags or algorithm == "sac") and all(scalars(whole)[tag] == scalars("run")[tag] for tag in tags)


@EVERY_SCRIPT
def test_restored_state_equals_saved_state_and_resumes_agree(algorithm, monkeypatch):
    seen, real_start, real_finish = [], Run.start, Run.finish

    seeds, make_envs = [], cue_games(algorithm)
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", lambda *a: (seeds.append(a[1]), make_envs(*a))[1])

    def note(run):
        def plain(_, leaf):
            if isinstance(leaf, Ring):
                return leaf.count, leaf.read(leaf.oldest, leaf.count).tobytes()
            return leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf

        parts = serialization.mapped(plain, checkpoint.export(run.parts.now()))
        seen.append([parts, dict(vars(run.count)), seeding.get_states(torch.device("cpu")), seeds[-1]])

    monkeypatch.setattr(Run, "start", lambda run, *a, **k: (real_start(run, *a, **k), note(run)))
    monkeypatch.setattr(Run, "finish", lambda run, *a: (note(run), real_finish(run, *a)))
    train(algorithm)
    shutil.copytree("run", "twin")
    first, second = (train(algorithm, folder, total_timesteps=192) for folder in ("run", "twin"))
    at_step_0, saved, restored = seen[:3]
    assert same(restored[:3], saved[:3]) and not same(saved[0], at_step_0[0])
    assert not set(restored[3]) & set(at_step_0[3])  # new games
    optimizer = "q_optimizer" if algorithm == "sac" else "optimizer"
    assert same(state(first)["parts"], state(second)["parts"]) and not same(
        state(first)["parts"][optimizer], saved[0][optimizer]
    )


@pytest.mark.parametrize("algorithm", ["rainbow", "ppo_gym"])
def test_finished_extended_and_changed(algorithm, capsys, monkeypatch):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    run = train(algorithm)
    before = contents(run)
    train(algorithm)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"--gamma 0.5 \(saved: 0.99.*--seed 2 \(saved: 1\)"):
        train(algorithm, seed=2, gamma=0.5)
    with pytest.raises(UsageError, match="--total-timesteps 64"):
        train(algorithm, total_timesteps=64)
    with pytest.raises(UsageError, match="holds a run of"):
        train("ppo" if algorithm == "dqn" else "dqn")
    assert contents(run) == before

    script = SCRIPTS[algorithm]
    script.train(cli.parse(script.Args, ["--resume", "run", "--total-timesteps", "192", "--checkpoint-minutes", "3"]))
    assert "schedules" in capsys.readouterr().out
    assert (summary(run)["global_step"], summary(run)["gradient_steps"]) == (192, updates(algorithm, 192))
    script.train(script.Args(resume="run", save_model=True))
    assert len(summary(run)["evaluation"]["returns"]) == 2 and summary(run)["global_step"] == 192

    shutil.rmtree(run / "checkpoint")
    with pytest.raises(UsageError, match="checkpoint is gone"):
        train(algorithm, total_timesteps=320)


def test_typed_flags_win_over_saved_ones_even_at_their_default():
    train("ppo", torch_deterministic=False, checkpoint_minutes=1)
    args = cli.parse(SCRIPTS["ppo"].Args, ["--resume", "run", "--cuda", "--checkpoint-minutes=15"])
    assert (args.cuda, args.checkpoint_minutes, args.torch_deterministic, args.num_envs) == (True, 15, False, 4)


@pytest.mark.parametrize("damage", ["chunk", "state", "config", "newer checkpoint", "newer config"])
def test_a_damaged_or_newer_run_is_named_and_left_untouched(damage, monkeypatch):
    monkeypatch.setattr(SCRIPTS["rainbow"], "make_envs", cue_games("rainbow"))
    run = train("rainbow")
    chunk = next(run.glob("checkpoint/replay.frames.*"))
    path = {"chunk": chunk, "config": run / "config.json"}.get(damage.split()[-1], run / "checkpoint/state.pt")
    if damage == "newer checkpoint":
        torch.save(state(run) | {"format_version": 9}, path)
    elif damage == "newer config":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 9}))
    else:
        os.truncate(path, 100)
    before = contents(run)
    with pytest.raises(UsageError, match=f"{path} {'has format version 9' if 'newer' in damage else 'is damaged'}"):
        train("rainbow", total_timesteps=200)
    assert contents(run) == before


def test_a_folder_with_other_results_is_refused():
    Path("run").mkdir()
    Path("run/events.out.tfevents.1").write_text("someone's curves")
    with pytest.raises(UsageError, match=r"no config\.json"):
        train("dqn")
    assert list(Path("run").iterdir()) == [Path("run/events.out.tfevents.1")]


@BOTH
@pytest.mark.parametrize("checkpoint_minutes", [0, 1e-9])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(algorithm, checkpoint_minutes, monkeypatch):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    script, good = SCRIPTS[algorithm], weights(train(algorithm))
    if algorithm == "dqn":
        monkeypatch.setattr(script, "td_target", lambda *args: torch.full((4,), np.inf))
    else:
        monkeypatch.setattr(script, "gae", lambda rewards, *args: rewards * np.nan)
    with pytest.raises(RunError, match=r"diverged.*checkpoint from step \d+ is kept"):
        train(algorithm, total_timesteps=320, checkpoint_minutes=checkpoint_minutes)
    assert same(weights("run"), good)


def test_a_full_disk_ends_the_run_with_a_way_back(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SCRIPTS["dqn"], "make_envs", cue_games("dqn"))
    train("dqn")
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space.*step 160; continue with --resume"):
        patch.setattr(checkpoint.Checkpoint, "_save_ring", full)
        train("dqn", total_timesteps=200)
    assert summary(train("dqn", total_timesteps=200))["gradient_steps"] == 30


@BOTH
def test_runs_with_the_first_checkpoints_of_version_2_still_open(algorithm):
    """Real small runs. Most of their weights began as zeros, so that they compress."""
    with tarfile.open(DATA / "runs_v2.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = summary(algorithm)
    assert enjoy.enjoy(enjoy.Args(run_dir=algorithm, cuda=False)).returns == stored["evaluation"]["returns"]
    logged = episodes(algorithm)
    SCRIPTS[algorithm].train(SCRIPTS[algorithm].Args(resume=algorithm, total_timesteps=192))
    in_adam = state(algorithm)["parts"]["optimizer"]["state"][0]["step"]
    assert summary(algorithm)["gradient_steps"] == in_adam == {"dqn": 28, "ppo": 12}[algorithm]
    assert episodes(algorithm)[: len(logged)] == logged
    assert_steps_never_go_back(algorithm)
