"""BBF's parts against naive versions of them, and the whole on a toy game."""

import functools
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import cue_games, same, scalars, small_args, spaces, state, stop_at, summary, train, weights
from test_replay import RandomGame, naive_transition, stacked
from torch import nn

import bbf_atari
from bbf_atari import Args, Batch, ReplayBuffer
from cleanrl_utils import cli
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.errors import Stopped, UsageError
from cleanrl_utils.storage import checkpoint
from cleanrl_utils.storage.checkpoint import Checkpoint

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def toy_game(monkeypatch):
    monkeypatch.setattr(bbf_atari, "make_envs", cue_games("bbf"))


def networks(**flags):
    args = small_args("bbf", **{"jumps": 3} | flags)
    return args, *(bbf_atari.make_network(args, spaces("bbf")) for _ in range(2))


def batch_of(size, jumps=3):
    obs = torch.randint(256, (2 + jumps, size, 4, 84, 84), dtype=torch.uint8)
    is_reached = torch.arange(jumps).unsqueeze(1) < torch.arange(size) % (jumps + 1)
    discounts = 0.9 * (torch.arange(size) % 3 > 0)
    return Batch(obs[1:], torch.randint(4, (jumps, size)), is_reached, 4 * torch.randn(size), discounts, obs[0])


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(12))
def test_returns_and_sequences_match_a_naive_buffer(seed):
    """Random sizes, lives, time limits, wraps, and resumes through a real checkpoint."""
    rng = np.random.default_rng(seed)
    count, longest, jumps = (int(rng.integers(1, high)) for high in (4, 7, 6))
    room = count * max(longest, jumps) + int(rng.integers(40))
    args = Args(num_envs=count, start_n_step=longest, n_step=1, jumps=jumps, buffer_size=room)
    ending = rng.choice([0.03, 0.1, 0.3], size=2)
    envs = stacked(lambda: RandomGame(rng, ending), count)
    replay, history, resumes = ReplayBuffer(args, (4, 2, 3), CPU), [], True
    for row in range(50):
        if resumes:
            Checkpoint(Path(f"saved{row}")).save({"parts": checkpoint.export({"replay": replay})})
            replay, store = ReplayBuffer(args, (4, 2, 3), CPU), Checkpoint(Path(f"saved{row}"))
            store.load(checkpoint.read_state(store.folder), {"replay": replay})
            replay.begin(obs := envs.reset()[0])
        actions, resumes = rng.integers(18, size=count), rng.random() < 0.08
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        replay.add(actions, rewards, terminations, truncations, next_obs, infos)
        history.append(
            [
                {"obs": obs[i], "action": actions[i], "reward": rewards[i], "terminal": terminations[i]}
                | {"breaks": truncations[i] or resumes}
                | {"next_obs": infos["final_obs"][i] if terminations[i] or truncations[i] else next_obs[i]}
                for i in range(count)
            ]
        )
        obs = next_obs
        assert (len(replay) > 0) == (row + 1 >= max(longest, jumps))
        if not len(replay):
            continue

        ids, n_step, gamma = replay.oldest + np.arange(len(replay)), int(rng.integers(1, longest + 1)), rng.random()
        batch = Batch(*(tensor.numpy() for tensor in replay.get(ids, n_step, gamma)))
        for column, (start, env) in enumerate(zip(*np.divmod(ids, count), strict=True)):
            first, _, total, discount, last = naive_transition(history, start, env, n_step, gamma)
            assert np.array_equal(batch.obs[0, column], first)
            assert (batch.rewards[column], batch.discounts[column]) == pytest.approx((total, discount), abs=1e-5)
            assert discount == 0 or np.array_equal(batch.next_obs[column], last)
            goes_on = True
            for k in range(jumps):
                step = history[start + k][env]
                goes_on = goes_on and not step["terminal"]
                assert (batch.actions[k, column], batch.is_reached[k, column]) == (step["action"], goes_on)
                assert not goes_on or np.array_equal(batch.obs[k + 1, column], step["next_obs"])
                goes_on = goes_on and not step["breaks"]


@pytest.mark.quick
def test_n_and_gamma_follow_the_paper_s_schedule():
    for updates in range(0, 12_000, 37):
        share = min(updates / 10_000, 1)
        assert bbf_atari.anneal(Args(), updates) == pytest.approx((round(10 * 0.3**share), 1 - 0.03 * 0.1**share))
    assert bbf_atari.anneal(Args(anneal_updates=0), 0) == (3, 0.997)
    assert bbf_atari.anneal(Args(gamma=1), 0) == (10, 0.97)


@pytest.mark.quick
def test_the_paper_s_network_has_the_paper_s_sizes():
    with torch.device("meta"):
        network = bbf_atari.make_network(Args(), spaces("bbf", 18))
    convolutions = [layer for layer in network.encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == [64] * 5 + [128] * 10
    assert network.projection[0].weight.shape == (2048, 128 * 11 * 11)
    assert network.transition[0].weight.shape == (128, 128 + 18, 3, 3)


@pytest.mark.quick
@pytest.mark.parametrize("flags", [{"network": "impala"}, {"network": "nature", "layer_norm": True, "double_q": False}])
def test_the_loss_and_its_gradient_equal_a_calculation_sample_by_sample(flags):
    (args, online, target), batch, atoms = networks(**flags), batch_of(4), np.linspace(-10, 10, 51)

    def normalized(x):
        if args.layer_norm:  # whose gains and biases begin as 1 and 0
            return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()
        return (x - x.min()) / (x.max() - x.min() + 1e-5)

    def encode(net, obs):
        return normalized(functools.reduce(lambda x, layer: layer(x), list(net.encoder)[:-1], obs[None])[0])

    def hidden(net, latent):
        plain = net.projection[0](latent.permute(1, 2, 0).flatten())
        return normalized(plain) if args.layer_norm else plain

    def probs(net, obs):
        features = hidden(net, encode(net, obs)).relu()
        advantages = net.advantage_head(features).view(4, 51)
        return (net.value_head(features) + advantages - advantages.mean(0)).softmax(1)

    td_loss = spr_loss = 0
    for i in range(4):
        with torch.no_grad():
            best = (probs(online if args.double_q else target, batch.next_obs[i]).numpy() @ atoms).argmax()
            wanted = torch.zeros(52)
            for atom, mass in zip(atoms, probs(target, batch.next_obs[i])[best], strict=True):
                place = (np.clip(batch.rewards[i].item() + batch.discounts[i].item() * atom, -10, 10) + 10) / 0.4
                wanted[math.floor(place)] += mass * (1 - place % 1)
                wanted[math.floor(place) + 1] += mass * (place % 1)
        td_loss -= wanted[:51] @ probs(online, batch.obs[0, i])[batch.actions[0, i]].log() / 4

        latent = encode(online, batch.obs[0, i])
        for k in range(batch.is_reached[:, i].sum()):
            planes = torch.zeros(4, *latent.shape[1:])
            planes[batch.actions[k, i]] = 1
            latent = normalized(online.transition[2](online.transition[0](torch.cat([latent, planes])).relu()).relu())
            real = hidden(target, encode(target, batch.obs[k + 1, i])).detach()
            spr_loss += (2 - 2 * F.cosine_similarity(online.predictor(hidden(online, latent)), real, 0)) / (4 * 3)

    stats = bbf_atari.bbf_loss(online, target, batch, args)
    torch.testing.assert_close((stats["td_loss"], stats["spr_loss"]), (td_loss, spr_loss))
    stats["loss"].backward()
    assert all(parameter.grad is None for parameter in target.parameters())
    layers = [layer for layer in online.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    gradients = torch.autograd.grad(td_loss + 5 * spr_loss, [layer.weight for layer in layers])
    for layer, gradient in zip(layers, gradients, strict=True):
        assert (layer.weight.grad - gradient).norm() < 1e-3 * gradient.norm(), layer


@pytest.mark.quick
@pytest.mark.parametrize("network", ["nature", "small"])
def test_the_first_layer_can_see_differences_and_local_contrast(network):
    layer = networks(network=network, frame_differences=True)[1].encoder[0]
    nn.init.normal_(layer.bias)
    obs, side = torch.randint(256, (2, 4, 84, 84), dtype=torch.uint8), layer.kernel_size[0]
    patches = F.unfold(obs / 255, side, stride=layer.stride).unflatten(1, (4, -1))
    newest = patches[:, 3:]
    seen = torch.cat([2 * (patches[:, :3] - newest), newest - newest.mean(2, keepdim=True)], 1)
    wanted = layer.weight.flatten(1) @ seen.flatten(1, 2) + layer.bias.unsqueeze(1)
    torch.testing.assert_close(layer(obs).flatten(2), wanted)


@pytest.mark.quick
def test_the_head_gain_scales_the_heads_and_nothing_else():
    plain = networks()[1].state_dict()
    torch.manual_seed(0)
    for name, weight in networks(head_gain=0.05)[1].state_dict().items():
        torch.testing.assert_close(weight, plain[name] * (0.05 if "head" in name else 1))


@pytest.mark.parametrize(("flags", "tolerance"), [({"precision": "bf16"}, 2e-2), ({"compile": True}, 1e-4)])
def test_fast_modes_agree_with_eager(flags, tolerance, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    (args, online, target), batch = networks(double_q=False, layer_norm=True), batch_of(8)
    plain = bbf_atari.bbf_loss(online, target, batch, args)
    fast = Accelerator(Args(cuda=False, **flags)).forward(bbf_atari.bbf_loss)(online, target, batch, args)
    torch.testing.assert_close(fast, plain, rtol=tolerance, atol=tolerance)


def test_a_reset_keeps_a_share_of_the_convolutions_and_nothing_else(toy_game, monkeypatch):
    """The run stops one step after its reset, with no update between."""
    flags = dict(learning_starts=40, reset_every=80, shrink=0.8, total_timesteps=200)
    draws, make_network, saved = [], bbf_atari.make_network, []
    monkeypatch.setattr(bbf_atari, "make_network", lambda *a: (draws.append(make_network(*a)), draws[-1])[1])
    for step in (80, 82):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(step, patch)
            train("bbf", **flags)
        saved.append(state("run"))
    before, after = (one["parts"] for one in saved)
    assert [one["counters"]["updates_since_reset"] for one in saved] == [10, 0]
    for part, fresh in zip(["q_network", "target_network"], draws[-2:], strict=True):
        for name, new in fresh.state_dict().items():
            is_convolution = isinstance(fresh.get_submodule(name.rpartition(".")[0]), nn.Conv2d)
            torch.testing.assert_close(
                after[part][name], 0.8 * before[part][name] + 0.2 * new if is_convolution else new
            )
    assert not same(draws[-1].state_dict(), draws[-2].state_dict())
    moments = [
        [x.any() for entry in one["optimizer"]["state"].values() for x in entry.values()] for one in (before, after)
    ]
    assert all(moments[0]) and not any(moments[1])


def test_the_last_cycle_has_no_reset_and_resumes_keep_their_place(toy_game, monkeypatch):
    flags = dict(learning_starts=20, reset_every=40, total_timesteps=200, anneal_updates=10, log_every=4)
    whole = scalars(train("bbf", "whole", **flags))["charts/gamma"]
    assert [step for (step, gamma), (_, next_one) in itertools.pairwise(whole) if next_one < gamma] == [
        40,
        80,
        120,
    ]
    for step in (40, 42, 100, 160):
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(step, patch)
            train("bbf", **flags)
    assert scalars(train("bbf", **flags))["charts/gamma"] == whole
    assert summary(train("bbf", **flags | {"total_timesteps": 244}))["updates_since_reset"] == 11
    assert [dict(scalars("run")["charts/resets"])[step] for step in (40, 44, 200, 244)] == [0, 1, 3, 4]


@pytest.mark.parametrize(("cooldown", "shares"), [(0, [1] * 6), (8, [1, 1, 1, 0.75, 0.5, 0.25])])
def test_every_weight_s_rate_falls_over_the_cooldown_and_through_a_resume(cooldown, shares, toy_game, monkeypatch):
    rates, step = [], torch.optim.AdamW.step

    def note(optimizer):
        rates.append([group["lr"] for group in optimizer.param_groups])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", note)
    flags = dict(learning_starts=20, total_timesteps=32, replay_ratio=0.5, learning_rate=0.01, cooldown_steps=cooldown)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(28, patch)
        train("bbf", **flags)
    train("bbf", **flags)
    np.testing.assert_allclose(rates, [[0.01 * share] * 2 for share in shares])


@pytest.mark.parametrize(("steps", "warns"), [(9_999, True), (10_000, False)])
def test_a_run_that_is_shorter_than_its_cooldown_says_so(steps, warns, capsys):
    bbf_atari.check(Args(**bbf_atari.PRESETS["laptop"] | {"total_timesteps": steps}))
    assert ("never trains at the full --learning-rate" in capsys.readouterr().out) == warns


def test_a_loaded_model_is_not_reset_before_its_first_update(toy_game):
    source = train("bbf", "source", total_timesteps=100, save_model=True)
    run = train("bbf", load_model="source", reset_every=20, total_timesteps=80)
    assert same(weights(run), weights(source)) and same(state(run)["parts"]["q_network"], weights(source))


def test_one_update_is_adamw_then_an_average_and_the_target_is_the_model(toy_game):
    flags = dict(total_timesteps=82, learning_rate=0.01, weight_decay=3, tau=0.25, save_model=True)
    first = state(train("bbf", **flags))["parts"]
    parts = state(train("bbf", **flags | {"total_timesteps": 84}))["parts"]
    names = sorted(parts["q_network"], key=lambda name: name.endswith("bias"))
    for i, name in enumerate(names):
        old, gradient = first["q_network"][name], parts["optimizer"]["state"][i]["exp_avg"] / 0.1
        new = old * (1 if name.endswith("bias") else 0.97) - 0.01 * gradient / (gradient.abs() + 1.5e-4)
        torch.testing.assert_close(parts["q_network"][name], new)
        torch.testing.assert_close(parts["target_network"][name], 0.75 * old + 0.25 * new)
    assert same(dict(torch.load("run/bbf_atari.cleanrl_model")), parts["target_network"])


def test_the_target_acts_after_epsilon_has_fallen(toy_game, monkeypatch):
    """With a target that stays as it began, the two kinds of first frame keep their actions."""
    seen, add = [], ReplayBuffer.add
    monkeypatch.setattr(ReplayBuffer, "add", lambda *a: (seen.append(a[1].tolist()), add(*a))[1])
    runs = [train("bbf", f"run{rate}", learning_rate=rate, tau=1e-12, reset_every=0) for rate in (1e-9, 0.1)]
    assert seen[:80] == seen[80:] and not same(*(state(run)["parts"]["q_network"] for run in runs))
    assert [value for _, value in scalars(runs[0])["charts/epsilon"]] == pytest.approx([1, 1, 1 - 38 / 60, 0])


def test_it_learns_a_late_reward_and_learns_it_again_after_a_reset(toy_game):
    flags = dict(
        total_timesteps=640, reset_every=300, replay_ratio=0.5, batch_size=8, jumps=1, start_n_step=2, n_step=1
    )
    flags |= dict(learning_rate=3e-3, tau=0.2, end_e=0.2, v_min=0, v_max=1, n_atoms=5, gamma=0.9, start_gamma=0.9)
    result = summary(train("bbf", **flags, save_model=True, eval_episodes=20, eval_epsilon=0))
    assert (result["updates_since_reset"], result["evaluation"]["mean_return"]) == (170, 1)
    losses = [value for _, value in scalars("run")["losses/spr_loss"]]
    assert losses[-1] < losses[0] / 3


def test_the_laptop_preset_trains_on_a_real_game_and_a_resume_keeps_it():
    brief = "--no-cuda --total-timesteps 24 --learning-starts 20 --run-dir run"
    assert bbf_atari.train(cli.parse(Args, f"--preset laptop {brief}".split()))["gradient_steps"] == 4
    assert "losses/spr_loss" not in scalars("run") and "predictor.weight" not in state("run")["parts"]["q_network"]
    assert bbf_atari.train(cli.parse(Args, ["--resume", "run", "--total-timesteps", "26"]))["gradient_steps"] == 6
    with pytest.raises(UsageError, match=r"other flags.*--network impala"):
        bbf_atari.train(cli.parse(Args, ["--resume", "run", "--preset", "paper"]))


@pytest.mark.quick
def test_a_given_flag_wins_over_a_preset_wherever_it_stands():
    laptop = bbf_atari.PRESETS["laptop"]
    assert cli.parse(Args, ["--preset", "paper"]) == Args() and cli.parse(Args, ["--preset=laptop"]) == Args(**laptop)
    both = cli.parse(Args, ["--replay-ratio", "2", "--preset", "laptop", "--no-layer-norm"])  # the paper's values
    assert both == Args(**laptop | {"replay_ratio": 2, "layer_norm": False})
    for words in (["--preset"], ["--preset", "desk"], ["--preset", "paper", "laptop"]):
        with pytest.raises(UsageError, match="--preset takes one of paper, laptop"):
            cli.parse(Args, words)
