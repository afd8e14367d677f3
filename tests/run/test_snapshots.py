"""Snapshots, the best model and `evaluations.csv`; and starting from another run's weights."""

import csv
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from copies import edited
from helpers import SCRIPTS, cue_games, same, scalars, stop_at, summary, train, weights

from cleanrl_utils import cli, enjoy
from cleanrl_utils.errors import Stopped, UsageError
from cleanrl_utils.evals import Evaluation, loop
from cleanrl_utils.run import Run
from cleanrl_utils.system import files


@pytest.fixture
def toy_games(monkeypatch):
    for algorithm, script in SCRIPTS.items():
        monkeypatch.setattr(script, "make_envs", cue_games(algorithm))


@pytest.fixture
def scores(toy_games, monkeypatch):
    """The evaluation's score at each step. Held-out levels rank the steps the other way round."""
    table, runs, enter = {}, [], Run.__enter__

    def evaluate(script, args, network, video_name):
        score = table.get(runs[-1].count.global_step, 0)
        return Evaluation([score], [1], [False], Evaluation([-score], [2], [False]))

    monkeypatch.setattr(Run, "__enter__", lambda run: (runs.append(run), enter(run))[1])
    monkeypatch.setattr(loop, "evaluate", evaluate)
    return table


def play(line):
    return enjoy.enjoy(cli.parse(enjoy.Args, ["--no-cuda", *line.split()]))


def names(run="run"):
    return {path.name.removesuffix(".cleanrl_model") for path in Path(run, "snapshots").iterdir()}


def snapshot(name, run="run"):
    return dict(torch.load(Path(run, "snapshots", f"{name}.cleanrl_model")))


def evaluations(run="run"):
    return list(csv.DictReader(Path(run, "evaluations.csv").read_text().splitlines()))


def crash_at(step, monkeypatch, **flags):
    """As a kill, or a second Ctrl-C: nothing is saved on the way out."""
    lap = Run.lap

    def crashing(run, phase):
        if run.count.global_step == step:
            raise KeyboardInterrupt
        lap(run, phase)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "lap", crashing)
        train("ppo", **flags)


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [("dqn", [46, 90, 136]), ("rainbow", [46, 90, 136]), ("pqn", [48, 96]), ("ppo", [64, 96]), ("ppo_lstm", [64, 96])],
)
def test_a_snapshot_holds_the_weights_of_its_step_and_changes_nothing(algorithm, steps, toy_games):
    replay = {"exploration_fraction": 0, "learning_starts": 8, "train_frequency": 16}
    flags = {"pqn": {"anneal_lr": False, "exploration_fraction": 0}, "dqn": replay}
    flags = (flags | {"rainbow": replay | {"prioritized_replay_beta": 1}}).get(algorithm, {})
    run = train(algorithm, save_every=45, **flags)
    assert names() == set(map(str, steps)) and not (run / "evaluations.csv").exists()
    assert same(snapshot(steps[0]), dict(weights(train(algorithm, "short", **flags, total_timesteps=steps[0]))))
    assert same(weights(run), weights(train(algorithm, "plain", **flags)))


def test_the_best_is_chosen_on_training_levels_and_outlives_an_extension(scores):
    scores |= {32: 1, 64: 2, 96: 5, 128: 3, 160: 4, 192: 6}
    for total, best in ((64, 64), (96, 96), (160, 96), (192, 192)):
        train("ppo", save_every=1, eval_every=32, total_timesteps=total)
        assert same(snapshot("best"), snapshot(best))
    assert same(snapshot("best", "run/earlier/step-160"), snapshot(96))
    assert [tuple(row.values()) for row in evaluations()] == [
        (str(step), *rest)
        for step, score in scores.items()
        for rest in (("train", f"{score}.0", "1"), ("test", f"-{score}.0", "2"))
    ]


def test_a_resume_takes_them_back_to_the_checkpoint_and_spares_the_user_s_files(scores, monkeypatch):
    scores |= {32: 1, 64: 2, 96: 9, 128: 8}
    flags = dict(save_every=1, eval_every=32, total_timesteps=160)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(72, patch, signal.SIGINT)
        train("ppo", **flags)
    crash_at(132, monkeypatch, **flags)
    assert names() == {"32", "64", "96", "128", "best"} and same(snapshot("best"), snapshot(96))
    shutil.copy("run/snapshots/96.cleanrl_model", "run/snapshots/1000.cleanrl_model")
    Path("run/snapshots/160.cleanrl_model").write_text("mine")

    crash_at(68, monkeypatch, **flags)
    assert names() == {"32", "64", "best", "160", "1000"} and same(snapshot("best"), snapshot(64))
    assert [row["global_step"] for row in evaluations()] == ["32", "32", "64", "64"]

    Path("run/evaluations.csv").write_text(edited_table := "\ufeffglobal_step;split;my notes\r\n", newline="")
    scores |= {96: 0, 128: 0}
    train("ppo", **flags)
    assert same(snapshot("best"), snapshot(64)) and same(snapshot(160), dict(weights("run")))
    assert [row["return"] for row in evaluations()[::2]] == ["1.0", "2.0", "0.0", "0.0", "0.0"]
    assert Path("run/earlier/snapshots/160.cleanrl_model").read_text() == "mine"
    assert Path("run/earlier/evaluations.csv").read_bytes() == edited_table.encode()


def test_a_snapshot_that_cannot_be_written_is_written_later(toy_games, monkeypatch, capsys):
    replacing = files.replacing

    def failing(path):
        if path.stem == "64" and "96" not in names():
            raise OSError(errno.ENOSPC, "No space left")
        return replacing(path)

    monkeypatch.setattr(files, "replacing", failing)
    assert summary(train("ppo", save_every=1))["global_step"] == 96 and names() == {"32", "64", "96"}
    assert "cannot write snapshots/64.cleanrl_model (No space left)" in capsys.readouterr().out


def test_enjoy_repeats_any_evaluation_of_the_run_on_both_sets_of_levels(capsys):
    flags = dict(network="cnn_small", learning_rate=0.05, num_levels=3, start_level=10)
    run = train("ppo", **flags, save_every=32, eval_every=32, save_model=True)
    logged = {}
    for row in evaluations():
        logged.setdefault(row["global_step"], []).append((float(row["return"]), int(row["length"]), int(row["level"])))
        assert (10 <= int(row["level"]) <= 12) == (row["split"] == "train")
    best = max(reversed(logged), key=lambda step: logged[step][0][0] + logged[step][1][0])
    assert logged["32"] != logged["96"]
    for line, step in {
        "--run-dir run --snapshot 32": "32",
        "--model-path run/snapshots/64.cleanrl_model": "64",
        "--run-dir run --snapshot best": best,
        "--run-dir run --json out.json": "96",
    }.items():
        played = play(line)
        rows = [zip(part.returns, part.lengths, part.levels, strict=True) for part in (played, played.held_out)]
        assert [*rows[0], *rows[1]] == logged[step]
    assert played.as_dict() == summary(run)["evaluation"]
    assert json.loads(Path("out.json").read_text())["held_out"]["start_level"] == 13
    said = capsys.readouterr().out
    assert "Levels: 10 to 12, in easy mode" in said and "Held-out levels: 13 to 1,000,012" in said
    assert play("--run-dir run --start-level 50").held_out is None

    for line, cause in {
        "--run-dir run --snapshot 5e1": "there is no run/snapshots/50.cleanrl_model",
        "--run-dir run --snapshot last": "a step or best",
        "--model-path run/ppo_procgen.cleanrl_model --snapshot 32": "needs --run-dir",
    }.items():
        with pytest.raises(UsageError, match=cause):
            play(line)


def test_a_snapshot_is_played_by_the_script_as_it_was_then():
    flags = dict(network="cnn_small", save_every=32, eval_every=32, eval_episodes=3)
    edited("ppo").run(**flags, total_timesteps=32)
    edited("ppo", ("return (log_probs + noise).argmax(1)", "return 0 * games + 9")).run(
        **flags | {"eval_episodes": 2}, total_timesteps=64
    )
    lengths = [int(row["length"]) for row in evaluations()]
    assert play("--run-dir run --snapshot 32").lengths == lengths[:3] and lengths[:2] != lengths[3:]
    shutil.copy("run/snapshots/32.cleanrl_model", "run/keep")
    assert play("--model-path run/keep").lengths == lengths[:3]
    assert same(dict(torch.load("run/earlier/best-until-step-64.cleanrl_model")), snapshot(32))
    assert same(snapshot("best"), snapshot(64))
    assert play("--run-dir run --snapshot 64").lengths == lengths[3:]


def test_load_model_takes_a_run_folder_finished_or_not(toy_games, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(72, patch)
        train("ppo", "source", save_model=True)
    for name, origin in (("early", "the checkpoint from step 64"), ("late", "the model")):
        tuned = train("ppo", name, load_model="source", learning_rate=1e-30, seed=2)
        torch.testing.assert_close(weights(tuned), weights("source"), atol=1e-20, rtol=0)
        assert f"Starting from {origin} in source" in capsys.readouterr().out
        train("ppo", "source", save_model=True)
    with pytest.raises(UsageError, match=r"(?s)another environment.*--transfer"):
        train("ppo", "other", load_model="source", env_id="maze")


@pytest.mark.parametrize(
    ("source", "target", "flags", "left"),
    [
        ("dqn", "dqn", {"env_id": "Pong"}, ["network.9.weight", "network.9.bias"]),
        (
            "ppo",
            "ppo_lstm",
            {"env_id": "maze", "lstm_size": 256},
            ["lstm.bias", "lstm.from_input.weight", "lstm.from_hidden.weight"],
        ),
    ],
)
def test_transfer_loads_what_fits_and_lists_the_rest(source, target, flags, left, capsys):
    steps = {"total_timesteps": 32}
    given, flags = weights(train(source, "source", **steps, seed=2)), flags | steps | {"learning_rate": 1e-30}
    fresh = weights(train(target, "fresh", **flags))
    tuned = weights(train(target, **flags, load_model="source", transfer=True))
    expected = {name: (fresh if name in left else given)[name] for name in fresh}
    torch.testing.assert_close(dict(tuned), expected, atol=1e-20, rtol=0)
    assert f"Left as initialised: {', '.join(left)}\n" in capsys.readouterr().out


def test_weights_of_the_same_shapes_from_another_network_are_noticed(toy_games):
    flags = dict(total_timesteps=16, model_scale=0.25, save_model=True)
    train("pqn", "source", **flags, frame_differences=True)
    with pytest.raises(UsageError, match=r"another network, made with --frame-differences\.\n--transfer"):
        train("pqn", **flags, load_model="source")


def test_a_transfer_of_nothing_is_refused():
    torch.save({"other.weight": torch.zeros(3)}, "model")
    with pytest.raises(UsageError, match="next to nothing in model fits"):
        train("ppo", load_model="model", transfer=True)
    assert not Path("run").exists()


@pytest.mark.parametrize("fault", [KeyError("x"), Stopped(15)])
def test_a_step_whose_evaluation_was_cut_short_gets_it_and_its_snapshot(fault, monkeypatch):
    def fail(*inputs):
        if isinstance(fault, Stopped):
            os.kill(os.getpid(), 15)
        raise fault

    flags = dict(save_every=32, eval_every=32)
    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr("cleanrl_utils.evals.loop.evaluate", fail)
        train("ppo_gym", **flags)
    at_32 = weights("run")
    assert [step for step, _ in scalars(train("ppo_gym", **flags))["eval/mean_return"]] == [32, 64, 96]
    assert same(dict(torch.load("run/snapshots/32.cleanrl_model")), at_32)
