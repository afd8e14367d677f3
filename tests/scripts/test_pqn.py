"""PQN's targets, network and loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import cue_games, episodes, network, scalars, summary, train
from torch import nn

import pqn_atari


def naive_target(rewards, terminals, dones, next_values, gamma, lam):
    """For the first step of one game: its n-step returns, weighted by (1 - lambda) lambda^(n - 1)."""
    last = next(t for t, done in enumerate([*dones[:-1], True]) if done)
    returns = [
        sum(gamma**k * rewards[k] for k in range(t + 1)) + (0 if terminals[t] else gamma ** (t + 1) * next_values[t])
        for t in range(last + 1)
    ]
    return sum((1 - lam) * lam**t * value for t, value in enumerate(returns[:-1])) + lam**last * returns[-1]


def naive_targets(*columns, gamma, lam):
    steps, games = np.shape(columns[0])
    own = [[np.asarray(column)[:, game] for column in columns] for game in range(games)]
    return [[naive_target(*(column[t:] for column in game), gamma, lam) for game in own] for t in range(steps)]


@pytest.mark.parametrize("lam", [0, 0.65, 1])
@pytest.mark.parametrize("seed", range(5))
def test_targets_are_the_weighted_sum_of_n_step_returns(seed, lam):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 14), rng.integers(1, 5)
    (rewards, next_values), (terminals, cuts) = rng.normal(size=(2, *shape)), rng.random((2, *shape)) < 0.15
    columns = rewards, terminals, terminals | cuts, next_values
    expected = naive_targets(*columns, gamma=0.9, lam=lam)
    np.testing.assert_allclose(pqn_atari.q_lambda_targets(*columns, 0.9, lam), expected, atol=1e-5)


class Diary(gym.vector.VectorWrapper):
    """Notes each step, with the frame that it truly led to."""

    def __init__(self, env, steps):
        super().__init__(env)
        self.steps = steps

    def reset(self, **options):
        self.obs, infos = self.env.reset(**options)
        return self.obs, infos

    def step(self, actions):
        before, result = self.obs.copy(), self.env.step(actions)
        self.obs, rewards, terminals, cuts, infos = result
        led_to = [infos["final_obs"][i] if done else self.obs[i] for i, done in enumerate(terminals | cuts)]
        over = infos.get("_episode", infos.get("final_info", {}).get("_episode", np.zeros(len(cuts), bool)))
        self.steps.append((before, actions.copy(), rewards, terminals, cuts, over, np.stack(led_to)))
        return result


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_the_loop_learns_the_right_targets_across_lives_games_and_time_limits(backend, monkeypatch):
    steps, batches, make_envs, td_loss = [], [], pqn_atari.make_envs, pqn_atari.td_loss
    monkeypatch.setattr(pqn_atari, "make_envs", lambda *inputs: Diary(make_envs(*inputs), steps))
    monkeypatch.setattr(pqn_atari, "td_loss", lambda *inputs: (batches.append(inputs[1]), td_loss(*inputs))[1])
    monkeypatch.setattr(torch, "randperm", torch.arange)
    flags = dict(num_envs=3, num_steps=180, total_timesteps=540, num_minibatches=6, end_e=0.9, env_backend=backend)
    flags["max_episode_frames"] = 30 + 4 * 170  # about as long as a game of random play
    run = train("pqn", **flags, learning_rate=1e-30, save_every=540, gamma=0.9, q_lambda=0.7)

    q_network = network("pqn").requires_grad_(False)
    q_network.load_state_dict(torch.load(run / "snapshots/540.cleanrl_model"))
    obs, actions, rewards, terminals, cuts, over, led_to = map(np.array, zip(*steps, strict=True))
    assert (terminals & ~over).any() and (terminals & over).any() and (cuts & ~terminals).any() and rewards.any()
    next_values = q_network(torch.from_numpy(led_to).flatten(0, 1)).amax(1).view(180, 3)
    expected = naive_targets(rewards, terminals, terminals | cuts, next_values, gamma=0.9, lam=0.7)
    learned = pqn_atari.Batch(*map(torch.cat, zip(*[b for b in batches if len(b.obs) == 90], strict=True)))
    np.testing.assert_allclose(learned.targets.view(180, 3), expected, atol=1e-4)
    assert np.array_equal(learned.obs, obs.reshape(540, 4, 84, 84)) and np.array_equal(learned.actions, actions.flat)


@pytest.mark.parametrize("channel_norm", [False, True])
def test_the_network_is_the_plain_one(channel_norm):
    torch.manual_seed(0)
    ours, x = network("pqn", channel_norm=channel_norm), torch.randint(256, (3, 4, 84, 84), dtype=torch.uint8)
    first = ours.network[0].weight.flatten(1)
    torch.testing.assert_close(first @ first.T, 2 * torch.eye(32), atol=1e-5, rtol=0)
    weights = {name: tensor.add_(0.1 * torch.randn(tensor.shape)) for name, tensor in ours.state_dict().items()}
    hidden = x / 255
    for i, stride in ((0, 4), (3, 2), (6, 1)):
        hidden = nn.functional.conv2d(hidden, weights[f"network.{i}.weight"], weights[f"network.{i}.bias"], stride)
        variance, mean = torch.var_mean(hidden, 1 if channel_norm else (1, 2, 3), correction=0, keepdim=True)
        gain, bias = (weights[f"network.{i + 1}.{name}"] for name in ("weight", "bias"))
        assert gain.shape == hidden.shape[1 : 2 if channel_norm else 4]
        gain, bias = (tensor[:, None, None] if channel_norm else tensor for tensor in (gain, bias))
        hidden = ((hidden - mean) / (variance + 1e-5).sqrt() * gain + bias).relu()
    top = nn.Sequential(nn.Flatten(), nn.Linear(3136, 512), nn.LayerNorm(512), nn.ReLU(), nn.Linear(512, 4))
    top.load_state_dict(dict(zip(top.state_dict(), list(weights.values())[-6:], strict=True)))
    torch.testing.assert_close(ours(x), top(hidden), atol=1e-4, rtol=1e-4)


def test_frame_differences_and_a_small_head():
    ours = network("pqn", model_scale=0.5, frame_differences=True, head_gain=0.05)
    obs, seen = torch.zeros(1, 4, 84, 84), []
    obs[0] += torch.tensor([51.0, 102, 204, 153]).view(4, 1, 1)
    obs[0, 3, :42] = 51
    before = obs.clone()
    ours.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, ::42, 0]))
    ours(obs)
    torch.testing.assert_close(seen[0], torch.tensor([[0, -0.4], [0.2, -0.2], [0.6, 0.2], [-0.2, 0.2]]))
    assert torch.equal(obs, before) and ours.network[10].weight.shape == (256, 32 * 49)
    torch.testing.assert_close(ours.network[13].weight.norm(dim=1), torch.full((4,), 0.05))


def test_the_loss_is_the_mean_squared_error_of_the_actions_taken():
    batch = pqn_atari.Batch(torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([1, 0]), torch.tensor([4.0, 2]))
    assert pqn_atari.td_loss(lambda obs: obs, batch) == {"loss": (4 + 1) / 2, "q_values": 2.5}


def test_it_learns_a_late_reward_on_schedule(monkeypatch):
    monkeypatch.setattr(pqn_atari, "make_envs", cue_games("pqn"))
    flags = dict(num_envs=8, num_steps=4, total_timesteps=650, exploration_fraction=0.4, end_e=0, eval_epsilon=0)
    run = train("pqn", **flags, learning_rate=1e-3, save_model=True, eval_episodes=16, env_id="Pong")
    assert summary(run)["evaluation"]["mean_return"] == 1 and summary(run)["gradient_steps"] == 40
    logged, scores = scalars(run), [score for _, score, _ in episodes(run)]
    assert np.mean(scores[:40]) < 0.8 and {"losses/td_loss", "losses/q_values", "charts/SPS"} < logged.keys()
    steps, rates = np.array(logged["charts/learning_rate"]).T
    np.testing.assert_allclose(rates, 1e-3 * (1 - (steps - 32) / 640), rtol=1e-5)
    np.testing.assert_allclose(np.array(logged["charts/epsilon"])[:, 1], (1 - (steps - 8) / 260).clip(0), atol=1e-6)
    assert logged["charts/avg_episodic_return"][2][1] == pytest.approx(np.mean(scores[28:48]))
