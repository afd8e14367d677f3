import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import cue_games, episodes, network, scalars, summary, train

import ppo_procgen
from ppo_procgen import Args, Batch, RewardScaler, explained_variance, gae, normalize, ppo_loss, sample_actions

pytestmark = pytest.mark.quick


def column(*values):
    return torch.tensor(values, dtype=torch.float32).unsqueeze(1)


@pytest.mark.parametrize(
    ("dones", "lam", "expected"),
    [
        ((0, 0, 0), 0.5, [1 + 0.25 * 1.25, 0 + 0.25 * 5, 5]),  # the TD errors are 1, 0 and 5
        ((0, 1, 0), 0.5, [1 + 0.25 * -2, -2, 5]),
        ((0, 0, 1), 0.5, [1 + 0.25 * 0.25, 0.25, 1]),
        ((0, 0, 0), 1, [1 + 0 + 0.25 * 5 + 0.125 * 8 - 1, 0.5 * 5 + 0.25 * 8 - 2, 5]),  # plain returns, less values
    ],
)
def test_gae(dones, lam, expected):
    advantages = gae(column(1, 0, 5), column(*dones), column(1, 2, 4), torch.tensor([8.0]), gamma=0.5, lam=lam)
    assert advantages.squeeze(1).tolist() == expected


@pytest.mark.parametrize(("clip_vloss", "value_loss"), [(True, (0.64 + 4 + 0) / 6), (False, (0 + 4 + 0) / 6)])
def test_ppo_loss(clip_vloss, value_loss):
    probabilities = torch.tensor([[0.75, 0.25], [0.75, 0.25], [0.5, 0.5]], requires_grad=True)
    values = torch.tensor([1.0, 2.0, 0.0])
    batch = Batch(
        obs=None,
        actions=torch.tensor([0, 1, 0]),
        log_probs=torch.full((3,), 0.5).log(),  # so the ratios are 1.5, 0.5 and 1
        values=torch.zeros(3),
        advantages=torch.tensor([2.0, 1.0, -1.0]),
        returns=torch.tensor([1.0, 0.0, 0.0]),
    )
    stats = ppo_loss(lambda obs: (probabilities.log(), values), batch, torch.tensor(0.2), Args(clip_vloss=clip_vloss))
    policy_loss = -(1.2 * 2 + 0.5 * 1 - 1) / 3
    entropy = (2 * -(0.75 * math.log(0.75) + 0.25 * math.log(0.25)) + math.log(2)) / 3
    expected = {
        "loss": policy_loss + 0.5 * value_loss - 0.01 * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "old_approx_kl": -math.log(0.75) / 3,
        "approx_kl": (0.5 - math.log(1.5) - 0.5 - math.log(0.5)) / 3,
        "clipfrac": 2 / 3,
    }
    assert {name: value.item() for name, value in stats.items()} == pytest.approx(expected, abs=1e-6)
    stats["policy_loss"].backward()
    torch.testing.assert_close(probabilities.grad, torch.tensor([[0, 0], [0, -2 / 3], [2 / 3, 0]]))


def test_advantage_normalisation():
    assert normalize(torch.tensor([1.0, 3.0, 5.0])).tolist() == [-1, 0, 1]


def test_explained_variance():
    assert explained_variance(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 4.0])) == 0.75
    assert math.isnan(explained_variance(torch.zeros(2), torch.ones(2)))


def test_reward_scaling_uses_gamma_and_forgets_finished_episodes():
    scale = RewardScaler(2, gamma=0.5)
    # The discounted returns are (2, 0), then (1 + 4, 2), then (0 + 1, 1 + 0).
    steps = [([2, 0], [False, False]), ([4, 2], [True, False]), ([1, 0], [False, False])]
    scaled = [scale(np.array(rewards, float), np.array(dones)) for rewards, dones in steps]
    deviations = [1, np.std([2, 0, 5, 2]), np.std([2, 0, 5, 2, 1, 1])]
    expected = [np.array(rewards) / deviation for (rewards, _), deviation in zip(steps, deviations, strict=True)]
    np.testing.assert_allclose(scaled, expected, rtol=1e-3)


def test_scaled_rewards_are_clipped():
    scale = RewardScaler(1000, gamma=0.5)
    assert scale(np.array([1.0, -1.0] + [0] * 998), np.zeros(1000, bool))[:3].tolist() == [10, -10, 0]


def test_actions_follow_the_policy():
    torch.manual_seed(0)
    policy = torch.tensor([0.1, 0.6, 0.3])
    actions, log_probs, _ = sample_actions(lambda obs: (policy.log().expand(20_000, 3), None), None)
    torch.testing.assert_close(actions.bincount() / 20_000, policy, atol=0.01, rtol=0)
    torch.testing.assert_close(log_probs, policy.log()[actions])


@pytest.mark.parametrize(("scale", "pool", "parameters"), [(1, False, 626_256), (1, True, 110_160), (2, True, 409_488)])
def test_network_is_the_published_one(scale, pool, parameters):
    agent = network("ppo", model_scale=scale, pool_head=pool)
    w = {name: value.contiguous() for name, value in agent.state_dict().items()}
    assert sum(value.numel() for value in w.values()) == parameters
    torch.testing.assert_close(w["actor.weight"] @ w["actor.weight"].T, 1e-4 * torch.eye(15), atol=1e-8, rtol=0)
    assert w["critic.weight"].norm() == pytest.approx(1) and not w["actor.bias"].any() and not w["critic.bias"].any()

    def layer(x, name):
        weight, bias = w.pop(f"{name}.weight"), w.pop(f"{name}.bias")
        return F.conv2d(x, weight, bias, padding=1) if weight.dim() == 4 else F.linear(x, weight, bias)

    obs = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    x = obs.permute(0, 3, 1, 2).contiguous() / 255
    for stage in range(3):
        x = F.max_pool2d(layer(x, f"network.{stage}.conv"), 3, 2, 1)
        for block in (f"network.{stage}.res_block0", f"network.{stage}.res_block1"):
            x = x + layer(layer(x.relu(), f"{block}.conv0").relu(), f"{block}.conv1")
    hidden = layer(x.relu().mean((2, 3)) if pool else x.flatten(1).relu(), "network.5").relu()
    torch.testing.assert_close(agent(obs), (layer(hidden, "actor").log_softmax(1), layer(hidden, "critic")[:, 0]))
    assert not w


@pytest.fixture
def cue(monkeypatch):
    monkeypatch.setattr(ppo_procgen, "make_envs", cue_games("ppo"))


def test_annealing_reaches_the_optimiser_and_the_loss(cue, monkeypatch):
    clips = []
    monkeypatch.setattr(ppo_procgen, "ppo_loss", lambda *args: (clips.append(args[2].item()), ppo_loss(*args))[1])
    run = train("ppo", total_timesteps=140, anneal_lr=True, anneal_clip=True)
    steps, rates = zip(*scalars(run)["charts/learning_rate"], strict=True)
    assert steps == (32, 64, 96, 128) and rates == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4])
    assert clips == pytest.approx([0.2, 0.2, 0.15, 0.15, 0.1, 0.1, 0.05, 0.05])
    saved = torch.load(run / "checkpoint/state.pt")["parts"]["optimizer"]["param_groups"][0]
    assert float(saved["lr"]) == pytest.approx(1.25e-4) and saved["eps"] == 1e-5


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 3 * 3 * 2), (1e-12, 3 * 1 * 2)])
def test_kl_stop_is_checked_after_each_epoch(cue, target_kl, updates):
    assert summary(train("ppo", update_epochs=3, target_kl=target_kl, learning_rate=0.01))["gradient_steps"] == updates


def learn_cue_game(**flags):
    run = train("ppo", total_timesteps=1920, num_envs=16, num_steps=8, update_epochs=2, learning_rate=1e-3, **flags)
    return np.mean([score for _, score, _ in episodes(run)[-128:]])


def test_learns_an_image_task(cue):
    assert learn_cue_game() > 0.9


def test_the_task_is_not_learned_with_a_broken_loss(cue, monkeypatch):
    def misaligned(agent, batch, clip_coef, args):
        return ppo_loss(agent, batch._replace(advantages=batch.advantages.roll(1)), clip_coef, args)

    monkeypatch.setattr(ppo_procgen, "ppo_loss", misaligned)
    assert learn_cue_game() < 0.7


@pytest.mark.parametrize(
    ("name", "shapes", "divisor"),
    [
        ("cnn", [(32, 3, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 4 * 4 * 64), (15, 512), (1, 512)], 255),
        ("cnn_small", [(8, 3, 8, 8), (16, 8, 4, 4), (128, 6 * 6 * 16), (15, 128), (1, 128)], 255),
        ("conv_only", [(32, 3, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (15, 4096), (1, 4096)], 255),
        ("mlp", [(64, 12288), (64, 64), (15, 64), (1, 64)], 1),
    ],
)
def test_the_other_networks_are_those_of_openai_baselines(name, shapes, divisor):
    agent, obs = network("ppo", network=name), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    tensors = list(agent.state_dict().values())
    assert [tuple(weight.shape) for weight in tensors[::2]] == shapes and not any(bias.any() for bias in tensors[1::2])
    hidden, paddings = obs.permute(0, 3, 1, 2) / divisor, (2, 1, 1) if name == "conv_only" else (0, 0, 0)
    for i, weight in enumerate(tensors[:-4:2]):
        rows = weight.flatten(1)
        if name == "conv_only":
            bound = (6 / (weight[0].numel() + weight[:, 0].numel())) ** 0.5
            assert 0.99 * bound < rows.max() <= bound
        else:
            torch.testing.assert_close(rows @ rows.T, 2 * torch.eye(len(rows)), atol=1e-4, rtol=0)
        if weight.dim() == 4:
            hidden = F.conv2d(hidden, weight, stride=(4, 2, 1)[i], padding=paddings[i]).relu()
        else:
            hidden = (torch.tanh if name == "mlp" else torch.relu)(hidden.flatten(1) @ weight.T)
    torch.testing.assert_close(agent(obs)[1], hidden.flatten(1) @ tensors[-2][0], atol=1e-3, rtol=1e-3)
