"""Ordinary accidents lose nothing: failing output, missing and foreign files, and changes of mind."""

import contextlib
import json
import os
import pty
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from copies import edited
from helpers import (
    SCRIPTS,
    contents,
    cue_games,
    environment,
    episodes,
    heed_signals,
    scalars,
    state,
    stop_at,
    summary,
    train,
    wait_until,
    words,
)
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from cleanrl_utils import enjoy
from cleanrl_utils.errors import Stopped, UsageError
from cleanrl_utils.run import Run
from cleanrl_utils.storage import csv_logs

REAL_GAMES = SCRIPTS["ppo"].make_envs


@pytest.fixture(autouse=True)
def toy_games(monkeypatch):
    for algorithm, script in SCRIPTS.items():
        monkeypatch.setattr(script, "make_envs", cue_games(algorithm))


def launch(output, **flags):
    command = [sys.executable, *words("ppo_gym", run_dir="run", **flags)]
    process = subprocess.Popen(
        command, env=environment(), stdin=subprocess.DEVNULL, stdout=output, stderr=output, preexec_fn=heed_signals
    )
    os.close(output)
    return process


@pytest.mark.parametrize("output", ["closed pipe", "full disk"])
def test_output_that_fails_costs_nothing(output):
    read, write = os.pipe()
    os.close(read)
    assert launch(write if output == "closed pipe" else os.open("/dev/full", os.O_WRONLY)).wait(200) == 0
    assert summary("run")["gradient_steps"] == 6


@pytest.mark.parametrize(("connect", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_stop_that_also_ends_the_reader_has_its_own_exit_code(connect, number):
    read, write = connect()
    process = launch(write, total_timesteps=10**6)
    wait_until(Path("run/episodes.csv").exists, process)
    os.close(read)
    process.send_signal(number)
    assert process.wait(200) == 128 + number and state("run")["counters"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: [os.remove(f"run/{name}") for name in ("summary.json", "checkpoint/state.pt")], "state.pt is missing"),
        (lambda: Path("run/summary.json").write_text(""), "summary.json"),
        (lambda: os.remove("run/episodes.csv"), "episodes.csv is missing"),
        (lambda: Path("run/episodes.csv").write_text("global_step,length,wall_time\n"), "one column return"),
    ],
)
def test_a_missing_or_damaged_file_is_named_and_nothing_changes(damage, cause):
    train("dqn")
    damage()
    before = contents("run")
    with pytest.raises(UsageError, match=cause):
        train("dqn", total_timesteps=200)
    assert contents("run") == before


@pytest.mark.parametrize("name", ["checkpoint", "events.out"])
def test_what_is_read_only_is_refused_before_any_change(name, monkeypatch):
    before, access = contents(train("ppo")), os.access  # root can write anywhere, so permissions would not do
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and not Path(path).name.startswith(name))
    with pytest.raises(UsageError, match=f"{name}.* is read-only"):
        train("ppo", total_timesteps=128)
    assert contents("run") == before


def test_a_typo_in_the_total_can_be_taken_back(monkeypatch):
    monkeypatch.setattr(SCRIPTS["ppo"], "make_envs", REAL_GAMES)
    result = summary(train("ppo", save_model=True))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(100, patch)
        train("ppo", total_timesteps=10**9, save_model=True)
    assert summary("run/earlier/step-96") == result
    assert enjoy.enjoy(enjoy.Args(run_dir="run/earlier/step-96", cuda=False)).as_dict() == result["evaluation"]
    with pytest.raises(UsageError, match="give 96 or more"):
        train("ppo", total_timesteps=64)
    assert summary(train("ppo", save_model=True))["evaluation"] == result["evaluation"]


def test_episodes_that_a_spreadsheet_saved_again_are_all_kept():
    path, logged = train("ppo") / "episodes.csv", episodes("run")
    saved = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
    path.write_bytes(saved)
    extended = episodes(train("ppo", total_timesteps=128))
    assert extended[:96] == logged and len(extended) == 128 and Path("run/earlier/episodes.csv").read_bytes() == saved


def test_every_version_of_the_script_that_trained_is_kept(monkeypatch):
    versions = set()
    for version in range(3):
        script = edited("ppo", ("def main() -> None:", f"VERSION = {version}\n..."))
        script.make_envs = cue_games("ppo")
        versions.add(Path("my_idea.py").read_bytes())
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(36, patch)
            script.run()
    assert {path.read_bytes() for path in Path("run").glob("*.py")} == versions


def test_a_new_name_leaves_no_stale_model_and_a_user_s_files_stay():
    run = train("ppo", save_model=True)
    old = (run / "ppo_procgen.cleanrl_model").read_bytes()
    own = {run / name: name.encode() for name in ("replay.mp4", "events.out.tfevents.1.bak", "best.cleanrl_model")}
    for path, content in own.items():
        path.write_bytes(content)
    train("ppo", total_timesteps=128, exp_name="better")
    assert {path.name for path in run.glob("*.cleanrl_model")} == {"better.cleanrl_model", "best.cleanrl_model"}
    assert own.items() <= contents(run).items() and old in contents(run / "earlier").values()


def test_a_log_that_cannot_be_written_for_a_while_loses_nothing(monkeypatch, capsys):
    real_open, failures = Path.open, iter(range(3))

    def failing(path, mode="r", *args, **kwargs):
        if "tfevents" in path.name and mode == "ab" and next(failures, None) is not None:
            raise OSError(28, "No space left on device")
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", failing)
    assert len(scalars(train("ppo"))["charts/episodic_return"]) == 96
    assert capsys.readouterr().out.count("cannot write") == 1


def test_a_tensorboard_that_is_watching_shows_no_step_twice(monkeypatch):
    train("ppo", total_timesteps=64)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "finish", lambda *args: 1 / 0)
        train("ppo", total_timesteps=160)
    watching = EventAccumulator("run").Reload()
    assert len(watching.Tensors("charts/SPS")) == 5
    train("ppo", total_timesteps=192)
    assert [event.step for event in watching.Reload().Tensors("charts/SPS")] == [32, 64, 96, 128, 160, 192]


def test_another_spelling_continues_and_the_last_step_is_evaluated_once(capsys):
    train("dqn", env_id="Pong", total_timesteps=40)
    train("dqn", env_id="PongNoFrameskip-v4", total_timesteps=80, eval_every=80)
    assert summary("run")["global_step"] == 80 and capsys.readouterr().out.count("Evaluation at step") == 1
    with pytest.raises(UsageError, match="--env-id ALE/Pong-v5"):
        train("dqn", env_id="ALE/Pong-v5")


def test_a_folder_that_is_renamed_under_the_run_is_followed():
    script = edited("dqn", ("            run.checkpoint()\n", "...            move(count.global_step)\n"))
    script.make_envs, script.move = cue_games("dqn"), lambda step: step == 100 and Path("run").rename("moved")
    script.run(save_model=True, checkpoint_minutes=0)
    assert summary("moved")["global_step"] == 160 and len(episodes("moved")) == 80 and not Path("run").exists()
    assert len(scalars(script.run("moved", total_timesteps=200))["charts/episodic_return"]) == 100


def test_a_tilde_means_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train("ppo", "~/x")
    assert summary("home/x")["global_step"] == 96 and not Path("~").exists()


USERS_NAMES = ["notes.txt", "replay.mp4", "events.out.tfevents.1.bak", "checkpoint/state.pt.bak", "b.cleanrl_model"]


@pytest.mark.parametrize("seed", range(8))
def test_no_sequence_of_actions_makes_a_run_destroy_work(seed, monkeypatch):
    rng, run, total, name = random.Random(seed), Path("run"), 64, "a"
    script, precious, logged = edited("ppo_gym"), set(), []

    def start(how):
        script.make_envs, before = cue_games("ppo_gym"), contents(run)
        try:
            with monkeypatch.context() as patch, contextlib.suppress(Stopped, ZeroDivisionError):
                if how == "stop":
                    stop_at(total - 4 * rng.randrange(1, 16), patch)
                if how == "crash":
                    patch.setattr(Run, "finish", lambda *args: 1 / 0)
                script.run(total_timesteps=total, exp_name=name, save_model=rng.random() < 0.7, eval_episodes=1)
        except UsageError:
            assert contents(run) == before
        else:
            precious.add(Path("my_idea.py").read_bytes() if contents(run) != before else before.get(run / "my_idea.py"))
        if (run / "summary.json").exists():
            outputs = json.loads((run / "config.json").read_text())["written"]["outputs"] if how == "finish" else []
            precious.update(contents(run).get(run / file) for file in ["summary.json", *outputs])

    run.mkdir()
    start("finish")
    for turn in range(14):
        action = rng.choice(["extend"] * 3 + ["again", "shorten", "rename", "edit", "add", "add", "delete"])
        if action == "add":
            path = run / rng.choice(USERS_NAMES)
            if path.parent.exists() and not path.exists():
                path.write_text(f"the user's file {turn}")
                precious.add(path.read_bytes())
        elif action == "delete":
            path = rng.choice(sorted(path for path in contents(run) if path.name != "config.json"))
            precious.discard(path.read_bytes())
            logged = [] if path.name == "episodes.csv" else logged
            path.unlink()
        elif action == "edit":
            script = edited("ppo_gym", ("def main() -> None:", f"TURN = {turn}\n..."))
        else:
            total = max(32, total + {"extend": 64, "shorten": -32}.get(action, 0))
            name = rng.choice("abc") if action == "rename" else name
            start(rng.choice(["finish", "finish", "stop", "crash"]))

        assert precious - {None} <= set(contents(run).values()), action
        if (run / "episodes.csv").exists():
            rows = csv_logs.read(run / "episodes.csv").tolist()
            assert rows[: len(logged)] == logged, action
            if (run / "checkpoint/state.pt").exists():
                logged = rows[: state(run)["episodes"]]
