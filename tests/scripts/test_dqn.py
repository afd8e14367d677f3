import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import cue_games, episodes, network, scalars, summary, train
from torch import nn

import dqn_atari
from dqn_atari import Args, Batch, linear_schedule, td_loss, td_target, update_target

pytestmark = pytest.mark.quick


def table(rows):
    """A network that looks up observation i's values in row i."""
    return nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False)


ONLINE, TARGET = [[1.0, 2.0], [5.0, 3.0]], [[0.0, 0.0], [4.0, 10.0]]
BATCH = Batch(
    obs=torch.tensor([0, 0]),
    actions=torch.tensor([0, 1]),
    rewards=torch.tensor([1.0, 1.5]),
    discounts=torch.tensor([0.5, 0.0]),
    next_obs=torch.tensor([1, 1]),
)


@pytest.mark.parametrize(("double_q", "expected"), [(False, [1 + 0.5 * 10, 1.5]), (True, [1 + 0.5 * 4, 1.5])])
def test_td_targets(double_q, expected):
    assert td_target(table(ONLINE), table(TARGET), BATCH, double_q).tolist() == expected


@pytest.mark.parametrize(
    ("flags", "loss", "gradient"),
    [
        ({}, (25 + 0.25) / 2, [-5, 0.5]),  # the errors are 1 - 6 and 2 - 1.5
        ({"huber_loss": True}, (4.5 + 0.125) / 2, [-0.5, 0.25]),
        ({"double_q": True}, (4 + 0.25) / 2, [-2, 0.5]),
    ],
)
def test_td_loss_and_its_gradient(flags, loss, gradient):
    online, target = table(ONLINE), table(TARGET)
    value, mean_q = td_loss(online, target, BATCH, Args(**flags))
    value.backward()
    assert (value.item(), mean_q.item()) == (loss, 1.5)
    assert online.weight.grad.tolist() == [gradient, [0, 0]] and target.weight.grad is None


@pytest.mark.parametrize(("tau", "expected"), [(1, ONLINE), (0.25, [[0.25, 0.5], [4.25, 8.25]])])
def test_target_update(tau, expected):
    target = table(TARGET)
    update_target(table(ONLINE), target, tau)
    assert target.weight.tolist() == expected


def test_epsilon_schedule():
    assert [linear_schedule(1, 0.2, 100, step) for step in (0, 50, 100, 500)] == pytest.approx([1, 0.6, 0.2, 0.2])
    assert linear_schedule(1, 0.2, 0, 0) == 0.2


def test_network_is_the_published_one():
    q_network = network("dqn", actions=6)
    w = {name.removeprefix("network."): value.contiguous() for name, value in q_network.state_dict().items()}
    assert list(w) == [f"{layer}.{kind}" for layer in (0, 2, 4, 7, 9) for kind in ("weight", "bias")]
    assert sum(value.numel() for value in w.values()) == 1_687_206
    obs = torch.randint(256, (3, 4, 84, 84), dtype=torch.uint8)
    x = obs / 255
    for layer, stride in ((0, 4), (2, 2), (4, 1)):
        x = F.conv2d(x, w[f"{layer}.weight"], w[f"{layer}.bias"], stride).relu()
    expected = F.linear(F.linear(x.flatten(1), w["7.weight"], w["7.bias"]).relu(), w["9.weight"], w["9.bias"])
    floats = obs.float()
    torch.testing.assert_close(q_network(obs), expected)
    torch.testing.assert_close(q_network(floats), expected)
    assert torch.equal(floats, obs)


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_schedules_count_steps_whatever_the_number_of_games(num_envs, monkeypatch):
    monkeypatch.setattr(dqn_atari, "make_envs", cue_games("dqn"))
    flags = dict(total_timesteps=1608, learning_starts=100, train_frequency=167, target_network_frequency=501)
    run = train("dqn", num_envs=num_envs, start_e=1, end_e=1, **flags)
    counts = summary(run)
    assert (counts["global_step"], counts["gradient_steps"], counts["target_updates"]) == (1608, 9, 3)


def test_learning_can_start_at_step_0(monkeypatch):
    monkeypatch.setattr(dqn_atari, "make_envs", cue_games("dqn"))
    run = train("dqn", total_timesteps=32, learning_starts=0, buffer_size=24, num_envs=8, n_step=3)
    assert summary(run)["gradient_steps"] == 8


def learn_cue_game(monkeypatch, **flags):
    monkeypatch.setattr(dqn_atari, "make_envs", cue_games("dqn"))
    sizes = dict(total_timesteps=800, learning_starts=80, buffer_size=400, num_envs=8, batch_size=8, train_frequency=8)
    run = train("dqn", **sizes, learning_rate=5e-4, gamma=0.9, exploration_fraction=0.6, end_e=0, **flags)
    return np.mean([score for _, score, _ in episodes(run)[-80:]]), run


def test_learns_an_image_task_that_needs_bootstrapping(monkeypatch):
    score, run = learn_cue_game(monkeypatch)
    assert score > 0.95
    epsilon = dict(scalars(run)["charts/epsilon"])  # logged after the vector step that used it
    assert [epsilon[step] for step in (40, 240, 800)] == pytest.approx([1 - 32 / 480, 1 - 232 / 480, 0])


def test_the_task_is_not_learned_with_a_broken_loss(monkeypatch):
    def wrong_sign(q_network, target_network, batch, args):
        return td_loss(q_network, target_network, batch._replace(discounts=-batch.discounts), args)

    monkeypatch.setattr(dqn_atari, "td_loss", wrong_sign)
    assert learn_cue_game(monkeypatch)[0] < 0.7
