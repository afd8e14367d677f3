"""What each release stored opens today, and the last release's scripts run unedited.

The archives hold real small runs. Most of their weights began as zeros, so that they compress.
"""

import csv
import json
import shutil
import sys
import tarfile
from pathlib import Path

import odd_envs  # noqa: F401 (registers them)
import pytest
import torch
from copies import load
from helpers import (
    DATA,
    SCRIPTS,
    SMALL,
    assert_steps_never_go_back,
    episodes,
    same,
    state,
    summary,
    train,
    weights,
)
from studies import drawn

from cleanrl_utils import __version__, benchmark, enjoy, load_agent, status
from cleanrl_utils.errors import UsageError


def unpack(release, *folders):
    with tarfile.open(DATA / f"runs_{release}.tar.xz") as archive:
        archive.extractall(members=[one for one in archive if Path(one.name).parts[0] in folders], filter="data")


def played(**source):
    return enjoy.enjoy(enjoy.Args(**source, cuda=False))


def reported(monkeypatch, folder):
    shutil.copytree(folder, "runs", dirs_exist_ok=True)
    drawn(monkeypatch, "--score", "evaluation")
    return list(csv.DictReader(Path("reports/scores.csv").read_text().splitlines()))


def resume(script, run, **flags):
    """Go on with a run, and check that nothing of its past was lost."""
    logged, before = episodes(run), weights(run)
    result = script.train(script.Args(resume=str(run), **flags))
    assert result["gradient_steps"] == state(run)["parts"]["optimizer"]["state"][0]["step"]
    assert episodes(run)[: len(logged)] == logged and not same(weights(run), before)
    assert_steps_never_go_back(run)
    return result


@pytest.mark.parametrize("algorithm", ["dqn", "pqn", "rainbow", "ppo", "ppo_lstm", "ppo_atari", "ppo_gym"])
def test_the_runs_of_6ef6d37_play_resume_and_are_reported(algorithm, monkeypatch):
    """`played.json` has what that release gave for each model: its returns, and its outputs for one observation."""
    unpack("6ef6d37", algorithm, "played.json")
    finished, stopped = Path(algorithm, "finished"), Path(algorithm, "stopped")
    recorded, obs = json.loads(Path("played.json").read_text()), None
    for run, snapshot in ((finished, None), (finished, "64"), (stopped, None), (stopped, "best")):
        agent, outputs, then = load_agent(run, snapshot), [], recorded[str(run)][str(snapshot)]
        agent.network.register_forward_hook(lambda _, __, output, seen=outputs: seen.append(output[0].flatten()))
        obs = agent.make_envs([1]).reset()[0] if obs is None else obs
        agent.act(obs)
        assert outputs[0].tolist() == pytest.approx(then["outputs"], abs=2e-6)
        if not snapshot:
            now = played(run_dir=str(run))
            assert (now.returns, now.lengths) == (then["returns"], then["lengths"])

    (row,) = reported(monkeypatch, algorithm)
    assert float(row["evaluation"]) == summary(finished)["evaluation"]["mean_return"]

    shutil.copytree(stopped, "twin")
    quiet, stored = dict(eval_every=1000, eval_episodes=1), summary(finished)
    assert resume(SCRIPTS[algorithm], stopped, **quiet)["gradient_steps"] == stored["gradient_steps"]
    released = load(shutil.copy(finished / Path(SCRIPTS[algorithm].__file__).name, "released.py"))
    resume(released, Path("twin"), **quiet)
    assert same(state("twin")["parts"], state(stopped)["parts"])
    assert SCRIPTS[algorithm].train(SCRIPTS[algorithm].Args(resume=str(finished))) == stored


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [("Side-v0", {}), ("Stacked-v0", {"shape": [4, 4, 3]}), ("Side-v0", {"swap": True}), ("Taxi-v4", {})],
)
def test_runs_of_the_former_ppo_keep_their_divisor_network_and_illegal_actions(env_id, kwargs, monkeypatch):
    monkeypatch.setitem(sys.modules, "ppo", sys.modules["ppo"])  # which `load` replaces
    unpack("6ef6d37", "ppo_gym")
    released, today = load(shutil.copy("ppo_gym/finished/ppo.py", "ppo.py")), SCRIPTS["ppo_gym"]
    flags = SMALL["ppo_gym"] | dict(env_id=env_id, env_kwargs=json.dumps(kwargs | {"max_episode_steps": 9}))
    stored = released.train(released.Args(**flags, learning_rate=0.01, save_model=True, run_dir="run"))["evaluation"]
    then, now = load_agent("run"), load_agent("run", script=today.__file__)
    obs = torch.from_numpy(then.make_envs().reset()[0])
    torch.testing.assert_close(now.network(obs), then.network(obs))
    assert now.evaluate()["returns"] == stored["returns"]
    with pytest.raises(UsageError, match="--no-norm-obs"):
        today.train(today.Args(**flags, load_model="run", detect_images=False))
    shutil.copytree("run", "twin")
    for script, run in {today: "run", released: "twin"}.items():
        script.train(script.Args(resume=run, total_timesteps=128))
    torch.testing.assert_close(weights("run"), weights("twin"))


def test_a_run_of_the_former_ppo_keeps_its_best_model_on_a_resume():
    unpack("6ef6d37", "ppo_gym")
    run = Path("ppo_gym/stopped")
    best = state(run)["history"]["best"]["score"]
    resume(SCRIPTS["ppo_gym"], run)
    assert state(run)["history"]["best"]["score"] >= best and not (run / "earlier").exists()


def test_a_model_of_6ef6d37_plays_without_its_folder_and_brings_its_reward_statistics():
    unpack("6ef6d37", "ppo")
    model, flags = "ppo/finished/ppo_procgen.cleanrl_model", dict(num_envs=4, num_steps=8, total_timesteps=32)
    assert played(model_path=shutil.copy(model, "bare"), eval_episodes=2).lengths == [46, 27]
    tuned = train("ppo", **flags, env_id="bossfight", network="cnn_small", load_model=model)
    assert state(tuned)["parts"]["reward_scaler"]["count"] == pytest.approx(160 + 32, abs=0.01)


@pytest.mark.usefixtures("relayed")
def test_a_sweep_of_6ef6d37_is_reported_and_goes_on(monkeypatch, capsys):
    unpack("6ef6d37", "sweep")
    rows = reported(monkeypatch, "sweep/runs")
    assert [row["experiment"] for row in rows] == ["ppo gae=True", "ppo gae=False"]
    monkeypatch.chdir("sweep")
    stored = summary("runs/gae=true/corridor-Corridor-v0__seed1")
    assert float(rows[0]["evaluation"]) == stored["evaluation"]["mean_return"]
    command = json.loads(Path("runs/sweep.json").read_text())["command"].removesuffix(" --gae true")
    flags = ["--env-ids", "corridor:Corridor-v0", "--grid", "gae=true", "--num-seeds", "2", "--out", "runs"]
    benchmark.sweep([*flags, "--command", command, "--no-check"])
    status.main(["runs"])
    said = capsys.readouterr().out
    assert "already finished: 1 of 2." in said and said.endswith("3 finished\n")
    assert summary("runs/gae=true/corridor-Corridor-v0__seed1") == stored


@pytest.mark.parametrize("algorithm", ["dqn", "pqn", "ppo", "ppo_lstm"])
def test_a_run_of_66af77f_plays_is_reported_and_goes_on(algorithm, monkeypatch):
    unpack("66af77f", algorithm)
    run = Path(algorithm)
    stored, table = summary(run), (run / "evaluations.csv").read_text()
    assert played(run_dir=algorithm).as_dict() == stored["evaluation"]
    shutil.copy(run / "snapshots/64.cleanrl_model", "bare")
    lengths = [int(row.split(",")[3]) for row in table.splitlines() if row.startswith("64,train")]
    assert played(model_path="bare").lengths == lengths
    assert float(reported(monkeypatch, run)[0]["evaluation"]) == stored["evaluation"]["mean_return"]

    assert resume(SCRIPTS[algorithm], run, total_timesteps=192, eval_every=1000)["global_step"] == 192
    assert (run / "evaluations.csv").read_text().startswith(table)
    assert summary(run / f"earlier/step-{stored['global_step']}") == stored
    assert json.loads((run / "config.json").read_text())["versions"]["onefile-rl"] == __version__ != "0.1.0"


@pytest.mark.parametrize(("algorithm", "edit"), [("dqn", "nn.ReLU"), ("ppo", ".relu")])
def test_a_run_of_5925741_goes_on_through_today_s_script_unless_its_network_was_edited(algorithm, edit, monkeypatch):
    unpack("v1", algorithm)
    script, run = SCRIPTS[algorithm], Path(algorithm)
    with tarfile.open(DATA / "scripts_5925741.tar.xz") as archive:
        source = archive.extractfile(name := Path(script.__file__).name).read().decode()
    (run / name).write_text(source.replace(edit, edit.replace("ReLU", "SiLU").replace("relu", "tanh")))
    with pytest.raises(UsageError, match="--script"):
        played(run_dir=algorithm)
    (run / name).write_text(source)
    stored = summary(run)["evaluation"]
    assert played(run_dir=algorithm).returns == stored["returns"]
    assert float(reported(monkeypatch, run)[0]["evaluation"]) == stored["mean_return"]
    assert resume(script, run, total_timesteps=192)["global_step"] == 192
