"""No wrong result with exit code 0: divergence, seeds, pictures, and what a loaded model means."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from copies import edited
from helpers import (
    EVERY_SCRIPT,
    SCRIPTS,
    contents,
    cue_games,
    episodes,
    network,
    same,
    small_args,
    train,
    weights,
)

from benchmarks.scripts import flags_of
from cleanrl_utils import enjoy, load_agent
from cleanrl_utils.errors import RunError, UsageError
from cleanrl_utils.evals import loop
from cleanrl_utils.run import Run
from cleanrl_utils.storage import models


@pytest.mark.parametrize(("algorithm", "harm"), [("dqn", np.nan), *((algorithm, 1e38) for algorithm in SCRIPTS)])
def test_a_diverged_agent_replaces_nothing(algorithm, harm, monkeypatch):
    """Weights of 1e38 are finite, and the outputs are not. No loss shows it, since it comes after the last update."""
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    flags = dict(save_model=True, eval_every=32, save_every=32)
    run, evaluate = train(algorithm, total_timesteps=32, **flags), Run.evaluate_if_due

    def spoil(run):
        if run.count.global_step == 64:
            for parameter in run.parts.network.parameters():
                parameter.data.fill_(harm)
        evaluate(run)

    def kept():
        return {path: content for path, content in contents(run).items() if path.suffix in (".cleanrl_model", ".pt")}

    before = kept()
    monkeypatch.setattr(Run, "evaluate_if_due", spoil)
    for total in (96, 64):  # in an evaluation along the way, and at the end
        with pytest.raises(RunError, match=r"diverged by step 64.*checkpoint from step 32 is kept"):
            train(algorithm, total_timesteps=total, **flags)
        assert before.items() <= kept().items() and not (run / "summary.json").exists()
        assert not (run / "snapshots/64.cleanrl_model").exists()


def test_one_huge_update_is_not_a_finished_run():
    with pytest.raises(RunError, match="output of the network's"):
        train("dqn", learning_rate=1e30, total_timesteps=84)
    assert not Path("run/summary.json").exists()


def test_a_model_whose_outputs_are_not_finite_is_not_played():
    agent = network("ppo")
    for parameter in agent.parameters():
        parameter.data.fill_(1e30)
    models.save(Path("model"), agent, "ppo", {"env_id": "maze"})
    with pytest.raises(RunError, match="not finite"):
        enjoy.enjoy(enjoy.Args(model_path="model", eval_episodes=1, cuda=False))
    with pytest.raises(RunError, match="not finite"):
        load_agent("model").act(np.ones((1, 64, 64, 3), np.uint8))


def test_a_user_s_own_games_are_seeded_in_a_copy_of_a_script():
    script = edited(
        "ppo",
        ("obs.permute(0, 3, 1, 2) / self.divisor", "obs"),
        ("count_features(layers, shape)\n  ", "64\n  "),
    )
    script.make_envs = lambda args, seeds, name=None: SCRIPTS["ppo_gym"].make_envs(SCRIPTS["ppo_gym"].Args(), seeds)
    first, again, other = (script.run(f"run{i}", network="mlp", seed=seed) for i, seed in enumerate((1, 1, 2)))
    assert same(weights(first), weights(again)) and episodes(first) == episodes(again) != episodes(other)


@pytest.mark.parametrize("algorithm", ["dqn", "pqn"])
def test_an_agent_is_played_on_the_picture_that_it_learned(algorithm):
    flags = dict(env_id="Zaxxon", noop_max=0, total_timesteps=16)
    script, run = SCRIPTS[algorithm], train(algorithm, **flags)
    models.save(Path("released"), network(algorithm, 18), algorithm, flags)

    def frames(envs):
        envs.reset()
        return np.array([envs.step(np.array([step % 18]))[0] for step in range(60)])

    in_training = frames(script.make_envs(small_args(algorithm, **flags), [1]))
    in_colour = frames(script.make_envs(small_args(algorithm, **flags, env_backend="gymnasium", grey_first=False), [1]))
    assert np.array_equal(frames(load_agent(run).make_envs([1])), in_training)
    assert np.array_equal(frames(load_agent("released").make_envs([1])), in_colour) and (in_colour != in_training).any()


def test_a_released_run_on_the_wrappers_goes_on_with_its_own_picture():
    path = train("dqn", env_backend="gymnasium", total_timesteps=8) / "config.json"
    saved = json.loads(path.read_text())
    del saved["args"]["grey_first"]
    path.write_text(json.dumps(saved))
    SCRIPTS["dqn"].train(SCRIPTS["dqn"].Args(resume="run", total_timesteps=16))
    assert json.loads(path.read_text())["args"]["grey_first"] is False


def test_a_transfer_names_what_has_changed_its_meaning(capsys):
    flags = dict(total_timesteps=16, model_scale=0.25)
    train("pqn", "source", **flags, env_id="Pong", frame_differences=True)
    train("pqn", **flags, env_id="Qbert", load_model="source", transfer=True)
    said = capsys.readouterr().out
    assert "Its weights were trained with --frame-differences." in said


@pytest.mark.quick
def test_numbers_that_come_as_text_are_read_or_named():
    flags = dict(learning_rate="1e-3", total_timesteps=9.6e1, target_kl="5", seed=np.int64(1))
    assert same(weights(train("ppo_gym", **flags)), weights(train("ppo_gym", "plain", learning_rate=1e-3)))
    for bad, cause in (({"gamma": "high"}, "--gamma takes a number"), ({"gae": "false"}, "--gae takes True or False")):
        with pytest.raises(UsageError, match=cause):
            train("ppo_gym", "bad", **bad)


@EVERY_SCRIPT
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_loaded_agent_acts_as_enjoy_does_and_its_network_exports(algorithm):
    flags = flags_of(SCRIPTS[algorithm], max_episode_frames=230, eval_epsilon=0.3, frame_differences=True)
    run = train(algorithm, total_timesteps=96, **flags)
    agent, by_enjoy = load_agent(run), []
    with pytest.MonkeyPatch.context() as patch:
        act = loop.act
        patch.setattr(loop, "act", lambda *inputs: by_enjoy.append(act(*inputs)) or by_enjoy[-1])
        length = enjoy.enjoy(enjoy.Args(run_dir="run", eval_episodes=1, cuda=False)).lengths[0]
    envs, ours = agent.make_envs(), []
    obs, _ = envs.reset()
    for _ in range(length):
        ours.append(agent.act(obs))
        obs = envs.step(ours[-1])[0]
    same_actions = np.allclose([actions[0] for actions in ours], [actions[0] for actions in by_enjoy], atol=1e-6)
    assert same_actions and not agent.network.training

    inputs = (torch.from_numpy(obs),)
    if algorithm == "ppo_lstm":
        inputs += (torch.tensor([True, False]), torch.rand(2, 2, 16))
    for exported in (torch.export.export(agent.network, inputs).module(), torch.jit.script(agent.network)):
        torch.testing.assert_close(exported(*inputs), agent.network(*inputs))
