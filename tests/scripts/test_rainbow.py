"""Rainbow's parts against naive versions of them, and the whole on a toy game."""

import copy
import functools
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from copies import edited
from helpers import (
    ROOT,
    cue_games,
    random_batch,
    same,
    scalars,
    small_args,
    spaces,
    state,
    stop_at,
    summary,
    train,
    weights,
)
from torch import nn

import dqn_atari
import rainbow_atari
from cleanrl_utils import cli, enjoy
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.errors import RunError, Stopped, UsageError
from cleanrl_utils.layers import PatchConv2d
from cleanrl_utils.run import Run
from rainbow_atari import Args, Batch, NoisyLinear, ReplayBuffer

ALL_OFF = dict(noisy=False, dueling=False, double_q=False, distributional=False, n_step=1, prioritized_replay_alpha=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def toy_game(monkeypatch):
    monkeypatch.setattr(rainbow_atari, "make_envs", cue_games("rainbow"))


def networks(**flags):
    """Flags, and two networks whose values differ enough for a wrong choice to show."""
    args = Args(**{"network": "small", "hidden_size": 16} | flags)
    pair = [rainbow_atari.make_network(args, spaces("rainbow")) for _ in range(2)]
    for network in pair:
        network.draw_noise()
        for parameter in network.parameters():
            parameter.data *= 3
    return args, *pair


def batch_of(size):
    discounts = 0.97 * (torch.arange(size) % 3 > 0)
    return Batch(*random_batch("dqn", size)._replace(discounts=discounts), weights=torch.rand(size))


def naive_projection(returns, probs, support):
    """Algorithm 1 of Bellemare et al. (arXiv:1707.06887), where a return that lands on an atom keeps its mass."""
    low, high, projected = float(support[0]), float(support[-1]), np.zeros((len(returns), len(support)))
    for row, atom in np.ndindex(*returns.shape):
        place = (min(max(float(returns[row, atom]), low), high) - low) / (high - low) * (len(support) - 1)
        below, above, mass = int(np.floor(place)), int(np.ceil(place)), float(probs[row, atom])
        if below == above:
            projected[row, below] += mass
        else:
            projected[row, below] += mass * (above - place)
            projected[row, above] += mass * (place - below)
    return projected


@pytest.mark.parametrize(("low", "high", "atoms"), [(-10, 10, 51), (0, 8, 9), (-1, 3, 2), (-150, 0.5, 101)])
def test_the_projection_against_a_naive_loop(low, high, atoms):
    support = torch.linspace(low, high, atoms)
    gap = float(support[1] - support[0])
    on_the_support = [(0, 1), (gap, 1), (-2 * gap, 1), (low, 0), (high, 0), (float(support[1]), 0)]
    cases = torch.tensor([*on_the_support, (1, 0.99), (-1, 0.5), (0.3, 0), (500, 0.99), (-500, 0.99)])
    returns, probs = cases[:, :1] + cases[:, 1:] * support, torch.randn(len(cases), atoms).softmax(1)
    projected = rainbow_atari.project(returns, probs, support)
    np.testing.assert_allclose(projected, naive_projection(returns, probs, support), atol=1e-5)
    np.testing.assert_allclose(projected.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(projected[0], probs[0], atol=1e-5)


@pytest.mark.parametrize("double_q", [True, False])
def test_the_distributional_loss_against_a_naive_one(double_q):
    (args, online, target), batch = networks(double_q=double_q), batch_of(12)
    losses, mean_value = rainbow_atari.td_loss(online, target, batch, args)
    support, rows = torch.linspace(-10, 10, 51), range(12)
    with torch.no_grad():
        choices = [(net.logits(batch.next_obs).softmax(2) @ support).argmax(1) for net in (target, online)]
        probs = target.logits(batch.next_obs).softmax(2)[rows, choices[double_q]]
        wanted = naive_projection(batch.rewards[:, None] + batch.discounts[:, None] * support, probs, support)
        taken = online.logits(batch.obs).double().softmax(2)[rows, batch.actions].numpy()
    assert (choices[0] != choices[1]).any()
    np.testing.assert_allclose(losses.detach(), -(wanted * np.log(taken)).sum(1), 1e-4)
    assert float(mean_value) == pytest.approx((taken @ support.numpy()).mean(), abs=1e-4)


@pytest.mark.parametrize("double_q", [False, True])
def test_with_every_component_off_the_loss_and_its_gradients_are_dqn_s(double_q):
    args, *ours = networks(**ALL_OFF | {"double_q": double_q}, network="nature", hidden_size=512)
    theirs, batch = [dqn_atari.QNetwork(spaces("dqn")) for _ in ours], batch_of(8)
    for network, plain in zip(ours, theirs, strict=True):
        plain.load_state_dict(dict(zip(plain.state_dict(), network.state_dict().values(), strict=True)))
    losses, value = rainbow_atari.td_loss(*ours, batch, args)
    flags = dqn_atari.Args(huber_loss=True, double_q=double_q)
    loss, expected_value = dqn_atari.td_loss(*theirs, dqn_atari.Batch(*batch[:-1]), flags)
    assert losses.min() < 0.5 < losses.max()  # both parts of the Huber loss
    torch.testing.assert_close((losses.mean(), value), (loss, expected_value))
    for gradient, expected in zip(
        torch.autograd.grad(losses.mean(), ours[0].parameters()),
        torch.autograd.grad(loss, theirs[0].parameters()),
        strict=True,
    ):
        assert (gradient - expected).norm() < 1e-3 * expected.norm()


def test_a_noisy_layer_s_first_weights_mean_and_variance():
    layer, x = NoisyLinear(64, 40, std=0.5), torch.randn(64)
    assert all((sigma == 0.5 / 8).all() for sigma in (layer.weight_sigma, layer.bias_sigma))
    assert all(0.11 < mu.abs().max() <= 1 / 8 for mu in (layer.weight_mu, layer.bias_mu))
    with torch.no_grad():
        outputs = torch.stack([(layer.draw_noise(), layer(x))[1] for _ in range(4000)])
        square = (2 / np.pi) ** 0.5  # the mean of f(e)^2, which is that of |e|
        variance = (0.5 / 8) ** 2 * square * (square * x.square().sum().item() + 1)
        assert outputs.var(0).mean().item() == pytest.approx(variance, rel=0.06)
        mean = layer.eval()(x)
        assert torch.equal(mean, F.linear(x, layer.weight_mu, layer.bias_mu))
        assert (outputs.mean(0) - mean).abs().max() < 4 * (variance / 4000) ** 0.5


def test_the_noise_is_factorised_and_a_batch_shares_it():
    layer = NoisyLinear(5, 3, std=5**0.5)
    layer.draw_noise()
    with torch.no_grad():
        x = torch.cat([torch.zeros(2, 5), torch.eye(5)])
        noise = layer(x) - layer.eval()(x)
    torch.testing.assert_close(noise[:2], layer.noise[:3].expand(2, 3))
    torch.testing.assert_close(noise[2:] - noise[0], layer.noise[3:].outer(layer.noise[:3]))


def share_the_hidden_layer(network):
    network.value_head[0] = network.advantage_head[0]


def group_the_features(*groups):
    def edit(network):
        layer = NoisyLinear(576 // np.prod(groups), 51, 0.5)
        network.value_head = nn.Sequential(nn.Unflatten(1, (*groups, -1)), layer, nn.Flatten(), nn.LazyLinear(51))

    return edit


@pytest.mark.parametrize(
    "edit",
    [lambda _: None, share_the_hidden_layer, *(group_the_features(*groups) for groups in ([1], [3], [4], [3, 3]))],
    ids=["plain", "shared layer", "one group", "as many groups as games", "more groups", "a grid of groups"],
)
def test_each_game_explores_as_it_would_alone_under_its_own_draw(edit, monkeypatch):
    (_, network, _), obs, draws, signed_root = networks(), batch_of(3).obs, [], rainbow_atari.signed_root
    edit(network)
    layers = [layer for layer in network.modules() if isinstance(layer, NoisyLinear)]
    monkeypatch.setattr(rainbow_atari, "signed_root", lambda x: (draws.append(signed_root(x)), draws[-1])[1])
    before, values = network(obs), rainbow_atari.explore(network, obs)
    assert torch.equal(network(obs), before)  # an update's noise is left as it was
    assert len({float(row[0]) for draw in draws for row in draw}) == len(layers) * 3
    for game in range(3):
        for layer, draw in zip(layers, draws, strict=True):
            layer.noise.copy_(draw[game])
        torch.testing.assert_close(values[game], network(obs)[game], atol=1e-4, rtol=1e-4)


def test_dueling_streams_add_up_for_each_atom():
    _, network, _ = networks()
    features = network.network(obs := batch_of(3).obs)
    logits, advantages = network.logits(obs), network.advantage_head(features).view(3, 4, 51)
    assert features.shape == (3, 576)
    torch.testing.assert_close(logits.mean(1), network.value_head(features))
    torch.testing.assert_close(logits - logits[:, :1], advantages - advantages[:, :1])


@pytest.mark.parametrize("name", ["small", "nature"])
def test_the_convolutions_see_every_pixel(name):
    obs = batch_of(4).obs.float().requires_grad_()
    networks(network=name)[1](obs).sum().backward()
    assert obs.grad.abs().sum(0).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(
    ("depth", "layout", "size"),  # the kernel, the stride and the padding
    [
        (4, (7, 7, 0), (84, 84)),
        (32, (4, 4, 0), (12, 8)),
        (32, (5, 5, 0), (16, 15)),
        (16, (4, 2, 0), (8, 8)),
        (16, (4, 4, 2), (8, 8)),
    ],
)
def test_a_patch_convolution_is_a_plain_one(depth, layout, size, dtype):
    ours, plain = PatchConv2d(depth, 6, *layout[:2], 1 / 255, padding=layout[2]), nn.Conv2d(depth, 6, *layout)
    plain.load_state_dict(ours.state_dict())
    images = torch.randint(256, (3, depth, *size)).to(dtype)
    outputs = ours(images), plain(images / 255)
    torch.testing.assert_close(*outputs)
    direction = torch.randn(outputs[0].shape)
    gradients = (
        torch.autograd.grad(y, net.parameters(), direction) for y, net in zip(outputs, (ours, plain), strict=True)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_augmentation_shifts_and_brightens_each_stack_by_its_own_draw():
    stack = torch.randint(1, 256, (1, 4, 12, 12), dtype=torch.uint8)
    padded = F.pad(stack.float(), (4,) * 4, "replicate")
    crops = torch.cat([padded[..., y : y + 12, x : x + 12] for y in range(9) for x in range(9)])
    ratios = (rainbow_atari.augment(stack.expand(1000, -1, -1, -1))[:, None] / crops).flatten(2)
    fits = ratios.amax(2) - ratios.amin(2) < 1e-5
    assert (fits.sum(1) == 1).all() and fits.any(0).all()
    gains = ratios[fits][:, 0]
    assert (gains.min(), gains.max(), gains.std()) == pytest.approx((0.9, 1.1, 0.048), abs=2e-3)
    flat = 1.5 ** torch.arange(12.0).view(3, 4, 1, 1).expand(-1, -1, 12, 12)  # no frame may take another's pixels
    torch.testing.assert_close(rainbow_atari.augment(flat), flat, rtol=0.101, atol=0)


@pytest.mark.parametrize(("flags", "tolerance"), [({"precision": "bf16"}, 2e-2), ({"compile": True}, 1e-4)])
def test_fast_modes_agree_with_eager(flags, tolerance, monkeypatch):
    """The loss has to trace as one graph. Making its kernels would take most of a minute; the GPU check does that."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    (args, online, target), batch, results = networks(double_q=False, cuda=False), batch_of(8), []
    for mode in ({}, flags):
        losses, _ = Accelerator(Args(cuda=False, **mode)).forward(rainbow_atari.td_loss)(online, target, batch, args)
        gradients = torch.autograd.grad(losses.mean(), online.parameters())
        results.append((losses, torch.cat([gradient.flatten() for gradient in gradients])))
    (losses, gradient), (fast_losses, fast_gradient) = results
    assert fast_losses.dtype == torch.float32 and (fast_losses - losses).norm() < tolerance * losses.norm()
    assert (fast_gradient - gradient).norm() < 10 * tolerance * gradient.norm()


def test_compiled_acting_draws_new_noise_for_each_game_and_step():
    network, obs = networks()[1].requires_grad_(False), batch_of(1).obs.repeat(3, 1, 1, 1)
    explore = torch.compile(rainbow_atari.explore, backend="aot_eager", fullgraph=True)
    assert len({float(values[0]) for _ in range(2) for values in explore(network, obs)}) == 6


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_updates_are_weighted_have_new_noise_and_set_the_priorities(max_grad_norm, toy_game, monkeypatch):
    updates, priorities, td_loss, prioritize = [], [], rainbow_atari.td_loss, ReplayBuffer.prioritize

    def noting(online, target, batch, args):
        twin = copy.deepcopy(online)
        losses, _ = td_loss(twin, target, batch, args)
        (batch.weights * losses).mean().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), max_grad_norm or np.inf)
        noises = [float(network.value_head[0].noise[0]) for network in (online, target)]
        updates.append((losses.detach(), batch.weights, noises, online, twin))
        return td_loss(online, target, batch, args)

    monkeypatch.setattr(rainbow_atari, "td_loss", noting)
    monkeypatch.setattr(ReplayBuffer, "prioritize", lambda *a: (priorities.extend(a[2]), prioritize(*a)))
    run = train("rainbow", train_frequency=1, total_timesteps=120, learning_rate=1e-2, max_grad_norm=max_grad_norm)
    losses, importance, noises, online, twins = zip(*updates, strict=True)
    assert len(updates) == 40 and len(set(np.ravel(noises))) == 80
    np.testing.assert_allclose(priorities, torch.stack(losses), 1e-5)
    assert importance[-1].min() < 0.99
    torch.testing.assert_close(*([p.grad for p in network.parameters()] for network in (online[-1], twins[-1])))
    logged = scalars(run)
    np.testing.assert_allclose(logged["charts/beta"], [(40, 0.6), (80, 0.8), (120, 1)], 1e-6)
    assert {epsilon for _, epsilon in logged["charts/epsilon"]} == {0}


def test_noise_alone_explores_before_the_first_update(toy_game, monkeypatch):
    actions, add = [], ReplayBuffer.add
    monkeypatch.setattr(ReplayBuffer, "add", lambda *a: (actions.append(a[1][:2]), add(*a))[1])
    train("rainbow", learning_starts=1000, noisy_std=5)
    train("rainbow", "still", learning_starts=1000, noisy_std=0)
    first, second = np.transpose(actions)
    assert 0.3 < first[:80].mean() < 0.7 and len(set(first[80::2])) == 1
    assert 0.3 < np.mean(first[:80] == second[:80]) < 0.7  # the games do not act alike


@pytest.mark.parametrize(
    "flags", [{}, {"noisy": False, "distributional": False, "augment": True, "end_e": 0.3}], ids=["rainbow", "drq"]
)
def test_it_learns_a_late_reward_by_bootstrapping(flags, toy_game):
    fast = dict(total_timesteps=600, train_frequency=2, batch_size=8, learning_rate=1e-3, v_min=-1, v_max=2, n_atoms=7)
    run = train("rainbow", **fast, **flags, n_step=1, gamma=0.5, save_model=True, eval_episodes=16, eval_epsilon=0)
    assert summary(run)["evaluation"]["mean_return"] == 1
    network = rainbow_atari.make_network(Args(network="small", hidden_size=32, **fast, **flags), spaces("rainbow", 2))
    network.load_state_dict(weights(run))
    obs, _ = rainbow_atari.make_envs(None, [0]).reset()
    assert network.eval()(torch.from_numpy(obs)).max().item() == pytest.approx(0.5, abs=0.15)


def test_priorities_come_back_after_each_of_two_stops(toy_game, monkeypatch):
    seen, start, leave = [], Run.start, Run.__exit__

    def note(run):
        replay = run.parts.now()["replay"]
        seen.append((replay.priorities.data.tolist(), replay.priorities.count, replay.max_priority))

    monkeypatch.setattr(Run, "start", lambda run, *a, **k: (start(run, *a, **k), note(run)))
    monkeypatch.setattr(Run, "__exit__", lambda run, *a: (note(run), leave(run, *a))[1])
    for step in (110, 140):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(step, patch, signal.SIGINT)
            train("rainbow")
    assert summary(train("rainbow"))["gradient_steps"] == 20
    assert seen[1] == seen[2] != seen[3] == seen[4] and len(set(seen[1][0])) > 15 and seen[1][2] > 1


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_checkpoint(toy_game, monkeypatch):
    good = weights(train("rainbow"))
    monkeypatch.setattr(rainbow_atari, "project", lambda returns, probs, support: probs * np.nan)
    with pytest.raises(RunError, match=r"diverged by step 164.*checkpoint from step 162 is kept"):
        train("rainbow", total_timesteps=320, checkpoint_minutes=1e-9)
    assert same(weights("run"), good)


def test_a_bare_model_plays_as_its_run_did_and_needs_its_own_support():
    """Assault has 7 actions, as many as the games on which a policy is tried."""
    flags = dict(env_id="Assault", max_episode_frames=600, v_max=5)
    run = train("rainbow", **flags, save_model=True)
    (run / "rainbow_atari.cleanrl_model").rename("bare")
    assert (
        enjoy.enjoy(enjoy.Args(model_path="bare", eval_episodes=2, cuda=False)).as_dict() == summary(run)["evaluation"]
    )
    with pytest.raises(UsageError, match="--v-max 5"):
        train("rainbow", "other", **flags | {"v_max": 10}, load_model="bare")
    wide = rainbow_atari.make_network(small_args("rainbow", v_max=100), spaces("rainbow", 7))
    wide.load_state_dict(weights(run))  # as --transfer does
    assert wide.support[-1] == 100


@pytest.mark.parametrize("script", [dqn_atari, rainbow_atari])
def test_the_target_network_gets_an_edited_network_s_buffers(script):
    online, target = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    online(torch.randn(4, 2))
    script.update_target(online, target, tau=1)
    assert same(target.state_dict(), online.state_dict()) and target.running_mean.all()


def test_what_a_copy_adds_to_its_replay_comes_back():
    script = edited(
        "rainbow",
        ("        # The oldest stacks", "        self.ages, self.calls = Ring(500, np.dtype('f4')), 0\n..."),
        ("        self.steps.append(steps)\n", "...        self.calls += 1\n        self.ages.append([self.calls])\n"),
    )
    script.make_envs = cue_games("rainbow")
    script.run(total_timesteps=20)
    saved = state(script.run(total_timesteps=30))
    assert saved["parts"]["replay"]["calls"] == saved["rings"]["replay.ages"]["count"] == 15


def test_the_manual_s_agents_train(toy_game):
    page = (ROOT / "docs" / "rainbow.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^python rainbow_atari.py (.*--exp-name .*)", page, re.MULTILINE)
    brief = "--no-cuda --total-timesteps 200 --learning-starts 192 --buffer-size 200 --batch-size 2 --eval-episodes 1"
    for command in commands:
        rainbow_atari.train(cli.parse(Args, shlex.split(f"{command} {brief}")))
    found = {run.name.split("__")[1]: (summary(run), weights(run)) for run in Path("runs").iterdir()}
    assert {
        name: (result["gradient_steps"], any("value_head" in key for key in keys), len(keys))
        for name, (result, keys) in found.items()
    } == {"c51": (2, False, 10), "der": (8, True, 20), "drq": (8, True, 14)}
