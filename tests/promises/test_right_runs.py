"""Runs and trained agents give no wrong result. These use the scripts, edits of them and documented names."""

import contextlib
import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from copies import edited
from helpers import SCRIPTS, network, python, same, small_args, state, summary, train, weights, words
from test_right_reports import GAME

from cleanrl_utils import enjoy, load_agent
from cleanrl_utils.errors import RunError, UsageError
from cleanrl_utils.evals import dqn_eval
from cleanrl_utils.priorities import PriorityRing
from cleanrl_utils.ring import FrameRing, Ring

MAKE_NETWORK = "        agent = run.make_network(envs)\n"
FINISH = "        run.finish()\n"
STILL = {"learning_rate": 1e-30}


def played(**source):
    return enjoy.enjoy(enjoy.Args(**source, cuda=False)).returns


def assert_close(ours, theirs):
    """Observation statistics move even where the weights stand still."""
    learned = ({name: tensor for name, tensor in one.items() if ".norm." not in name} for one in (ours, theirs))
    torch.testing.assert_close(*learned, atol=1e-20, rtol=0)


def test_b6_a_snapshot_is_played_with_the_modules_that_it_trained_with():
    for reward, steps in ((34, 32), (7, 32), (3400, 64)):  # the second version never trains
        Path("changing.py").write_text(GAME.replace("REWARD = 1", f"REWARD = {reward}"))
        flags = dict(env_id="changing:Game-v0", total_timesteps=steps, save_every=32, save_model=reward != 34)
        python(*words("ppo_gym", **flags, run_dir="run"), PYTHONDONTWRITEBYTECODE="1")
    assert played(run_dir="run", snapshot="32") == played(run_dir="run/earlier/step-32-2") == [34, 34]
    assert played(run_dir="run", snapshot="64") == played(run_dir="run") == [3400, 3400]


def test_b7_the_caller_keeps_its_generators_and_its_threads(monkeypatch):
    def callers_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state(), torch.get_num_threads()

    on_gpus, threads = [], torch.get_num_threads()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", on_gpus.append)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(2)
        before = callers_state()
        train("ppo_gym", "first", save_model=True)
        train("ppo_gym", load_model="first", gamma=0.9)
        load_agent("run").act(np.zeros((1, 4), np.float32))
        assert same(callers_state(), before) and not on_gpus


@pytest.mark.parametrize("half", ["0.5", "torch.tensor(0.5)"])
def test_b8_numbers_on_a_part_come_back_in_a_resume_and_in_the_model(half):
    anneal = f"agent.temperature *= {half}; agent.actor._updates += 1; agent.phase = 'late'"
    script = edited(
        "ppo_gym",
        ("        channels_last(self)\n", "...        self.temperature, self.actor._updates = 1, 0\n"),
        ("            run.evaluate_if_due()\n", f"            {anneal}\n..."),
        (MAKE_NETWORK, "...        agent.scale = 3\n"),
        (FINISH, "        found.append((float(agent.temperature), agent.actor._updates))\n..."),
    )
    script.found = []
    for steps in (64, 96):
        script.run(total_timesteps=steps, save_every=64)
    assert repr(script.found) == "[(0.25, 2), (0.125, 3)]"
    assert (load_agent("run", 64).network.temperature, load_agent("run").network.temperature) == (0.25, 0.125)
    assert (load_agent("run", 64).network.phase, load_agent("run").network.scale) == ("late", 3)
    script.run("tuned", total_timesteps=32, load_model="run")
    assert script.found[-1] == (0.0625, 4)


def test_b9_without_grey_first_training_and_evaluation_see_the_same_frames():
    def frames(envs):
        envs.reset()
        return np.array([envs.step(np.array([step % 18]))[0] for step in range(60)])

    flags = dict(env_id="Zaxxon", noop_max=0, total_timesteps=16, grey_first=False)
    in_training = frames(SCRIPTS["dqn"].make_envs(small_args("dqn", **flags), [1]))
    assert np.array_equal(frames(load_agent(train("dqn", **flags)).make_envs([1])), in_training)


class Renamed(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rms = gym.wrappers.utils.RunningMeanStd(shape=(4,))

    def observation(self, obs):
        self.rms.update(obs[None])
        return np.float32((obs - self.rms.mean) / np.sqrt(self.rms.var + 1e-8))


class ByHand(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.centre = 0

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.centre = 0.9 * self.centre + 0.1 * obs
        return obs - self.centre, *rest


class ForgetsAtReset(ByHand):
    def reset(self, **options):
        self.centre = 0
        return self.env.reset(**options)


class ScalesRewards(Renamed):
    def observation(self, obs):
        super().observation(obs)
        return obs

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward / (1 + self.rms.var.sum()), *rest


class Late(Renamed):
    def observation(self, obs):
        normalized = super().observation(obs)
        return normalized if self.rms.count > 200 else obs


def in_a_closure(env):
    return gym.wrappers.TransformObservation(env, Renamed(env).observation, None)


class Delayed(gym.ObservationWrapper):
    def observation(self, obs):
        earlier, self.last = getattr(self, "last", obs), obs
        return earlier


class OnlyOne(gym.ObservationWrapper):
    is_open = False

    def __init__(self, env):
        super().__init__(env)
        assert not OnlyOne.is_open
        OnlyOne.is_open = True

    def observation(self, obs):
        return 2 * obs

    def close(self):
        OnlyOne.is_open = False


class Noisy(gym.ObservationWrapper):
    def observation(self, obs):
        self.noise = 0.9 * getattr(self, "noise", 0) + np.random.normal(size=4)
        return np.float32(obs + self.noise)


@pytest.mark.parametrize(
    ("wrapper", "vector", "is_refused"),
    [(one, "Sync", True) for one in (gym.wrappers.NormalizeObservation, Renamed, ByHand, Late, in_a_closure)]
    + [
        (one, "Sync", False)
        for one in (gym.wrappers.NormalizeReward, ForgetsAtReset, ScalesRewards, Noisy, Delayed, OnlyOne)
    ]
    + [(Renamed, "Async", True)],
)
def test_b10_statistics_that_the_model_would_lack_are_refused_under_any_name(wrapper, vector, is_refused):
    vectorized = ("own.SyncVectorEnv(thunks)", f'gym.vector.{vector}VectorEnv(thunks, autoreset_mode="SameStep")')
    script = edited("ppo_gym", ("    return env\n", "    return wrapper(env)\n"), vectorized)
    script.wrapper = wrapper
    if is_refused:
        with pytest.raises(UsageError, match=r"saw in earlier episodes.*buffers of the network"):
            script.run()
        assert not Path("run").exists()
    else:
        assert summary(script.run(num_envs=1))["global_step"] == 96


def test_b10_so_are_those_of_a_vector_wrapper_on_procgen():
    class Centred(gym.vector.VectorWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self.total, self.steps = 0.0, 0

        def step(self, actions):
            obs, *rest = self.env.step(actions)
            self.total, self.steps = self.total + obs.mean(0), self.steps + 1
            return obs - self.total / self.steps, *rest

    script = edited("ppo", ("return recorded(envs,", "return recorded(wrapper(envs),"))
    script.wrapper = Centred
    with pytest.raises(UsageError, match="Centred changes observations"):
        script.run()


def test_b11_the_first_network_is_the_model_and_alone_gets_load_model():
    given = weights(train("ppo_gym", "first", seed=5))
    script = edited(
        "ppo_gym",
        (MAKE_NETWORK, "...        other = run.make_network(envs)\n"),
        ("agent=agent, ", "other=other, agent=agent, "),
        (FINISH, "        found.append(run.make_network(envs).state_dict())\n..."),
    )
    script.found = []
    run = script.run(**STILL, load_model="first", save_model=True)
    assert_close(torch.load(run / "my_idea.cleanrl_model"), given)
    for fresh in (state(run)["parts"]["other"], *script.found):
        assert (fresh["actor.0.weight"] - given["actor.0.weight"]).abs().max() > 0.1


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["numbers", "frames", "priorities"])
def test_b12_a_ring_gives_only_the_ids_that_it_holds(kind):
    rings = {"numbers": Ring(4, np.dtype("u1")), "frames": FrameRing(4, (), torch.device("cpu"))}
    ring = rings.get(kind) or PriorityRing(4)
    ring.append(np.arange(6, dtype=np.uint8))
    assert ring[np.array([2, 5])].tolist() == [2, 5] and ring.read(2, 6).tolist() == [2, 3, 4, 5]
    for ids in ([0, 99], [1], [6], [-1], [True, False]):
        with pytest.raises(IndexError, match="2 to 5"):
            ring[np.array(ids)]
        with pytest.raises(IndexError, match="2 to 5"):
            ring[np.array(ids)] = np.zeros(len(ids), np.uint8)
    with pytest.raises(IndexError):
        ring.read(0, 3)
    assert ring.read(2, 6).tolist() == [2, 3, 4, 5]


def test_b12_an_agent_never_acts_on_nan():
    agent, obs = load_agent(train("ppo_gym")), np.zeros((1, 4), np.float32)
    assert agent.act(obs)[0] in (0, 1)
    with pytest.raises(RunError, match="observation holds NaN"):
        agent.act(obs * np.nan)
    agent.network.actor[0].bias.data[0] = np.nan
    with pytest.raises(RunError, match="not finite"):
        agent.act(obs)


def test_b13_rainbow_does_not_clamp_unclipped_returns_unasked():
    flags = dict(clip_rewards=False, total_timesteps=8)
    with pytest.raises(UsageError, match="--v-min and --v-max"):
        train("rainbow", **flags)
    assert not Path("run").exists()
    assert load_agent(train("rainbow", **flags, v_max=500)).network.support[-1] == 500

    saved = json.loads(Path("run/config.json").read_text())  # as an earlier release could store it
    saved["args"]["v_max"] = 10
    Path("run/config.json").write_text(json.dumps(saved))
    assert summary(train("rainbow", **flags | {"total_timesteps": 16}))["global_step"] == 16


def test_b13_cleanrl_s_models_are_not_played_at_another_frame_skip():
    script = SCRIPTS["dqn"]
    torch.save(network("dqn").state_dict(), "model")
    with pytest.raises(UsageError, match="16 frames at a time"):
        played(model_path="model", env_id="ALE/Breakout-v5")
    with pytest.raises(UsageError, match="16 frames at a time"):
        dqn_eval.evaluate("model", script.make_env, "ALE/Breakout-v5", 1, "", script.QNetwork)
    assert load_agent("model", env_id="BreakoutNoFrameskip-v0").network(torch.zeros(1, 4, 84, 84)).shape == (1, 4)


@pytest.mark.parametrize(
    ("algorithm", "source", "target", "head"),
    [
        ("pqn", "Pong", "Qbert", {"network.13.weight", "network.13.bias"}),  # six actions each, with other meanings
        ("pqn", "Pong", "SpaceInvaders", set()),
        ("ppo", "maze", "bigfish", set()),
        ("ppo_gym", "CartPole-v0", "CartPole-v1", set()),
        ("ppo_gym", "Acrobot-v1", "MountainCar-v0", {"actor.4.weight", "actor.4.bias"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_b14_a_transferred_head_is_fresh_exactly_where_the_actions_differ(algorithm, source, target, head):
    flags = {"total_timesteps": 32} | {"pqn": {"model_scale": 0.25}, "ppo": {"network": "cnn_small"}}.get(algorithm, {})
    given = weights(train(algorithm, "source", **flags, env_id=source, seed=2))
    fresh = weights(train(algorithm, "fresh", **flags, **STILL, env_id=target))
    tuned = weights(train(algorithm, **flags, **STILL, env_id=target, load_model="source", transfer=True))
    loaded = {name: tensor for name, tensor in given.items() if name not in head and tensor.shape == fresh[name].shape}
    assert head <= fresh.keys() and len(loaded) > 5
    assert_close(tuned, fresh | loaded)
    if algorithm == "ppo_gym":
        assert tuned["input.norm.count"] == (32 if head else 64)


@pytest.mark.parametrize("source", ["source", "source/snapshots/64.cleanrl_model", "source/ppo_procgen.cleanrl_model"])
def test_b14_reward_statistics_come_with_a_model_of_the_same_environment(source):
    def statistics(run):
        return state(run)["parts"]["reward_scaler"]

    flags = dict(network="cnn_small", total_timesteps=32)
    train("ppo", "source", **flags | {"total_timesteps": 96}, save_every=64, save_model="/ppo" in source)
    seen = 64 if "64" in source else 96
    assert statistics(train("ppo", **flags, load_model=source))["count"] == pytest.approx(seen + 32, abs=0.01)
    other = train("ppo", "other", **flags, load_model=source, transfer=True, env_id="maze")
    assert statistics(other)["count"] == pytest.approx(32, abs=0.01)
