"""Continuous PPO and SAC: their losses against torch's distributions, their replay, and what they learn."""

import json
import math
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs  # noqa: F401 (registers them)
import pytest
import torch
from helpers import SCRIPTS, python, same, scalars, state, summary, train, video_frames, weights
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution

import ppo_continuous_action as ppo
import sac_continuous_action as sac
from cleanrl_utils import enjoy, load_agent
from cleanrl_utils.accelerate import optimizers
from cleanrl_utils.enjoy import inspector
from cleanrl_utils.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = pytest.mark.parametrize("algorithm", ["ppo_continuous", "sac"])
CENTRE, SCALE = torch.tensor([500.0, 0.0]), torch.tensor([500.0, 0.01])  # of Aim-v0


def agent_of(script):
    torch.manual_seed(0)
    return script.Agent(script.make_envs(script.Args(env_id="Aim-v0"), [1]))


@pytest.mark.quick
def test_ppo_s_loss():
    agent, obs, (old_values, advantages, returns) = agent_of(ppo), torch.randn(64, 1), torch.randn(3, 64)
    agent.actor_logstd.data = torch.tensor([[-0.5, 0.3]])
    policy = Normal(CENTRE + SCALE * agent.actor_mean(obs), SCALE * agent.actor_logstd.exp())
    taken, values = policy.sample(), agent.critic(obs)[:, 0]
    old = policy.log_prob(taken).sum(1).detach() + 0.3 * torch.randn(64)
    batch = ppo.Batch(obs, taken, old, old_values, advantages, returns)
    stats = ppo.ppo_loss(agent, batch, torch.tensor(0.2), ppo.Args(ent_coef=0.1))

    ratio = (policy.log_prob(taken).sum(1) - old).exp()
    gain = torch.where(advantages > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8)) * advantages
    near = values.clamp(old_values - 0.2, old_values + 0.2)
    errors = torch.stack([values - returns, near - returns]).abs().amax(0)
    expected = -gain.mean() + 0.25 * errors.square().mean() - 0.1 * policy.entropy().sum(1).mean()
    torch.testing.assert_close(stats["loss"], expected)
    gradients = (torch.autograd.grad(loss, list(agent.parameters())) for loss in (stats["loss"], expected))
    torch.testing.assert_close(*gradients)


def sampled(agent, obs):
    """What SAC would draw next, in the environment's units, with its density by torch's change of variables."""
    mean, log_std = (output.double() for output in agent.actor(obs))
    noise = torch.randn(mean.shape)
    taken = CENTRE + SCALE * (mean + log_std.exp() * noise).tanh()
    transforms = [TanhTransform(), AffineTransform(CENTRE.double(), SCALE.double())]
    return taken.float(), TransformedDistribution(Normal(mean, log_std.exp()), transforms).log_prob(taken).sum(
        1
    ).float()


def q_values(critics, obs, taken):
    values = []
    for i in range(2):
        x = torch.cat([obs, (taken - CENTRE) / SCALE], 1)
        for layer in (critics.fc1, critics.fc2, critics.fc3):
            x = (x if layer is critics.fc1 else x.relu()) @ layer.weight[i].T + layer.bias[i, :, 0]
        values.append(x[:, 0])
    return values


@pytest.mark.quick
@pytest.mark.parametrize("autotune", [True, False])
def test_sac_s_losses_and_the_density_of_a_squashed_gaussian(autotune):
    agent, args, alpha = agent_of(sac), sac.Args(gamma=0.9, autotune=autotune), 0.5 if autotune else 0.2
    target = sac.Critics(3)
    agent.log_alpha.data.fill_(math.log(0.5))
    obs, next_obs, rewards, ends = torch.randn(32, 1), torch.randn(32, 1), torch.randn(32), torch.arange(32.0) % 2
    batch = sac.Batch(obs, CENTRE + SCALE * torch.rand(32, 2), rewards, ends, next_obs)

    torch.manual_seed(1)
    errors, (actor_loss, log_probs) = sac.critic_loss(agent, target, batch, args)[0], sac.actor_loss(agent, obs, args)
    torch.manual_seed(1)
    (next_actions, next_density), (own_actions, density) = sampled(agent, next_obs), sampled(agent, obs)
    soft_values = torch.minimum(*q_values(target, next_obs, next_actions)) - alpha * next_density
    goal = torch.where(ends == 1, rewards, rewards + 0.9 * soft_values).detach()
    expected = torch.stack([torch.nn.functional.mse_loss(q, goal) for q in q_values(agent.critics, obs, batch.actions)])
    expected_actor = (alpha * density - torch.minimum(*q_values(agent.critics, obs, own_actions))).mean()
    close = dict(atol=1e-4, rtol=1e-4)
    torch.testing.assert_close((errors, actor_loss, log_probs), (expected, expected_actor, density), **close)
    for module, losses in {agent.critics: (errors, expected), agent.actor: (actor_loss, expected_actor)}.items():
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), [*module.parameters()]) for x in losses), **close)
    entropy_in_unit_box = -density.mean().item() - math.log(500 * 0.01)
    assert sac.alpha_loss(agent, log_probs).item() == pytest.approx(0.5 * (entropy_in_unit_box + 2), abs=1e-4)


@pytest.mark.quick
def test_the_density_stays_finite_where_tanh_rounds_to_one():
    agent = agent_of(sac)
    agent.actor.fc_mean.bias.data.fill_(40)
    squashed, log_probs = sac.sample_squashed(agent, torch.zeros(4, 1))
    assert (squashed == 1).all() and log_probs.isfinite().all() and (log_probs > 100).all()


@pytest.mark.quick
def test_replay_holds_raw_transitions_that_never_join_episodes_or_a_resume(monkeypatch):
    buffers, plain = [], sac.ReplayBuffer.__init__
    monkeypatch.setattr(sac.ReplayBuffer, "__init__", lambda *inputs: buffers.append(inputs[0]) or plain(*inputs))
    flags = dict(env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 7}', learning_starts=190)
    for steps in (100, 200):
        train("sac", **flags, total_timesteps=steps)
    rows, env = buffers[1].rows, gym.make("Pendulum-v1").unwrapped
    assert (rows.oldest, rows.count) == (80, 200)
    for row in rows.read(80, 200):
        env.state = np.array([np.arctan2(row[1], row[0]), row[2]])
        obs, reward, *_ = env.step(row[3:4])
        np.testing.assert_allclose(row[4:], [reward, 0, *obs], atol=1e-4)  # a time limit is no ending
    train("sac", "ending", env_id="Aim-v0", env_kwargs="{}")
    assert buffers[2].sample(9).terminals.tolist() == [1] * 9


@pytest.mark.quick
def test_sac_s_schedule_of_updates_and_its_targets():
    first = state(train("sac", "first", total_timesteps=80, num_envs=1))["parts"]
    last = state(train("sac", "last", total_timesteps=83, num_envs=1, tau=0.25, target_network_frequency=3))["parts"]
    steps = [int(last[f"{name}_optimizer"]["state"][0]["step"]) for name in ("q", "actor", "alpha")]
    assert steps == [3, 2, 2] and last["agent"]["log_alpha"] == pytest.approx(-2e-3, rel=0.01)
    for name, value in last["target_critics"].items():
        expected = 0.75 * first["target_critics"][name] + 0.25 * last["agent"][f"critics.{name}"]
        torch.testing.assert_close(value, expected)
    tags = "qf1_values qf2_values qf1_loss qf2_loss qf_loss actor_loss alpha alpha_loss"
    assert {f"losses/{tag}" for tag in tags.split()} <= scalars("last").keys()


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        (
            "ppo_continuous",
            dict(total_timesteps=3072, num_steps=32, num_minibatches=1, update_epochs=6, learning_rate=2e-2),
        ),
        ("sac", dict(total_timesteps=330, batch_size=32, policy_lr=1e-3, autotune=False, alpha=0.02)),
    ],
)
def test_each_dimension_learns_within_its_own_bounds(algorithm, flags):
    agent = load_agent(train(algorithm, env_id="Aim-v0", env_kwargs="{}", **flags))
    for cue, best in ((0, [[250, -0.005]]), (1, [[750, 0.005]])):
        assert (np.abs(agent.action([cue]) - best) < [100, 0.002]).all()
    samples = [agent.action([0], deterministic=False) for _ in range(9)]
    assert all(one in gym.make("Aim-v0").action_space for one in samples) and np.std(samples, 0).min() > 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("algorithm", "env_id", "kwargs", "advice"),
    [
        ("sac", "Aim-v0", {"low": [0], "high": [math.inf]}, "unbounded actions.*ppo_continuous_action.py"),
        ("sac", "Aim-v0", {"image": True}, "image observations.*FlattenObservation"),
        ("ppo_continuous", "Aim-v0", {"image": True}, "image observations"),
        ("sac", "CartPole-v1", {}, r"Discrete\(2\); use ppo.py"),
        ("ppo_continuous", "CartPole-v1", {}, "use ppo.py"),
    ],
)
def test_spaces_that_a_script_does_not_take_get_one_line(algorithm, env_id, kwargs, advice):
    with pytest.raises(UsageError, match=f"^[^\n]*{advice}[^\n]*$"):
        train(algorithm, env_id=env_id, env_kwargs=json.dumps(kwargs))
    assert not list(Path().iterdir())


@pytest.mark.quick
def test_load_model_brings_sac_s_critics_and_temperature():
    given = weights(train("sac", "first"))
    parts = state(train("sac", load_model="first", seed=2, total_timesteps=8))["parts"]
    assert same(parts["agent"], given) and given["log_alpha"] < 0
    assert torch.equal(parts["target_critics"]["fc2.weight"], given["critics.fc2.weight"])


@BOTH
def test_a_model_from_the_hub_repeats_its_evaluation(algorithm, hub):
    run = train(algorithm, save_model=True)
    python("-m", "cleanrl_utils.huggingface", run)
    python("-m", "cleanrl_utils.enjoy", "--hf-repository", *hub.repos, "--eval-episodes", 2, "--json", "out.json")
    assert json.loads(Path("out.json").read_text())["returns"] == summary(run)["evaluation"]["returns"]
    assert not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.quick
def test_a_video_s_camera_follows_the_robot():
    with sac.make_env(sac.Args(capture_video=True)) as env:
        assert env.unwrapped.mujoco_renderer.camera_id == env.unwrapped.model.camera("track").id


def test_inspect_shows_each_dimension_at_the_environment_s_rate(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown, draw = [], inspector.draw
    monkeypatch.setattr(inspector, "draw", lambda now, *titles: shown.append(now) or draw(now, *titles))
    run = train("ppo_continuous", env_id="Pendulum-v1", env_kwargs='{"max_episode_steps": 2}')
    enjoy.enjoy(enjoy.Args(run_dir=str(run), inspect=True, eval_episodes=1, cuda=False))
    mean, _, value = load_agent(run).network(torch.from_numpy(shown[0].inputs.reshape(1, 3)))
    found = [*shown[0].numbers, *shown[0].shares, shown[0].history[0, 1]]
    assert found == pytest.approx([mean.item(), mean.item() / 4 + 0.5, value.item()], abs=1e-6)
    assert video_frames(next(Path("videos").rglob("*.mp4")))[0]["fps"] == 30


@pytest.mark.quick
def test_the_quick_gradient_step_is_torch_s():
    ours = agent_of(ppo)
    theirs, obs = deepcopy(ours), torch.randn(8, 1)
    quick, plain = optimizers.Adam(ours.parameters(), 0.01, fused=True), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(3):
        optimizers.set_gradients(sum(output.sum() for output in ours(obs)), quick)
        optimizers.clip_gradients(ours.parameters(), 0.5)
        quick.step()
        plain.zero_grad()
        sum(output.sum() for output in theirs(obs)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(quick.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("algorithm", ["ppo_gym", "sac"])
def test_a_compiled_update_is_one_graph_and_learns_the_same(algorithm, monkeypatch):
    """Dynamo's trace, run as it is. The GPU check also generates kernels from it."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, backend="eager", fullgraph=True)
    )
    steps = {"total_timesteps": 88} if hasattr(SCRIPTS[algorithm].Args, "buffer_size") else {}
    compiled, eager = (weights(train(algorithm, f"run{on}", compile=on, **steps)) for on in (True, False))
    torch.testing.assert_close(compiled, eager, atol=2e-5, rtol=0)
