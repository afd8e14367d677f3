"""Evaluation, and `enjoy` on local runs and files."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import edited
from helpers import ROOT, network, python, summary, train, vector, words

import dqn_atari
import ppo_procgen
from cleanrl_utils import cli, enjoy, scores
from cleanrl_utils.envs import atari, ids
from cleanrl_utils.errors import Stopped, UsageError
from cleanrl_utils.evals import dqn_eval, loop, ppo_eval
from cleanrl_utils.storage import models, script_code


def play(line):
    return enjoy.enjoy(cli.parse(enjoy.Args, ["--no-cuda", *line.split()]))


def save_bare(algorithm, path="bare.cleanrl_model", **options):
    """As CleanRL saves: contiguous tensors, and no label."""
    torch.manual_seed(0)
    torch.save({name: value.contiguous() for name, value in network(algorithm, **options).state_dict().items()}, path)
    return path


@pytest.mark.parametrize(("env_id", "actions", "lives"), [("Breakout", 4, 5), ("SpaceInvaders", 6, 3)])
def test_atari_scores_are_raw_and_of_whole_games(env_id, actions, lives, monkeypatch):
    frames, make_game = [], atari.make_game

    class Spy(gym.Wrapper):
        def step(self, action):
            result = self.env.step(action)
            frames.append((result[1], result[4]["lives"], result[2]))
            return result

    monkeypatch.setattr(atari, "make_game", lambda *inputs: Spy(make_game(*inputs)))
    model = save_bare("dqn", actions=actions)
    returns = dqn_eval.evaluate(model, dqn_atari.make_env, env_id, 1, "eval", dqn_atari.QNetwork, epsilon=1, seed=3)
    rewards, lives_left, game_overs = zip(*frames, strict=True)
    assert returns == [sum(rewards)] and lives_left[0] == lives and len(frames) - game_overs.index(True) < 50
    assert env_id == "Breakout" or max(rewards) > 1
    assert [path.name for path in Path("videos/eval").iterdir()] == ["episode-0.mp4"]


def test_a_game_that_never_ends_is_cut_and_says_so(monkeypatch):
    monkeypatch.setattr(atari, "has_fire", lambda env: False)
    idle = network("dqn")
    idle.network[9].bias.data[0] = 1000  # never fires, so the ball never appears
    evaluation = loop.play(dqn_atari, dqn_atari.Args(eval_episodes=1, eval_epsilon=0, max_episode_frames=630), idle)
    assert (evaluation.lengths, evaluation.cut) == ([150], [True]) and "1 reached the frame cap" in str(evaluation)


class FixedLength(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), gym.spaces.Discrete(15)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros((64, 64, 3), np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.zeros((64, 64, 3), np.uint8), 1.0, self.steps == self.length, False, {}


def with_games(make_envs):
    return SimpleNamespace(make_envs=make_envs, make_policy=ppo_procgen.make_policy)


def test_short_episodes_are_not_favoured_and_endless_ones_are_cut(monkeypatch):
    monkeypatch.setattr(ids, "PROCGEN", ids.PROCGEN._replace(max_steps=110))
    envs = vector([lambda length=length: FixedLength(length) for length in (1, 100, 3, None)])
    evaluation = loop.play(with_games(lambda *args: envs), ppo_procgen.Args(eval_episodes=4), network("ppo"))
    assert evaluation.returns == evaluation.lengths == [1, 100, 3, 110]
    assert evaluation.cut == [False, False, False, True]


def test_held_out_evaluation_plays_other_levels():
    seen = []

    def make_envs(args, seeds):
        seen.append(set(ppo_procgen.make_envs(args, seeds).reset()[1]["level_seed"].tolist()))
        return vector([lambda: FixedLength(len(seen))] * len(seeds))

    args = ppo_procgen.Args(num_levels=3, start_level=10, eval_episodes=20)
    evaluation = loop.evaluate(with_games(make_envs), args, network("ppo"))
    assert seen[0] == {10, 11, 12} and len(seen[1]) == 20 and min(seen[1]) > 12
    assert evaluation.as_dict()["generalization_gap"] == -1


def test_enjoy_repeats_a_run_s_evaluation_and_follows_its_network(capsys):
    run = train("ppo", save_model=True, model_scale=2, pool_head=True, distribution_mode="hard", num_levels=4, seed=5)
    expected, model = summary(run)["evaluation"], run / "ppo_procgen.cleanrl_model"
    play("--run-dir run --json out/result.json")
    result = json.loads(Path("out/result.json").read_text())
    assert (result["returns"], result["lengths"]) == (expected["returns"], expected["lengths"])
    assert result["normalized_score"] == pytest.approx((expected["mean_return"] - 1.5) / (35 - 1.5))
    output = capsys.readouterr().out
    assert (
        f"episode 1: return {expected['returns'][1]:g}, length {expected['lengths'][1]}" in output and "95%" in output
    )

    shutil.move(model, "moved")
    assert play("--model-path moved --eval-episodes 2").lengths == expected["lengths"]
    assert play("--run-dir run").lengths == expected["lengths"]  # from the checkpoint
    returns = ppo_eval.evaluate(
        "moved", ppo_procgen.make_envs, "starpilot", 2, "", ppo_procgen.Agent, seed=5, capture_video=False
    )
    assert returns == expected["returns"]
    assert play("--run-dir run --num-levels 0 --distribution-mode easy").lengths != expected["lengths"]


def test_bare_files_play():
    assert play(f"--model-path {save_bare('dqn')} --env-id Breakout --eval-episodes 1").lengths[0] > 100
    model = save_bare("ppo", model_scale=2, pool_head=True)
    assert len(play(f"--model-path {model} --env-id starpilot --eval-episodes 2").returns) == 2


def test_compiled_weights_load_and_jax_ones_are_named():
    weights = network("dqn").state_dict()
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, "compiled")
    play("--model-path compiled --env-id Breakout --eval-episodes 1 --eval-epsilon 1")
    torch.testing.assert_close(models.read("compiled").weights, dict(weights))
    Path("flax").write_bytes(b"\x81\xa6params\x80")
    with pytest.raises(UsageError, match="JAX"):
        models.read("flax")


def test_a_game_with_no_noop_trains_and_is_evaluated(monkeypatch):
    monkeypatch.setattr(ids, "ATARI", ids.ATARI._replace(max_steps=20))
    run = train("dqn", env_id="ALE/Backgammon-v5", total_timesteps=88, save_model=True)
    assert summary(run)["evaluation"]["lengths"] == [20, 20]


def test_a_namesake_script_in_the_current_folder_is_not_run():
    Path("ppo_procgen.py").write_text("raise SystemExit('downloaded code ran')")
    flags = ["--model-path", save_bare("ppo"), "--env-id", "starpilot", "--eval-episodes", 1]
    assert "episode 0: return" in python("-m", "cleanrl_utils.enjoy", *flags)


def test_a_renamed_and_edited_copy_plays_but_only_for_the_account_that_ran_it(monkeypatch, capsys):
    source = (ROOT / "ppo_procgen.py").read_text()
    Path("my_idea.py").write_text(source.replace("256)", "64)").replace("head(256", "head(64") + "print('imported')\n")
    python("my_idea.py", *words("ppo", save_model=True, run_dir="run")[1:])
    Path("my_idea.py").unlink()
    expected = summary("run")["evaluation"]["lengths"]
    assert Path("run/my_idea.cleanrl_model").exists() and play("--run-dir run").lengths == expected
    assert "imported" in capsys.readouterr().out

    monkeypatch.setenv("XDG_STATE_HOME", "elsewhere")  # as when the folder was downloaded
    with pytest.raises(UsageError, match=r"another network.*--script"):
        play("--run-dir run")
    assert "imported" not in capsys.readouterr().out
    assert play("--run-dir run --script run/my_idea.py").lengths == expected


def test_a_bare_model_whose_tensors_fit_is_not_played_by_another_network():
    run = edited("ppo", ("x.relu()", "x.tanh()")).run(save_model=True)
    shutil.copy(next(run.glob("*.cleanrl_model")), "bare")
    with pytest.raises(UsageError, match=r"another network.*--script"):
        play("--model-path bare")
    expected = summary(run)["evaluation"]["lengths"]
    assert play(f"--model-path bare --script my_idea.py --eval-episodes {len(expected)}").lengths == expected


@pytest.mark.parametrize(
    ("old", "new", "is_stock"),
    [
        ("", "", True),
        ("gamma: float = 0.99", "gamma: float = 0.5", True),
        ("optimizer.step()", "optimizer.step(None)", True),
        ("from torch import Tensor, nn", "from torch import Tensor, nn, optim  # a comment", True),
        ("from torch import Tensor, nn", "from mine import Tensor, nn", False),
        ("super().__init__()", "super().__init__(); self.eval()", False),
        ("    def policy(", "    network.train()\n    def policy(", False),
    ],
)
@pytest.mark.parametrize("script", models.SCRIPTS.values())
def test_only_an_edit_to_the_playing_code_changes_its_digest(script, old, new, is_stock):
    source = (ROOT / f"{script}.py").read_text()
    digest = script_code.player(source.replace(old, new).encode())
    assert old in source and digest and models.is_stock(digest) == is_stock


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("file", "flags", "cause"),
    [
        ("pong", "--env-id SpaceInvaders", "trained on another environment, Pong"),
        ("bare", "--env-id Pong", r"other actions: network.9.weight is \(4, 512\), not \(6, 512\)"),
        ("bare", "", "give --env-id"),
        ("bare", "--env-id Breakout --num-levels 3", "does not apply"),
        ("bare", "--env-id Breakout --eval-episodes 0", "--eval-episodes"),
        ("bare", f"--env-id starpilot --script {ROOT / 'ppo_procgen.py'}", "from another network"),
        ("bare", "--env-id starpilot", "not in the Atari suite"),
        ("cut", "--env-id Breakout", "damaged"),
        ("pickled", "--env-id Breakout", "pickled objects"),
        ("mixed", "--env-id Breakout", "not a state dict"),
        ("bare", "--run-dir run", "give one of"),
    ],
)
def test_a_wrong_model_is_refused_in_a_line(file, flags, cause):
    save_bare("dqn", "bare")
    models.save(Path("pong"), network("dqn", actions=6), "dqn", {"env_id": "Pong"})
    Path("cut").write_bytes(Path("bare").read_bytes()[:100_000])
    torch.save({"weight": Payload()}, "pickled")
    torch.save({"weight": torch.zeros(1), "step": 3}, "mixed")
    with pytest.raises(UsageError, match=cause) as refusal:
        play(f"--model-path {file} {flags}")
    assert "\n" not in str(refusal.value) and not Path("ran").exists()


@pytest.mark.parametrize(("flags", "cause"), [({"model_scale": 2}, "another network"), (None, "a DQN model")])
def test_load_model_refuses_and_leaves_no_folder(flags, cause):
    model = save_bare("ppo", **flags) if flags else save_bare("dqn")
    with pytest.raises(UsageError, match=cause):
        train("ppo", "runs/new", load_model=model)
    assert not Path("runs").exists()


def test_the_window_shows_the_game(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    frame = np.zeros((210, 160, 3), np.uint8)
    frame[0, 1] = 255, 0, 0
    with enjoy.window("title") as show:
        import pygame

        show(envs := SimpleNamespace(render=lambda: [frame], metadata={}))
        screen = pygame.display.get_surface()
        assert screen.get_size() == (320, 420) and screen.get_at((2, 0))[:3] == (255, 0, 0)
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        with pytest.raises(Stopped):
            show(envs)


def test_normalised_scores():
    assert scores.normalized(30.5, "ALE/Breakout-v5") == 1 and scores.normalized(-20.7, "pong") == 0
    assert scores.normalized(7.5, "CoinRun") == 0.5
    assert scores.normalized(1, "Pooyan") is scores.normalized(1, "maze", "memory") is None
    assert all(scores.normalized(0, env_id) is not None for env_id in scores.SUITES["atari-57"])
