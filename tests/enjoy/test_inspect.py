"""`enjoy --inspect` shows the numbers and the buttons of the game that was really played."""

from pathlib import Path

import numpy as np
import pytest
import torch
from copies import edited
from helpers import SCRIPTS, network, small_args, spaces, train, video_frames, weights

from cleanrl_utils import enjoy
from cleanrl_utils.enjoy import inspector
from cleanrl_utils.envs import ids, procgen
from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import models


@pytest.fixture
def drawn(monkeypatch):
    decisions, draw = [], inspector.draw
    monkeypatch.setattr(inspector, "draw", lambda now, *titles: decisions.append(now) or draw(now, *titles))
    return decisions


def observations(decisions, scale=255):
    """Back from what the first convolution was given."""
    return torch.from_numpy(np.stack([scale * now.inputs for now in decisions])).round().byte()


def test_atari_shows_each_action_s_value_and_the_raw_score(drawn, monkeypatch):
    monkeypatch.setattr(ids, "ATARI", ids.ATARI._replace(max_steps=45))
    torch.manual_seed(0)
    q_network = network("pqn", actions=9)
    models.save(Path("model"), q_network, "pqn", {"env_id": "MsPacman", "noop_max": 400})
    enjoy.enjoy(enjoy.Args(model_path="model", inspect=True, eval_episodes=2, eval_epsilon=0, cuda=False))
    values, (scores, best_values, _) = q_network(observations(drawn)).detach().numpy(), drawn[-1].history.T
    np.testing.assert_allclose([now.numbers for now in drawn], values, atol=1e-4)
    np.testing.assert_allclose(best_values, values.max(1), atol=1e-4)
    assert [now.action for now in drawn] == values.argmax(1).tolist() and drawn[-1].step == 44
    assert drawn[0].names[:3] == ["NOOP", "UP", "RIGHT"] and drawn[0].kind == "Value"
    assert scores[-1] >= 10 and all(score % 10 == 0 for score in scores)

    meta, frames = video_frames(next(Path("videos").glob("*-inspect/*.mp4")))
    assert meta["size"] == (1280, 720) and len(frames) == 45
    colour = frames[0][130:680, 40:459].mean((0, 1))
    np.testing.assert_allclose(colour, drawn[0].screen.mean((0, 1)), atol=4)


def test_rainbow_shows_expected_values_without_noise_and_its_frames(drawn):
    run = train("rainbow", max_episode_frames=70, total_timesteps=2)
    enjoy.enjoy(enjoy.Args(run_dir="run", inspect=True, eval_episodes=1, cuda=False))
    q_network = SCRIPTS["rainbow"].make_network(small_args("rainbow"), spaces("rainbow")).requires_grad_(False)
    q_network.load_state_dict(weights(run))
    probs = q_network.eval().logits(observations(drawn, scale=1)).softmax(2)
    np.testing.assert_allclose([now.numbers for now in drawn], probs @ torch.linspace(-10, 10, 51), atol=1e-5)
    assert len(drawn) == 8 and drawn[0].kind == "Value"


def test_a_recurrent_agent_shows_probabilities_and_plays_as_it_does_unwatched(drawn, monkeypatch):
    monkeypatch.setattr(ids, "PROCGEN", ids.PROCGEN._replace(max_steps=12))
    run = train("ppo_lstm", network="cnn", learning_rate=0.01)
    watched = enjoy.enjoy(enjoy.Args(run_dir=str(run), inspect=True, cuda=False))
    assert watched == enjoy.enjoy(enjoy.Args(run_dir=str(run), cuda=False))
    agent = network("ppo_lstm", network="cnn", lstm_size=16)
    agent.load_state_dict(torch.load(run / "checkpoint/state.pt")["parts"]["agent"])
    obs = observations(drawn).permute(0, 2, 3, 1)
    log_probs, values, _ = agent.requires_grad_(False)(obs, torch.arange(12) == 0, torch.zeros(1, 2, 16))
    np.testing.assert_allclose([now.numbers for now in drawn], log_probs.exp(), atol=1e-5)
    np.testing.assert_allclose(drawn[-1].history[:, 1], values, atol=1e-5)


@pytest.mark.parametrize(("name", "axis", "sign"), [("LEFT", 1, -1), ("RIGHT", 1, 1), ("UP", 0, -1), ("DOWN", 0, 1)])
def test_procgen_s_actions_have_the_right_names(name, axis, sign):
    def place(action):
        envs = procgen.ProcgenPool("bigfish", [0])
        envs.reset()
        for move in ["UP"] * 10 + [action] * 4:
            obs = envs.step(np.array([procgen.ACTIONS.index(move)]))[0][0].astype(int)
        return obs

    still, moved = place("NOOP"), place(name)
    change = (moved[..., 1] - moved[..., 2]) - (still[..., 1] - still[..., 2])  # the fish is green
    shift = np.argwhere(change > 30).mean(0) - np.argwhere(change < -30).mean(0)
    assert sign * shift[axis] > 2 * abs(shift[1 - axis])


def test_the_input_is_shown_as_the_convolutions_get_it(drawn, monkeypatch):
    monkeypatch.setattr(ids, "ATARI", ids.ATARI._replace(max_steps=1))
    flags = {"frame_differences": True, "model_scale": 0.25}
    models.save(Path("model"), network("pqn", **flags), "pqn", {"env_id": "Breakout", **flags})
    enjoy.enjoy(enjoy.Args(model_path="model", inspect=True, eval_episodes=1, cuda=False))
    tiles = dict(inspector.tiles(drawn[0].inputs))
    assert (tiles["Channel 1 of 4"] == 127).all() and tiles["Channel 4 of 4"].max() == 255  # nothing has moved yet

    planes = np.random.default_rng(0).integers(256, size=(6, 64, 64), dtype=np.uint8)
    assert np.array_equal(dict(inspector.tiles(planes / 255))["Channel 6 of 6"], planes[5])
    assert np.array_equal(dict(inspector.tiles(planes[:3]))["In colour"], planes[:3].transpose(1, 2, 0))


def test_a_network_with_no_convolution_shows_the_observation(drawn):
    run = train("ppo_gym", env_kwargs='{"max_episode_steps": 3}')
    enjoy.enjoy(enjoy.Args(run_dir=str(run), inspect=True, cuda=False))
    assert drawn[-1].history[:, 0].tolist() == [0, 1, 2] and drawn[0].inputs.shape == (1, 1, 4)
    assert drawn[0].kind == "Probability" and drawn[0].names == ["Action 0", "Action 1"]


def test_a_network_with_no_number_for_each_action_is_refused():
    old = "return self.network(obs.to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255))"
    edited("dqn", (old, "return self.network(obs / 255)[:, :3]")).run(total_timesteps=8)
    with pytest.raises(UsageError, match="a number for each action"):
        enjoy.enjoy(enjoy.Args(run_dir="run", inspect=True, cuda=False))
    assert not Path("videos").exists()
