"""Whole small runs on the real games: what they leave behind, and that they repeat."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SCRIPTS,
    environment,
    episodes,
    python,
    same,
    scalars,
    small_args,
    summary,
    train,
    weights,
    words,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl_utils.run import logs

BOTH = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
PPO_LOSSES = ["value_loss", "policy_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac", "explained_variance"]
TAGS = {
    "dqn": {"charts/epsilon", "losses/td_loss", "losses/q_values"},
    "ppo": {"charts/learning_rate", "eval/train_levels_return", "eval/test_levels_return"}
    | {f"losses/{name}" for name in PPO_LOSSES},
}
SHARED_TAGS = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"}
SHARED_TAGS |= {"eval/mean_return", "time/environments", "time/acting", "time/learning"}
WITH_EPISODES = {
    "dqn": dict(total_timesteps=600, learning_starts=560, end_e=0.9),
    "ppo": dict(total_timesteps=320, num_envs=2, num_steps=80, num_levels=5),
}


@BOTH
def test_run_folder_and_that_watching_changes_nothing(algorithm, capsys):
    watched = dict(save_model=True, eval_every=160, capture_video=True, checkpoint_minutes=0.01)
    SCRIPTS[algorithm].train(small_args(algorithm, **WITH_EPISODES[algorithm], **watched))
    (run,) = Path("runs").iterdir()
    stem = SCRIPTS[algorithm].__name__
    assert re.fullmatch(rf"(BreakoutNoFrameskip-v4|starpilot)__{stem}__1__\d{{10}}", run.name)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Device: cpu") and lines[1:3] == [
        f"Run folder: {run}",
        f"Curves: tensorboard --logdir {run}",
    ]

    logged, result = scalars(run), summary(run)
    assert TAGS[algorithm] | SHARED_TAGS <= set(EventAccumulator(str(run)).Reload().Tags()["scalars"])
    assert "hyperparameters/text_summary" in logged
    assert logged["charts/episodic_return"] == [(step, score) for step, score, _ in episodes(run)] != []
    assert logged["eval/episodic_return"] == list(enumerate(result["evaluation"]["returns"]))
    assert [step for step, _ in logged["eval/mean_return"]] == {"dqn": [160, 320, 480, 600], "ppo": [160, 320]}[
        algorithm
    ]
    assert (result["global_step"], result["gradient_steps"]) == {"dqn": (600, 10), "ppo": (320, 4)}[algorithm]
    if algorithm == "ppo":
        gap = logged["eval/train_levels_return"][-1][1] - logged["eval/test_levels_return"][-1][1]
        assert result["evaluation"]["generalization_gap"] == pytest.approx(gap)
    saved = json.loads((run / "config.json").read_text())
    assert (saved["format_version"], saved["script"], saved["args"]["seed"]) == (1, f"{stem}.py", 1)
    assert saved["versions"]["envpool"] == "1.2.5" and "git_commit" in saved
    assert same(dict(torch.load(run / f"{stem}.cleanrl_model", weights_only=True)), weights(run))
    assert list(Path("videos", run.name).glob("*.mp4")) and list(Path("videos", f"{run.name}-eval").glob("*.mp4"))

    plain = train(algorithm, "plain", **WITH_EPISODES[algorithm], eval_every=0)
    assert same(weights(plain), weights(run)) and episodes(plain) == episodes(run)


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("dqn", {}),
        ("rainbow", {"augment": True}),
        ("dqn", {"env_backend": "gymnasium", "num_envs": 1}),
        ("ppo", {"num_steps": 24, "num_minibatches": 1}),
    ],
)
def test_same_seed_same_weights_bit_for_bit(algorithm, flags):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    first, again, other = (weights(train(algorithm, f"run{i}", seed=seed, **flags)) for i, seed in enumerate((1, 1, 2)))
    torch.set_num_threads(threads)
    assert same(first, again) and not same(first, other)


def test_a_library_that_draws_when_it_is_first_imported_changes_no_run(monkeypatch):
    def drawing(function):
        return lambda *inputs: (np.random.rand(5), torch.rand(5), function(*inputs))[-1]

    plain = train("dqn", "plain")
    monkeypatch.setattr(SCRIPTS["dqn"], "make_envs", drawing(SCRIPTS["dqn"].make_envs))
    monkeypatch.setattr("cleanrl_utils.run.Logs", drawing(logs.Logs))
    assert same(weights(train("dqn")), weights(plain))


def test_load_model_and_the_warning_for_a_run_that_never_learns(capsys):
    source = train("dqn", "source", save_model=True, eval_episodes=1)
    run = train("dqn", seed=2, load_model=str(source / "dqn_atari.cleanrl_model"), learning_starts=1000)
    assert same(weights(run), weights(source))
    assert "ends before its first update" in capsys.readouterr().out


def test_runs_started_in_the_same_second_get_their_own_safe_folders(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    for _ in range(2):
        SCRIPTS["dqn"].train(small_args("dqn", env_id="ALE/Pong-v5", exp_name="../a b", total_timesteps=2))
    assert sorted(map(str, Path("runs").iterdir())) == [
        f"runs/ALE-Pong-v5__a-b__1__{second}" for second in (1000, 1001)
    ]


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=terminal, check=True)
    command = [sys.executable, *words("ppo_gym", total_timesteps=640)]
    subprocess.run(command, stdout=terminal, stderr=terminal, env=environment(), check=True)
    assert re.search(
        r"100%\|.*\| step 640/640,  *[\d.]+ steps/s, 00:00 left, return \d", os.read(screen, 99_999).decode()
    )


def test_the_wheel_trains_from_another_folder():
    shutil.copytree(ROOT / "cleanrl_utils", "source/cleanrl_utils")
    for name in ("pyproject.toml", "setup.py", "README.md", *(f"{script.__name__}.py" for script in SCRIPTS.values())):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source", fresh=True)
    with zipfile.ZipFile(next(Path("dist").glob("onefile_rl-*.whl"))) as wheel:
        wheel.extractall("site")
    sources = {path.relative_to("source") for path in Path("source/cleanrl_utils").rglob("*.py")}
    assert {"published.csv", "published.toml"} <= {path.name for path in Path("site/cleanrl_utils/scores").iterdir()}
    assert sources == {path.relative_to("site") for path in Path("site/cleanrl_utils").rglob("*.py")}
    commands = next(Path("site").glob("*/entry_points.txt")).read_text()
    assert "dqn-atari = dqn_atari:main" in commands and "ppo-gym = ppo:main" in commands
    output = python("-m", "ppo_procgen", *words("ppo", run_dir="run")[1:], PYTHONPATH="site", fresh=True)
    assert summary("run")["gradient_steps"] == 6 and "step 96/96" in output and "\r" not in output
